"""What a study holds fixed for all of its runs, and how each variant departs from that."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from lmkiln.core.checkpoint import Result
from lmkiln.core.presets import make_spec
from lmkiln.core.spec import Spec
from lmkiln.errors import UserError, validated
from lmkiln.study.statistics import MOST_SEEDS
from lmkiln.system import storage
from lmkiln.training.machine import Machine
from lmkiln.training.plan import DataSettings
from lmkiln.training.planner import Planner
from lmkiln.training.settings import TrainSettings, normalise_keys

FORMAT_VERSION = 1
# Deep enough for ideas about depth to show.
LADDER = ((8, 64), (8, 96), (8, 128), (8, 192), (8, 256), (9, 384), (12, 512), (12, 768), (16, 1024))
SHAPE = ("layers", "width", "heads", "context", "vocab_size")
_NAME = r"\w[\w.+-]{0,39}"
_SWEEP_SEED = 1_000_003  # no reported run has it


class Variant(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(pattern=f"^{_NAME}$")  # also a folder's
    preset: str | None = None
    model: dict[str, str] = {}
    train: dict[str, str] = {}
    plugin: str | None = None
    plugin_checksum: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Variant":
        """From NAME, or NAME:key=value,key=value."""
        name, _, listed = text.partition(":")
        if not re.fullmatch(_NAME, name):
            raise UserError(f"A variant starts with a short name, as in gated:model.residual=gated; not {text!r}.")
        fields: dict[str, Any] = {"model": {}, "train": {}}
        for change in filter(None, listed.split(",")):
            key, equals, value = map(str.strip, change.partition("="))
            section, dot, setting = key.partition(".")
            if not equals:
                raise UserError(f"In the variant {name}, {change!r} must be key=value.")
            if dot and section in ("model", "train"):
                fields[section] |= normalise_keys({setting: value}, section)
            elif key in ("preset", "plugin"):
                fields[key] = value
            else:
                raise UserError(
                    f"In the variant {name}, the key {key!r} must be "
                    f"model.{setting or key}, train.{setting or key}, preset or plugin."
                )
        if plugin := fields.get("plugin"):
            if not Path(plugin).is_file():
                raise UserError(f"There is no Python file {plugin} to plug in.")
            fields["plugin_checksum"] = storage.checksum(Path(plugin)).hex()
        validated(TrainSettings, fields["train"], "train")
        return cls(name=name, **fields)

    def changes(self) -> list[str]:
        listed = [f"{key}={value}" for key in ("preset", "plugin") if (value := getattr(self, key))]
        return listed + [
            f"{section}.{key}={value}"
            for section in ("model", "train")
            for key, value in getattr(self, section).items()
        ]


class Score(Result):
    """How one run ended."""

    bits_per_byte: float | None  # None if it diverged
    untrained_bits_per_byte: float
    curve: list[tuple[int, float, float]]  # tokens, seconds, bits per byte
    tokens_per_second: float
    peak_memory: int


class Design(BaseModel):
    """Chosen once, when the study begins."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = FORMAT_VERSION
    asked: dict[str, str]
    fingerprint: str
    data: DataSettings
    data_tokens: PositiveInt
    machine: Machine
    preset: str
    model: dict[str, Any]  # the sizes, and what the user fixed for all variants
    train: dict[str, Any]  # likewise, with the budget
    sweep: list[Annotated[float, Field(gt=0, lt=1e4)]]
    variants: list[Variant] = []
    seeds: int = Field(default=0, ge=0, le=MOST_SEEDS)

    @field_validator("train")
    @classmethod
    def _typed(cls, train: dict[str, Any]) -> dict[str, Any]:
        return TrainSettings(**train).model_dump(include={*train, "batch_size"})

    def spec(self, variant: Variant) -> Spec:
        return make_spec(variant.preset or self.preset, **self.model | variant.model)

    def settings(self, variant: Variant, seed: int | None, rate: float = 1.0, share: float = 1.0) -> TrainSettings:
        """For one run, at `rate` times the learning rates and `share` of the budget. A seed of None is the sweep's."""
        own = validated(TrainSettings, variant.train, "train").model_dump(include=set(variant.train))
        given, spec = self.train | own, self.spec(variant)
        common = make_spec(self.preset, **self.model)
        tokens = self.train["batch_size"] * (self.train.get("sequence_length") or common.context)
        length = given.get("sequence_length") or spec.context
        given["batch_size"] = own.get("batch_size") or max(1, round(tokens / length))
        if given.get("steps") and "steps" not in own:  # equal tokens, whatever a variant's batch is
            given["steps"] = max(1, round(given["steps"] * tokens / (given["batch_size"] * length)))
        preset = variant.preset or self.preset
        # The rule sees the common architecture, so that no variant gets other rates or regularisation by accident.
        planner = Planner(self.machine, given.get("seconds"), preset, {}, given).fixing(sequence_length=length)
        chosen = planner.settings(
            common.model_copy(update={"context": spec.context}), self.data_tokens, short_start=False
        )
        fixed: Mapping[str, Any] = {
            "seed": given.get("seed", 0) + (_SWEEP_SEED if seed is None else seed),
            "steps": given.get("steps") and max(1, round(given["steps"] * share)),
            "seconds": chosen.seconds and chosen.seconds * share,
            "lr": chosen.lr * rate,
            "adam_lr": chosen.adam_lr * rate,
        }
        return chosen.model_copy(update={**fixed, "early_stop": False, "keep": "last"})
