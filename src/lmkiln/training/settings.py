"""The settings of a training run, and how users spell them."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from lmkiln.core.spec import Spec
from lmkiln.errors import UserError, reading, unknown
from lmkiln.readers.files import read_text

Rate = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1, le=1 << 40)]

DEFAULT_SECONDS = 60.0  # the minute that the README promises


class TrainSettings(BaseModel):
    """Any of these can be set with `--train.NAME`. The plan fills in the rest."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    seed: Annotated[int, Field(ge=0, lt=1 << 63)] = 0
    seconds: Annotated[float, Field(gt=0)] | None = None  # the run ends with whichever budget is spent first
    steps: Count | None = None
    early_stop: bool = False
    keep: Literal["best", "last"] = "best"
    beat_base: bool = False  # keep no weights that validate worse than those of the model that is tuned
    sequence_length: Annotated[int, Field(ge=2, le=1 << 20)] | None = None  # the context, if None
    batch_size: Annotated[int, Field(ge=1, le=1 << 20)] = 8  # sequences of that length, over all processes
    micro_batch_size: Count = 8  # how many of them a worker takes at once
    recompute: bool = False  # activation checkpointing
    kept_tokens: Count | None = None  # in a worker's pass; for more, as many layers are recomputed as it takes
    frozen: Literal["float", "int8"] = "float"  # the weights under LoRA's adapters; int8 is for a CPU
    lora_layers: Count | None = None  # how many of the last layers get adapters; all, if None
    freeze_layers: bool = False  # only the tables, the last norm and any head learn
    beta: Annotated[float, Field(gt=0)] = 0.1  # DPO's: the higher, the nearer the model stays to its base
    workers: Annotated[int, Field(ge=1, le=256)] = 1  # CPU threads that each take a share of the batch
    precision: Literal["f32", "bf16", "f16"] = "f32"
    products: Literal["float", "int16"] = "float"  # int16 is for float32 on a CPU with no more than AVX2
    compile: bool = False
    optimizer: Literal["muon", "adamw"] = "muon"
    lr: Rate = 0.015  # of the layers' matrices
    adam_lr: Rate = 0.01  # of embeddings, the head, gains and biases
    weight_decay: Rate = 0.0
    warmup_steps: Annotated[int, Field(ge=0)] = 10
    cooldown: Annotated[float, Field(ge=0, le=1)] = 0.7  # the last share of the run, over which rates fall to 0
    clip: Rate = 1.0  # 0 for none
    label_smoothing: Share = 0.0
    noise: Share = 0.0
    short_start: bool = False
    tensorboard: bool = False


def parse_time(value: str | float) -> float:
    """Seconds, from a number or a text such as 45s, 10m or 1h30m."""
    units, text = ({"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "": 1}, str(value).strip().lower())
    part = r"(\d+\.?\d*|\.\d+)\s*(sec|min|s|m|h|d|$)\s*"
    parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else []
    seconds = sum(float(number) * units[unit] for number, unit in parts)
    if seconds <= 0:
        raise UserError(f"Cannot read {value!r} as a time. Write it like 45s, 10m or 1h30m.")
    return seconds


def normalise_keys(settings: Mapping[str, Any] | None, section: str) -> dict[str, Any]:
    """Refuse a misspelt name at once, before any work is done."""
    known = (
        [*(name for name in Spec.model_fields if "plugin" not in name), "bias"]
        if section == "model"
        else list(TrainSettings.model_fields)
    )
    if not isinstance(settings, Mapping | None):
        raise UserError(f"{section} must be a table of settings, not {settings!r}.")
    given = {str(name).replace("-", "_"): value for name, value in (settings or {}).items()}
    for name in given.keys() - known:
        raise unknown(f"{section} setting", name, known)
    return given


def read_config(path: Path) -> dict[str, Any]:
    """A TOML file of options, with the tables [model] and [train]."""
    with reading(path, "TOML"):
        return {name.replace("-", "_"): value for name, value in tomllib.loads("".join(read_text(path))).items()}
