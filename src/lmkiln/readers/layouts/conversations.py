"""Conversations, from messages, from questions and answers, or from both in one row."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.core.chat import Conversation, Message
from lmkiln.readers.layouts.answered import AnswerReader, faq_document, field_text, verdict_columns
from lmkiln.readers.layouts.asking import Surroundings
from lmkiln.readers.layouts.columns import AnswerColumns, Columns
from lmkiln.readers.layouts.messages import is_turns, structured
from lmkiln.readers.layouts.transcripts import has_special_tokens, parse_transcript, without_end
from lmkiln.readers.layouts.walk import Layout, read_records
from lmkiln.readers.names import role_of
from lmkiln.readers.sources import Source
from lmkiln.readers.tally import Incomplete, LeftOut, Tally

_MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")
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
        self._tally, self._messages = tally, messages_column(columns)
        found = self._answer_columns(columns)
        if not (found or self._messages):
            raise columns.missing_answers()
        self._found, self._answers = found, AnswerReader(columns, found, tally) if found else None
        taken = [self._messages, *([*found.questions, found.answer] if found else [])]
        self._surroundings = Surroundings(columns, tally, taken, bool(found))
        self._judge, self._turns = self._surroundings.judge, self._surroundings.turns
        self._rejected = [name for name in columns.having("rejected") if name not in taken]
        self._media = [name for name in columns.free if name in _MEDIA_COLUMNS]
        self._reasoning = [name for name in columns.free if found and name in _REASONING_COLUMNS and name not in taken]
        self._verdicts = verdict_columns(columns, found)
        self._metadata = [name for name in columns.free if name in ("metadata", "meta")]
        self._other_fields = {*self._surroundings.fields, *self._rejected, *self._media}
        self._other_fields |= {*self._verdicts, *self._metadata, *self._reasoning}
        self._lacking = Incomplete("with no reply to learn")
        parts = [f"conversations in {self._messages!r}"] if self._messages else []
        if found and self._answers:
            parts.append(
                self._answers.meaning if found.questions != [self._messages] else f"replies in {found.answer!r}"
            )
        parts += self._surroundings.parts
        parts += [f"reasoning in {' and '.join(map(repr, self._reasoning))}"] if self._reasoning else []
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
            after = self._surroundings.after_question(cells, reply[0]["content"])
            return [[*turns, Message(role="user", content=each + after), *reply] for each in wordings]
        # Replies within a prompt are there to be read.
        for each in turns:
            if each["role"] == "assistant":
                each["weight"] = 0
        return [[*turns, *reply]]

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
        return self._surroundings.around(wordings, cells)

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


def _of_document(source: Source, path: Path, tally: Tally) -> Iterator[Conversation]:
    for each in faq_document(source, path, tally):
        yield Conversation(
            [Message(role="user", content=each.question), Message(role="assistant", content=each.answer)]
        )


def read_conversations(source: Source) -> list[Conversation]:
    return read_records(source, ConversationLayout, partial(_of_document, source), may_guess=True)
