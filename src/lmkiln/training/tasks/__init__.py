"""The things that a model can be trained to do. Each module here has one, as `TASK`, and is found by being here."""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lmkiln.training.task import Task

LANGUAGE_MODELLING = ("text", "chat")  # a user asks for either as "lm", and the data decides between them


def task_choices() -> list[str]:
    """What --task takes. This imports no task, and so no torch."""
    names = (module.name for module in pkgutil.iter_modules(__path__))
    return ["lm", *(name for name in names if name not in LANGUAGE_MODELLING)]


def task_class(name: str) -> "type[Task]":
    found: type[Task] = import_module(f"{__name__}.{name}").TASK
    return found
