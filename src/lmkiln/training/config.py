"""What a user asks of a training run, checked before any work is done."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from lmkiln.core.presets import DEFAULT_PRESET, get_preset, get_size
from lmkiln.errors import UserError, unknown, validated
from lmkiln.readers.options import OPTION_NAMES, ReadOptions
from lmkiln.readers.sources import Paths, Source
from lmkiln.system.hardware import check_device
from lmkiln.training.settings import DEFAULT_SECONDS, TrainSettings, normalise_keys, parse_time, read_config
from lmkiln.training.tasks import task_choices

# These say where and how to run, not what to make, so a resumed run may change them.
_CIRCUMSTANCES = ("data", "out", "val", "resume", "device", "threads", "reading")
ADJUSTABLE = ("micro_batch_size", "recompute", "kept_tokens", "workers", "precision", "compile", "tensorboard")
_SHORTCUTS = {"time": "seconds", "steps": "steps", "seed": "seed"}  # for training settings


class RunConfig(BaseModel):
    """The arguments of `lmkiln.train`, which describes them."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    data: Paths
    out: Path
    val: Paths | None = None
    resume: bool = False
    preset: str | None = None
    size: str | None = None
    model: dict[str, Any]
    train: dict[str, Any]
    base: str | os.PathLike[str] | None = None
    plugin: str | os.PathLike[str] | None = None
    plugin_settings: dict[str, Any] = {}
    lora: Annotated[int, Field(ge=1, le=1024)] | None = None
    task: str | None = None
    tokenizer: str | os.PathLike[str] | None = None
    reading: ReadOptions = ReadOptions()
    device: str = "auto"
    threads: int | None = None

    @classmethod
    def gather(cls, config: str | os.PathLike[str] | None, out: str | os.PathLike[str], **given: Any) -> "RunConfig":
        """What is given wins over the config file."""
        saved = read_config(Path(config).expanduser()) if config else {}
        if "from" in saved:
            saved["base"] = saved.pop("from")
        known = [*(name for name in cls.model_fields if name != "reading"), *OPTION_NAMES, *_SHORTCUTS]
        for name in (saved.keys() | given.keys()) - set(known):
            raise unknown("option", name, known)
        saved, given = _sections(saved), _sections(given)
        if given.keys() & {"time", "steps"}:  # a budget replaces the file's
            saved["train"] = {name: value for name, value in saved["train"].items() if name not in ("seconds", "steps")}
        merged = saved | given | {section: saved[section] | given[section] for section in ("model", "train")}
        merged["train"] = validated(TrainSettings, merged["train"], "train").model_dump(include=set(merged["train"]))
        merged["reading"] = ReadOptions.of({name: merged[name] for name in OPTION_NAMES if name in merged})
        gathered = validated(cls, merged | {"out": Path(out).expanduser()}, "")
        gathered._check()
        return gathered

    def _check(self) -> None:
        if self.lora is not None and self.base is None:
            raise UserError("--lora needs --from MODEL to adapt.")
        for name in ("preset", "size", "tokenizer") if self.base else ():
            if getattr(self, name):
                raise UserError(f"With --from, the {name} is that model's own. Leave out --{name}.")
        if self.task not in (None, *task_choices()):
            raise unknown("task", self.task, task_choices())
        check_device(self.device)
        get_preset(self.preset or DEFAULT_PRESET)
        get_size(self.size)

    @property
    def seconds(self) -> float | None:
        seconds: float | None = self.train.get("seconds", None if self.train.get("steps") else DEFAULT_SECONDS)
        return seconds

    @property
    def names_architecture(self) -> bool:
        return bool(self.preset or self.size or self.tokenizer or self.model)

    def sources(self) -> tuple[Source, Source | None]:
        """The files to train on, and those to validate on if any were named."""
        source = Source.find(self.data, self.reading)
        return source, Source.find(self.val, self.reading) if self.val else None

    def asked(self) -> dict[str, str]:
        """The choices that make the model what it is, each spelt as a flag and its value."""
        flat = {name: value for name, value in self if name not in _CIRCUMSTANCES}
        for section in ("model", "train"):
            flat |= {f"{section}.{name}": value for name, value in flat.pop(section).items() if name not in ADJUSTABLE}
        flat |= {f"plugin.{name}": value for name, value in flat.pop("plugin_settings").items()}
        # Of a path only the name is kept: a model's folder is often shared.
        return {
            name: Path(value).name if name in ("tokenizer", "base", "plugin") else str(value).lower()
            for name, value in flat.items()
            if value is not None
        }


def _sections(options: dict[str, Any]) -> dict[str, Any]:
    """Those that are set, with checked names in `model` and `train`, and the shortcuts also under `train`."""
    options = {name: value for name, value in options.items() if value is not None}
    options |= {name: list(value) for name, value in options.items() if isinstance(value, Iterator)}  # Path.glob's
    options |= {section: normalise_keys(options.get(section), section) for section in ("model", "train")}
    if "time" in options and "steps" in options:
        raise UserError("Give either --time or --steps, not both.")
    for name in filter(options.__contains__, _SHORTCUTS):
        options["train"][_SHORTCUTS[name]] = parse_time(options[name]) if name == "time" else options[name]
    return options
