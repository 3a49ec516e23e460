"""A run as it was planned: all that is needed to start it, or to go on with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from lmkiln import storage
from lmkiln.checkpoint import Checkpoint, Manifest
from lmkiln.data.batches import Batch, Batches
from lmkiln.data.columns import Columns
from lmkiln.data.sources import Source
from lmkiln.errors import UserError
from lmkiln.presets import get_preset
from lmkiln.spec import Spec
from lmkiln.tokenizer import Tokenizer
from lmkiln.training.plan import Brief, choose_spec
from lmkiln.training.settings import TrainSettings

Row = TypeVar("Row")


class DataPlan(BaseModel):
    """A task's choices about its data, which a resumed run must repeat."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    share: float = Field(default=1.0, ge=1e-9, le=1)  # of the data that is prepared
    read_limit: PositiveInt | None = None  # the bytes of text that there was time to read
    longest: PositiveInt | None = None  # the tokens of an example, or of a text to embed; the sequence length if None
    held_out: bool = False  # whether some wordings of classes are kept for validation

    def sample(self, rows: Sequence[Row]) -> list[Row]:
        """That share of them. Not every nth one: a sheet may alternate between languages or topics."""
        return list(compress(rows, np.random.default_rng(0).permutation(len(rows)) < self.share * len(rows)))

    @property
    def described(self) -> str:
        return f" from an even 1/{1 / self.share:.0f} of it, which is more than this budget can read" * (self.share < 1)


class Record(BaseModel):
    """The `training` part of a model's manifest."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    task: str
    preset: str | None  # None if it went on from another model
    lora: int | None = Field(default=None, ge=1, le=1024)
    device: str
    asked: dict[str, str]
    fingerprint: str  # of the data
    sources: dict[str, str] = {}  # fingerprints of the base model and of the plug-in, where there are any
    planned_tokens: int = Field(ge=1, lt=1 << 80)
    data: DataPlan
    settings: TrainSettings
    result: dict[str, Any] | None = None  # once the run is finished


class Plan(NamedTuple):
    manifest: Manifest
    tokenizer: Tokenizer
    settings: TrainSettings
    data: DataPlan


@dataclass(frozen=True)
class Start:
    """What a run is given to begin with: a model, only a tokenizer, or nothing."""

    base: Checkpoint | None = None
    tokenizer: Tokenizer | None = None

    def spec(self, brief: Brief, data_bytes: int, tokenizer: Tokenizer, **defaults: Any) -> Spec:
        if self.base is None:
            return choose_spec(brief, data_bytes, tokenizer.size, **defaults)
        spec = self.base.spec.replace(**brief.model)
        free = ("dropout", "causal", *(["context"] if spec.positions == "rotary" else []))
        for name in (name for name in Spec.model_fields if name not in free):
            if getattr(spec, name) != getattr(self.base.spec, name):
                raise UserError(
                    f"With --from, model.{name} is that of {self.base.name}. Only {', '.join(free)} can change."
                )
        return spec

    def manifest(self, brief: Brief, spec: Spec, tokenizer: Tokenizer) -> Manifest:
        if self.base is None:
            return Manifest(model=spec, markers=tokenizer.markers, sampling=get_preset(brief.preset).sampling)
        kept = self.base.manifest.model_dump(include={"sampling", "stopping", "pooling"})
        return Manifest(model=spec, markers=tokenizer.markers, provenance=self.base.manifest.history, **kept)


class Retrieval(NamedTuple):
    """Held-out texts, and the stored ones that they are matched against. A text's target is its class."""

    asked: Batch
    stored: Batch


@dataclass(frozen=True)
class Material:
    """What a run reads."""

    batches: Batches
    validation: Batch | None
    summary: str
    validation_bytes: int = 0  # where bits per byte makes sense
    recital: Batch | None = None  # answers that the model should know by heart
    stored_answers: int = 0
    question: str = ""  # to show an answer to
    retrieval: Retrieval | None = None  # when a model is tuned to embed by class
    class_members: Batch | None = None  # some texts of each class, when embedding by class
    scored: bool = False  # when embedding pairs


class Task(Protocol):
    """One kind of data, and of thing to learn from it."""

    name: str
    fingerprint: str  # of the data's content

    def plan(self, brief: Brief, start: Start) -> Plan: ...

    def load(self, plan: Plan) -> Material: ...


def sheet_fingerprint(source: Source, validation: Source | None, columns: Columns) -> str:
    return storage.digest([each.fingerprint() for each in (source, validation) if each], columns)
