"""What training needs to know of one kind of data, and of what is learnt from it. Each task is a file in `tasks`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from lmkiln.core.chat import Conversation
from lmkiln.core.checkpoint import Checkpoint, Manifest
from lmkiln.nn import Transformer
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.sources import Source
from lmkiln.system import storage
from lmkiln.training.data.batches import Batch, Batches
from lmkiln.training.data.packing import hold_out
from lmkiln.training.objective import Objective
from lmkiln.training.plan import RunPlan
from lmkiln.training.planner import Planner
from lmkiln.training.scoring import MOST_SCORED, SCORED_SHARE, Part, Row, Scored

if TYPE_CHECKING:
    from lmkiln.model import Model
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

    def __init__(self, source: Source, validation: Source | None, deadline: float, scored: Part | None = None) -> None:
        """A task that can do with part of its data stops reading at `deadline`, by `time.monotonic`.

        A study's task is `scored` on that part of the held-out data, and so holds more out.
        """
        self.sources, self.scored = (source, validation), scored
        contents = [each.fingerprint() for each in (source, validation) if each]
        self.fingerprint = storage.digest(contents, _Reading(source.options))

    def _hold_out(
        self, rows: Sequence[Row], questions: Sequence[str], share: float = 0.03, most: int = 1000
    ) -> tuple[list[Row], list[Row]]:
        return hold_out(rows, questions, *((SCORED_SHARE, MOST_SCORED) if self.scored else (share, most)))

    def _validated(self, held_out: Sequence[Row]) -> list[Row]:
        """Those of the held-out rows that this run validates on."""
        return (self.scored or Part()).of(held_out)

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

    @property
    def measure(self) -> str:
        """What `score` gives: a key of `MEASURES`."""
        return "loss"

    def score(self, runner: "StepRunner", saved: Callable[[], "Model"]) -> Scored:
        """For a study, on the held-out data. `saved` opens the trained model as a user would."""
        assert self.validation is not None
        return Scored(runner.total_loss(self.validation) / self.validation.terms)

    def finished(self, manifest: Manifest, result: Mapping[str, Any]) -> Manifest:
        """The manifest to save, now that the result is known."""
        return manifest
