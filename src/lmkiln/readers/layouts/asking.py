"""What a row asks of a chat model: its question, and the fields that go around it."""

from collections.abc import Collection
from string import ascii_uppercase
from typing import Any

from lmkiln.core.chat import Conversation, Message, checked_variables
from lmkiln.errors import UserError
from lmkiln.readers.layouts.answered import field_text
from lmkiln.readers.layouts.columns import Columns
from lmkiln.readers.layouts.messages import MessageReader, is_turns, structured, tool_list
from lmkiln.readers.layouts.verdicts import Judge
from lmkiln.readers.tables.cells import as_number
from lmkiln.readers.tally import Tally

_VARIABLES = "chat template kwargs"


class Surroundings:
    """A row's context, choices, system prompt, history and tools, in the columns that are not `taken`."""

    def __init__(self, columns: Columns, tally: Tally, taken: Collection[str | None], has_question: bool) -> None:
        def having(*roles: str) -> list[str]:
            return [name for name in columns.having(*roles) if name not in taken]

        self.judge = Judge(columns.options)
        self.turns = MessageReader(self.judge, tally, set(columns.options.ignore_column or ()), columns.table.name)
        self._system, self._history, self._tools = having("system"), having("history"), having("tools")
        self._contexts = [name for name in [columns.given("context_column")] if name]
        if has_question and not columns.is_given("context_column"):
            self._contexts = having("context") or having("document")
        self._choices = having("choices") if has_question else []
        self._has_variables = _VARIABLES in columns.free
        self.fields = {*self._system, *self._history, *self._tools, _VARIABLES}  # that `around` takes
        extras = {"context": self._contexts, "choices": self._choices, "system prompts": self._system}
        extras |= {"earlier turns": self._history, "tools": self._tools}
        self.parts = [f"{what} in {' and '.join(map(repr, names))}" for what, names in extras.items() if names]

    def after_question(self, cells: dict[str, Any], answer: str = "") -> str:
        if not (self._contexts or self._choices):
            return ""
        parts = [field_text(cells.pop(name, None)) for name in self._contexts]
        for name in self._choices:
            parts.append(_lettered(name, structured(cells.pop(name, None)), answer))
        return "".join(f"\n\n{part}" for part in parts if part)

    def around(
        self, wordings: list[list[Message]], cells: dict[str, Any]
    ) -> tuple[list[list[Message]], dict[str, Any] | None]:
        """Each conversation after the system prompt and the history, and the variables for the template."""
        history = [
            turn for name in self._history if (value := cells.pop(name, None)) for turn in self.turns.read(value)
        ]
        systems = [
            self.turns.read([{"role": "system", "content": value}])[0]["content"].strip()
            for name in self._system
            if (value := cells.pop(name, None))
        ]
        if history or any(systems):
            wordings = [_opened(messages, systems, history) for messages in wordings]
        variables = (
            dict(checked_variables(structured(cells.pop(_VARIABLES, None) or None))) if self._has_variables else {}
        )
        for name in self._tools:
            if tools := structured(cells.pop(name, None)):
                variables["tools"] = tool_list(tools)
        return wordings, variables or None


class AskingReader(Surroundings):
    """For rows that are yet to be answered. A reply that ends a conversation is left out."""

    def __init__(self, columns: Columns, tally: Tally, column: str, has_messages: bool) -> None:
        super().__init__(columns, tally, [column], not has_messages)
        self._column, self._has_messages = column, has_messages

    def read(self, cells: dict[str, Any]) -> Conversation | None:
        asked = cells.pop(self._column, None)
        if asked and (self._has_messages or (type(asked) is not str and is_turns(asked))):
            turns = self.turns.read(asked)
            while turns and turns[-1]["role"] == "assistant":
                turns.pop()
        else:
            text = field_text(asked)
            turns = [Message(role="user", content=text + self.after_question(cells))] if text else []
        if not turns:
            return None
        (messages,), variables = self.around([turns], cells)
        return Conversation(messages, variables)


def _opened(messages: list[Message], systems: list[str], history: list[Message]) -> list[Message]:
    own = [each["content"] for each in messages[:1] if each["role"] == "system"]
    system = "\n\n".join(dict.fromkeys(filter(None, [*systems, *own])))
    return [*([Message(role="system", content=system)] if system else []), *history, *messages[len(own) :]]


def _lettered(name: str, choices: Any, answer: str) -> str:
    """The choices of a question, as the lines "A. ...", "B. ..."."""
    if isinstance(choices, dict) and choices.keys() == {"text", "label"}:  # as ARC has them
        choices = dict(zip(choices["label"], choices["text"], strict=False))
    if isinstance(choices, list):
        if as_number(answer) is not None and answer not in map(field_text, choices):
            raise UserError(
                f"the answer {answer} may count its {name!r} from 0 or from 1. Give answers as letters or as text."
            )
        choices = dict(
            zip(ascii_uppercase if len(choices) <= 26 else range(1, len(choices) + 1), choices, strict=False)
        )
    if isinstance(choices, dict):
        return "\n".join(f"{letter}. {field_text(choice)}" for letter, choice in choices.items())
    return field_text(choices)
