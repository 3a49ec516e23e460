"""A run as it was planned: all that is needed to start it, or to go on with it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict

from lmkiln.checkpoint import Checkpoint, Manifest
from lmkiln.data.batches import Batch, Batches
from lmkiln.errors import UserError
from lmkiln.presets import get_preset
from lmkiln.spec import Spec
from lmkiln.tokenizer import Tokenizer
from lmkiln.training.plan import Brief, Tuning, choose_spec
from lmkiln.training.settings import TrainSettings


class Record(BaseModel):
    """The `training` part of a model's manifest."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    task: str
    preset: str | None  # None if it went on from another model
    lora: int | None = None
    device: str
    asked: dict[str, str]
    files: list[str]
    fingerprint: str
    planned_tokens: int
    data: dict[str, Any]  # the task's own choices about the data
    settings: TrainSettings
    result: dict[str, Any] | None = None  # once the run is finished


class Plan(NamedTuple):
    manifest: Manifest
    tokenizer: Tokenizer
    settings: TrainSettings
    data: dict[str, Any]


@dataclass(frozen=True)
class Start:
    """What a run is given to begin with: a model, only a tokenizer, or nothing."""

    base: Checkpoint | None = None
    tokenizer: Tokenizer | None = None
    lora: int | None = None

    @property
    def tuning(self) -> Tuning | None:
        return Tuning(self.lora) if self.base else None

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
        sampling = self.base.manifest.sampling if self.base else get_preset(brief.preset).sampling
        return Manifest(model=spec, markers=tokenizer.markers, sampling=sampling)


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
    class_members: Batch | None = None  # some texts of each class, when embedding by class
    scored: bool = False  # when embedding pairs


class Task(Protocol):
    """One kind of data, and of thing to learn from it."""

    name: str
    fingerprint: str  # of the data's content

    def plan(self, brief: Brief, start: Start) -> Plan: ...

    def load(self, plan: Plan) -> Material: ...
