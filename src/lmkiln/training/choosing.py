"""Which task a user's data and options call for, and which model it goes on from."""

from lmkiln.core.checkpoint import Checkpoint
from lmkiln.readers.layouts.kinds import kind_of
from lmkiln.training.config import RunConfig
from lmkiln.training.scoring import Part
from lmkiln.training.task import Task
from lmkiln.training.tasks import learns_preferences, task_class, task_for, task_names


def open_task(
    config: RunConfig, saved: str | None, base: Checkpoint | None, deadline: float, scored: Part | None = None
) -> Task:
    """`saved` is the task that the run began with. The last two arguments are those of `Task`."""
    name, (source, validation) = saved if saved and config.task in (None, "lm") else config.task, config.sources()
    if name is None and base is not None and base.manifest.reranks and kind_of(source, for_encoder=True) != "labels":
        name = "rerank"
    if name in task_names():
        return task_class(name)(source, validation, deadline, scored)
    kind = kind_of(source)
    if name is None and kind == "conversations" and learns_preferences(source, base.tokenizer if base else None):
        return task_class("preference")(source, validation, deadline, scored)
    task = task_class(task_for(kind, language_model=name == "lm"))(source, validation, deadline, scored)
    return task if name == "lm" else task.preferred(base)
