"""What a user asks of a training run, checked before any work is done."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from lmkiln.data.columns import Columns
from lmkiln.data.documents import Source
from lmkiln.data.files import Paths
from lmkiln.errors import UserError, unknown, validated
from lmkiln.hardware import check_device
from lmkiln.presets import get_preset, get_size
from lmkiln.training.settings import DEFAULT_SECONDS, TrainSettings, normalise_keys, parse_time, read_config

# These say where and how to run, not what to make, so a resumed run may change them.
_CIRCUMSTANCES = ("data", "out", "val", "resume", "device", "threads", "column", "encoding")
ADJUSTABLE = ("micro_batch_size", "recompute", "workers", "precision", "compile", "tensorboard")


@dataclass
class Options:
    """The arguments of `lmkiln.train`, which describes them."""

    data: Paths
    out: Path
    time: str | float | None = None
    steps: int | None = None
    val: Paths | None = None
    seed: int | None = None
    resume: bool = False
    preset: str | None = None
    size: str | None = None
    model: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    base: str | os.PathLike[str] | None = None
    plugin: str | os.PathLike[str] | None = None
    lora: int | None = None
    task: str | None = None
    tokenizer: str | os.PathLike[str] | None = None
    column: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
    context_column: str | None = None
    label_column: str | None = None
    encoding: str | None = None
    device: str = "auto"
    threads: int | None = None

    @classmethod
    def gather(cls, config: str | os.PathLike[str] | None, **given: Any) -> "Options":
        """What is given wins over the config file."""
        merged = read_config(Path(config)) if config else {}
        if "from" in merged:
            merged["base"] = merged.pop("from")
        known = [each.name for each in fields(cls)]
        for name in (merged.keys() | given.keys()) - set(known):
            raise unknown("option", name, known)
        for section in ("model", "train"):
            if not isinstance(merged.get(section, {}), dict):
                raise UserError(f"In {config}, {section} must be a table: [{section}].")
            given[section] = normalise_keys(merged.get(section), section) | normalise_keys(given.get(section), section)
        if given.get("time") is not None or given.get("steps") is not None:
            merged = {name: value for name, value in merged.items() if name not in ("time", "steps")}
        return cls(**merged | {name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        self.out = Path(self.out).expanduser()
        if self.time is not None and self.steps is not None:
            raise UserError("Give either --time or --steps, not both.")
        shortcuts = {
            "seconds": None if self.time is None else parse_time(self.time),
            "steps": self.steps,
            "seed": self.seed,
        }
        given = self.train | {name: value for name, value in shortcuts.items() if value is not None}
        self.train = validated(TrainSettings, given, "train").model_dump(include=set(given))
        self.time = self.steps = self.seed = None
        if self.task not in (None, "lm", "embed"):
            raise unknown("task", self.task, ("lm", "embed"))
        if self.lora is not None and (
            self.base is None or not isinstance(self.lora, int) or not 1 <= self.lora <= 1024
        ):
            raise UserError("--lora takes a rank from 1 to 1024, and needs --from MODEL to adapt.")
        for name in ("preset", "size", "tokenizer") if self.base else ():
            if getattr(self, name):
                raise UserError(f"With --from, the {name} is that model's own. Leave out --{name}.")
        check_device(self.device)
        get_preset(self.preset or "kiln")
        get_size(self.size)

    @property
    def seconds(self) -> float | None:
        seconds: float | None = self.train.get("seconds", None if self.train.get("steps") else DEFAULT_SECONDS)
        return seconds

    @property
    def columns(self) -> Columns:
        return Columns(self.question_column, self.answer_column, self.context_column, self.label_column)

    def sources(self) -> tuple[Source, Source | None]:
        """The files to train on, and those to validate on if any were named."""
        source = Source.find(self.data, self.column, self.encoding)
        return source, Source.find(self.val, self.column, self.encoding) if self.val else None

    def asked(self) -> dict[str, str]:
        """The choices that make the model what it is, each spelt as a flag and its value."""
        flat = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _CIRCUMSTANCES}
        for section in ("model", "train"):
            flat |= {f"{section}.{name}": value for name, value in flat.pop(section).items() if name not in ADJUSTABLE}
        # Of a path only the name is kept: a model's folder is often shared.
        return {
            name: Path(value).name if name in ("tokenizer", "base", "plugin") else str(value).lower()
            for name, value in flat.items()
            if value is not None
        }
