"""What was decided for a run: all that is needed to start it, or to go on with it."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from lmkiln.core.checkpoint import Manifest
from lmkiln.core.spec import Spec
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import validated
from lmkiln.training.settings import TrainSettings

Row = TypeVar("Row")


class DataSettings(BaseModel):
    """A task's choices about its data, which a resumed run must repeat."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    share: float = Field(default=1.0, ge=1e-9, le=1)  # of the data that is prepared
    read_limit: PositiveInt | None = None  # the bytes of text that there was time to read
    longest: PositiveInt | None = None  # the tokens of an example, or of a text to embed; the sequence length if None
    shared: NonNegativeInt = 0  # at most, the tokens of a prefix that the examples in a row have only once
    held_out: bool = False  # whether some wordings of classes are kept for validation

    def sample(self, rows: Sequence[Row]) -> list[Row]:
        """That share of them. Not every nth one: a sheet may alternate between languages or topics."""
        return list(compress(rows, np.random.default_rng(0).permutation(len(rows)) < self.share * len(rows)))

    @property
    def described(self) -> str:
        if self.share == 1:
            return ""
        return f" from an even 1/{1 / self.share:.0f} of it, which is more than this budget can read"


class RunPlan(BaseModel):
    """It is stored as the model's own files: the manifest, with the other fields as its `training`."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    manifest: Manifest = Field(exclude=True)
    tokenizer: Tokenizer = Field(exclude=True)
    task: str
    preset: str | None  # None if it went on from another model
    lora: int | None = Field(default=None, ge=1, le=1024)
    device: str
    asked: dict[str, str]
    fingerprint: str  # of the data
    sources: dict[str, str] = {}  # fingerprints of the base model and of the plug-in, where there are any
    plugin_settings: dict[str, bool | int | float | str] = {}
    planned_tokens: int = Field(ge=1, lt=1 << 80)
    data: DataSettings
    settings: TrainSettings
    result: dict[str, Any] | None = None  # once the run is finished

    @classmethod
    def from_stored(cls, manifest: Manifest, tokenizer: Tokenizer) -> Self:
        return validated(cls, (manifest.training or {}) | {"manifest": manifest, "tokenizer": tokenizer}, "training")

    def stored(self) -> Manifest:
        return self.manifest.model_copy(update={"training": self.model_dump(mode="json")})

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @property
    def spec(self) -> Spec:
        return self.manifest.model

    @property
    def sequence_length(self) -> int:
        return self.settings.sequence_length or self.spec.context
