"""A run as it was planned: all that is needed to start it, or to go on with it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict

from lmkiln.checkpoint import Checkpoint, Manifest
from lmkiln.data.batches import Batch, Batches
from lmkiln.tokenizer import Tokenizer
from lmkiln.training.plan import Brief
from lmkiln.training.settings import TrainSettings


class Record(BaseModel):
    """The `training` part of a model's manifest."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    task: str
    preset: str
    asked: dict[str, str]
    files: list[str]
    fingerprint: str
    data: dict[str, Any]  # the task's own choices about the data
    settings: TrainSettings
    result: dict[str, Any] | None = None  # once the run is finished


class Plan(NamedTuple):
    manifest: Manifest
    tokenizer: Tokenizer
    settings: TrainSettings
    data: dict[str, Any]


@dataclass(frozen=True)
class Material:
    """What a run reads."""

    batches: Batches
    validation: Batch | None
    summary: str
    validation_bytes: int = 0  # where bits per byte makes sense


class Task(Protocol):
    """One kind of data, and of thing to learn from it."""

    name: str
    fingerprint: str  # of the data's content

    def plan(self, brief: Brief, tokenizer: Tokenizer | None, base: Checkpoint | None) -> Plan: ...

    def load(self, plan: Plan) -> Material: ...
