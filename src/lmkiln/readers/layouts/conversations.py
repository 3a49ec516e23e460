"""Conversations, from messages, from questions and answers, or from both in one row."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from lmkiln.core.chat import Conversation, Message, checked_variables
from lmkiln.errors import UserError
from lmkiln.readers.layouts.answered import AnswerReader, faq_document, field_text, verdict_columns
from lmkiln.readers.layouts.columns import AnswerColumns, Columns
from lmkiln.readers.layouts.messages import MessageReader, is_turns, structured, tool_list
from lmkiln.readers.layouts.transcripts import has_special_tokens, parse_transcript, without_end
from lmkiln.readers.layouts.verdicts import Judge
from lmkiln.readers.layouts.walk import Layout, read_records
from lmkiln.readers.names import role_of
from lmkiln.readers.sources import Source
from lmkiln.readers.tables.cells import as_number
from lmkiln.readers.tally import Incomplete, LeftOut, Tally

_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
_VARIABLES = "chat template kwargs"
_REASONING_COLUMNS = ("reasoning", "reasoning content", "thinking", "cot", "complex cot", "chain of thought")


def messages_column(columns: Columns) -> str | None:
    """One that holds whole conversations, as lists of turns or as text in a chat format."""
    if columns.given("question_column") and columns.given("answer_column"):
        return None
    if named := columns.given("column"):
        values = columns.table.values(named)
        marked = [is_turns(each) or (isinstance(each, str) and has_special_tokens(each)) for each in values]
        return named if 2 * sum(marked) > len(marked) else None
    for name in columns.having("messages"):
        values = columns.table.values(name)
        if not values or any(not isinstance(structured(each), str) or parse_transcript(each) for each in values):
            return name
    has_answers = columns.having("answer", "answers", "steps") or (columns.having("chosen") and columns.question())
    for name in columns.free:
        if role_of(name) in (None, "text", "document", "chosen") and not has_answers:
            values = columns.table.values(name)[:20]
            found = [
                is_turns(structured(each)) or (isinstance(each, str) and parse_transcript(each)) for each in values
            ]
            if 2 * sum(map(bool, found)) > len(found):
                return name
    return None


class ConversationLayout(Layout[Conversation]):
    """A row is its system prompt, history, messages, question and answer, in that order, as far as it has them."""

    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        self._tally, self._judge = tally, Judge(columns.options)
        self._turns = MessageReader(self._judge, tally, set(columns.options.ignore_column or ()), columns.table.name)
        self._messages = messages_column(columns)
        found = self._answer_columns(columns)
        if not (found or self._messages):
            raise columns.missing_answers()
        self._found, self._answers = found, AnswerReader(columns, found, tally) if found else None
        taken = [self._messages, *([*found.questions, found.answer] if found else [])]

        def having(*roles: str) -> list[str]:
            return [name for name in columns.having(*roles) if name not in taken]

        self._system, self._history, self._tools = having("system"), having("history"), having("tools")
        self._contexts = [name for name in [columns.given("context_column")] if name]
        if found and not columns.is_given("context_column"):
            self._contexts = having("context") or having("document")
        self._choices = having("choices") if found else []
        self._rejected = having("rejected")
        self._media = [name for name in columns.free if name in _MEDIA_COLUMNS]
        self._reasoning = [name for name in columns.free if found and name in _REASONING_COLUMNS and name not in taken]
        self._verdicts = verdict_columns(columns, found)
        self._metadata = [name for name in columns.free if name in ("metadata", "meta")]
        self._has_variables = _VARIABLES in columns.free
        self._other_fields = {*self._system, *self._history, *self._tools, *self._rejected, *self._media}
        self._other_fields |= {*self._verdicts, *self._metadata, *self._reasoning, _VARIABLES}
        self._lacking = Incomplete("with no reply to learn")
        parts = [f"conversations in {self._messages!r}"] if self._messages else []
        if found and self._answers:
            parts.append(
                self._answers.meaning if found.questions != [self._messages] else f"replies in {found.answer!r}"
            )
        extras = {"context": self._contexts, "choices": self._choices, "system prompts": self._system}
        extras |= {"earlier turns": self._history, "tools": self._tools, "reasoning": self._reasoning}
        parts += [f"{what} in {' and '.join(map(repr, names))}" for what, names in extras.items() if names]
        self.meaning = ", ".join(parts)

    def _answer_columns(self, columns: Columns) -> AnswerColumns | None:
        if not self._messages:
            return columns.answers()
        if columns.given("column"):
            return None
        usual = columns.having("chosen") or columns.having("answer", "answers")
        if answer := columns.given("answer_column") or next((name for name in usual if name != self._messages), None):
            return AnswerColumns([columns.question() or self._messages], answer)
        return None

    def read(self, cells: dict[str, Any], number: int) -> list[Conversation]:
        value = cells.pop(self._messages, None) if self._messages else None
        turns = self._turns.read(value) if value else []
        has_reply = bool(turns) and turns[-1]["role"] == "assistant"
        if self._found and (not has_reply or role_of(self._found.answer) == "chosen"):
            wordings = self._asked_and_answered(turns, cells)
        else:
            wordings = [turns]
        variables = None
        if cells and not self._other_fields.isdisjoint(cells):
            wordings, variables = self._with_other_fields(wordings, cells)
        for messages in wordings:
            self._check_replies(messages)
        return [Conversation(messages, variables) for messages in wordings]

    def _asked_and_answered(self, turns: list[Message], cells: dict[str, Any]) -> list[list[Message]]:
        """The conversation for each wording of the question."""
        assert self._found and self._answers
        asked, answered = cells.get(self._found.questions[0]), cells.get(self._found.answer)
        if type(answered) is str and answered[:2] == "[{":
            answered = structured(answered)
        transcript = type(answered) is str and "\n\nAssistant: " in answered and parse_transcript(answered)
        if transcript or (type(answered) is not str and is_turns(answered)):
            del cells[self._found.answer]
            reply = self._turns.read(answered)
            if reply[0]["role"] in ("system", "user"):  # it repeats the prompt
                cells.pop(self._found.questions[0], None)
                return [reply]
        else:
            reply = [Message(role="assistant", content=self._answers.answer(cells))]
        if type(asked) is str and asked[:1] in ("[", "<", "#", "\n"):
            asked = parse_transcript(asked) or structured(asked)
            if is_turns(asked):
                reply[-1]["content"] = without_end(reply[-1]["content"])
        if type(asked) is not str and is_turns(asked):
            del cells[self._found.questions[0]]
            turns = turns or self._turns.read(asked)
        elif not turns or (turns[-1]["role"] == "system"):
            wordings = self._answers.wordings(cells)
            if not (wordings and (reply[0]["content"] or "tool_calls" in reply[0])):
                raise self._answers.lacking.with_traceback(None)
            after = self._context(cells, reply[0]["content"]) if self._contexts or self._choices else ""
            return [[*turns, Message(role="user", content=each + after), *reply] for each in wordings]
        # Replies within a prompt are there to be read.
        for each in turns:
            if each["role"] == "assistant":
                each["weight"] = 0
        return [[*turns, *reply]]

    def _context(self, cells: dict[str, Any], answer: str) -> str:
        parts = [field_text(cells.pop(name, None)) for name in self._contexts]
        for name in self._choices:
            parts.append(_lettered(name, structured(cells.pop(name, None)), answer))
        return "".join(f"\n\n{part}" for part in parts if part)

    def _with_other_fields(
        self, wordings: list[list[Message]], cells: dict[str, Any]
    ) -> tuple[list[list[Message]], dict[str, Any] | None]:
        self._judge.check(cells, self._verdicts)
        for name in self._metadata:
            self._judge.check_within(name, cells.get(name))
        if any(cells.get(name) for name in self._media):
            raise LeftOut("with a picture, a sound or a file")
        for name in self._rejected:
            if cells.pop(name, None):
                self._tally.set_aside(name)
        if reasoning := "\n\n".join(filter(None, [field_text(cells.pop(name, None)) for name in self._reasoning])):
            self.size += len(reasoning)
            for messages in wordings:
                messages[-1].setdefault("reasoning_content", reasoning)
        history = [
            turn for name in self._history if (value := cells.pop(name, None)) for turn in self._turns.read(value)
        ]
        systems = [
            self._turns.read([{"role": "system", "content": value}])[0]["content"].strip()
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

    def _check_replies(self, messages: list[Message]) -> None:
        """An empty reply is never learnt, and a row must have one that is."""
        learnt = marked = False
        for place, message in enumerate(messages):
            self.size += len(message["content"])
            if not message["content"] and message["role"] == "user":
                raise Incomplete("with an empty message from the user")
            if message["role"] != "assistant" or place == 0:
                continue
            if "weight" in message:
                marked = True
            elif message["content"].strip() or "tool_calls" in message:
                learnt = True
            else:
                message["weight"] = 0
        if not learnt:
            raise (
                LeftOut("whose replies are all marked as not to be learnt")
                if marked
                else self._lacking.with_traceback(None)
            )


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


def _of_document(source: Source, path: Path, tally: Tally) -> Iterator[Conversation]:
    for each in faq_document(source, path, tally):
        yield Conversation(
            [Message(role="user", content=each.question), Message(role="assistant", content=each.answer)]
        )


def read_conversations(source: Source) -> list[Conversation]:
    return read_records(source, ConversationLayout, partial(_of_document, source), may_guess=True)
