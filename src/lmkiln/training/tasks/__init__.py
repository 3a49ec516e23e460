"""The things that a model can be trained to do. Each module here has one, as `TASK`, and is found by being here."""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING

from lmkiln.core.tokenizer import Tokenizer
from lmkiln.readers.layouts.preferences import has_preferences
from lmkiln.readers.sources import Source

if TYPE_CHECKING:
    from lmkiln.training.task import Task

LANGUAGE_MODELLING = ("text", "chat")  # a user asks for either as "lm", and the data decides between them


def task_names() -> list[str]:
    """This imports no task, and so no torch."""
    return [module.name for module in pkgutil.iter_modules(__path__)]


def task_choices() -> list[str]:
    """What --task takes."""
    return ["lm", *(name for name in task_names() if name not in LANGUAGE_MODELLING)]


def task_for(kind: str, language_model: bool = False) -> str:
    """The task for a kind of record, unless the user names one."""
    if kind == "conversations":
        return "chat"
    return "text" if language_model else {"pairs": "embed", "labels": "classify"}.get(kind, "text")


def learns_preferences(source: Source, base: Tokenizer | None) -> bool:
    """Rejected replies teach only a model that can chat already. Any other learns the chosen ones."""
    return bool(base and base.special_tokens.chat_template) and has_preferences(source)


def task_class(name: str) -> "type[Task]":
    found: type[Task] = import_module(f"{__name__}.{name}").TASK
    return found
