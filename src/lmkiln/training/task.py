"""What training needs to know of one kind of data, and of what is learnt from it. Each task is a file in `tasks`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from lmkiln.core.chat import Conversation
from lmkiln.core.checkpoint import Checkpoint, Manifest
from lmkiln.nn import Transformer
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.sources import Source
from lmkiln.system import storage
from lmkiln.training.data.batches import Batch, Batches
from lmkiln.training.objective import Objective
from lmkiln.training.plan import RunPlan
from lmkiln.training.planner import Planner

if TYPE_CHECKING:
    from lmkiln.training.step import StepRunner


class _Reading:
    """The columns as a run's fingerprint spells them. Saved runs hold that, so this is part of their format."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options

    def __repr__(self) -> str:
        roles = ("question", "answer", "context", "label")
        named = (f"{role}={getattr(self._options, role + '_column')!r}" for role in roles)
        return f"Columns({', '.join(named)})"


class Task:
    """A run calls `plan` unless it is resumed, then `prepare`, then `objective`. The other methods are optional."""

    name: ClassVar[str]  # that of its file

    # `prepare` sets these.
    batches: Batches
    summary: str  # of the data, for the user
    validation: Batch | None = None
    validation_bytes = 0  # of text, where bits per byte makes sense
    sample_prompt: str | None = None  # a question for the trained model to answer, or "" for it to write freely
    base_share = 0.0  # of the saved weights, which are then an average of the base model's and the tuned ones
    to_measure: Sequence[Conversation] = ()  # held-out rows that the saved model is to answer, for its exact match
    closing_tokens = 0  # that `final_metrics` will run the model on

    def __init__(self, source: Source, validation: Source | None, deadline: float) -> None:
        """A task that can do with part of its data stops reading at `deadline`, by `time.monotonic`."""
        contents = [each.fingerprint() for each in (source, validation) if each]
        self.fingerprint = storage.digest(contents, _Reading(source.options))

    def preferred(self, base: Checkpoint | None) -> "Task":
        """The task that suits this data and base best, where the user has named none."""
        return self

    def default_base(self) -> str | None:
        """The model to go on from, if the user names neither one nor an architecture."""
        return None

    def plan(self, planner: Planner) -> RunPlan:
        raise NotImplementedError

    def prepare(self, plan: RunPlan) -> None:
        """Tokenize the data as the plan says."""
        raise NotImplementedError

    def objective(self, model: Transformer, plan: RunPlan, tuning: bool) -> Objective:
        """`tuning` says that the model is a trained one."""
        raise NotImplementedError

    def accuracy(self, runner: "StepRunner") -> float | None:
        """On the held-out data. If there is one, it decides whether weights beat the base's, in place of the loss."""
        return None

    def final_metrics(self, runner: "StepRunner") -> tuple[dict[str, Any], str]:
        """More figures for the run's result, and a sentence that gives them. Every process calls it."""
        return {}, ""

    def finished(self, manifest: Manifest, result: Mapping[str, Any]) -> Manifest:
        """The manifest to save, now that the result is known."""
        return manifest
