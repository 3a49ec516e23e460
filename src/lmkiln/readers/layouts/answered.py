"""Questions with their answers, and texts with their labels."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.errors import UserError
from lmkiln.readers.documents import read_document
from lmkiln.readers.documents.paragraphs import joined
from lmkiln.readers.documents.questions import Questions, find_questions
from lmkiln.readers.layouts.columns import AnswerColumns, Columns, NoLayout
from lmkiln.readers.layouts.messages import as_json, structured
from lmkiln.readers.layouts.verdicts import WEIGHTS, Judge, label_key, label_meanings, polarity
from lmkiln.readers.layouts.walk import Layout, read_records
from lmkiln.readers.names import role_of
from lmkiln.readers.records import Answered
from lmkiln.readers.sources import Source
from lmkiln.readers.spelling import is_question
from lmkiln.readers.tables.cells import cell_text
from lmkiln.readers.tally import Incomplete, Tally


def field_text(value: Any) -> str:
    """An object or a list stands for its JSON."""
    if type(value) is str and value.isascii() and "\r" not in value:
        return value.strip()
    return as_json(value) if isinstance(value, list | dict) else cell_text(value).strip()


def verdict_columns(columns: Columns, found: AnswerColumns | None) -> list[str]:
    """Beside a text's class, a score is more likely a part of the data than a verdict on it."""
    taken = [*found.questions, found.answer] if found else []
    if found and found.is_label:
        return [name for name in columns.free if name in WEIGHTS]
    if columns.having("chosen") and columns.having("rejected"):  # these two are then replies
        taken += columns.having("chosen", "rejected")
    named = [name for name in [columns.given("label_column")] if name]
    usual = [name for name in columns.free if polarity(name) is not None and name not in taken]
    return named + [name for name in usual if not (role_of(name) == "label" and columns.is_given("label_column"))]


class AnswerReader:
    """Takes a row's wordings of its question, and its answer."""

    def __init__(self, columns: Columns, found: AnswerColumns, tally: Tally) -> None:
        self._found, self._tally = found, tally
        self._first, self._one_column = found.questions[0], len(found.questions) == 1
        self._several = {name for name in found.questions if role_of(name) in ("questions", "wording")}
        self._answer_role = role_of(found.answer)
        self._meanings = label_meanings(columns.options) if found.is_label else {}
        # Where rows name their intent, its answer is often written only beside the first wording.
        self._intent = (
            None if found.is_label else next((name for name in ("intent", "tag") if name in columns.free), None)
        )
        self._intent_answers: dict[str, str] = {}
        self.lacking = Incomplete(f"with no {self._first!r} or {found.answer!r}")
        others = f" (other wordings in {', '.join(map(repr, found.questions[1:]))})" if found.questions[1:] else ""
        nouns = ("texts", "labels") if found.is_label else ("questions", "answers")
        self.meaning = f"{nouns[0]} in {self._first!r}{others}, {nouns[1]} in {found.answer!r}"

    def wordings(self, cells: dict[str, Any]) -> list[str]:
        if self._one_column and not self._several:
            text = field_text(cells.pop(self._first, None))
            return [text] if text else []
        texts: list[Any] = []
        for name in self._found.questions:
            value = cells.pop(name, None)
            texts += _several(value) if name in self._several else [value]
        return list(dict.fromkeys(filter(None, map(field_text, texts))))

    def answer(self, cells: dict[str, Any]) -> str:
        value = cells.pop(self._found.answer, None)
        if type(value) is not str and self._answer_role in ("answers", "steps"):
            value = self._one_of(value)
        text = field_text(value)
        if self._intent and (intent := field_text(cells.pop(self._intent, None))):
            text = text or self._intent_answers.get(intent, "")
            if text:
                self._intent_answers.setdefault(intent, text)
        return self._meanings.get(label_key(text), text) if self._meanings else text

    def _one_of(self, value: Any) -> Any:
        """Under a name in the plural, a list holds several answers that are all right."""
        if isinstance(value, dict) and isinstance(value.get("text"), list):  # as SQuAD has them
            value = value["text"]
        if not isinstance(value, list):
            return value
        if any(isinstance(each, dict) and any(polarity(key) is not None for key in each) for each in value):
            raise UserError(f"{self._found.answer!r} holds several answers with ratings. Give each its own row.")
        texts = [field_text(each["text"] if isinstance(each, dict) and "text" in each else each) for each in value]
        if self._answer_role == "steps":
            return "\n".join(texts)
        if len(set(texts)) > 1:
            self._tally.set_aside(f"{self._found.answer} after the first")
        return next(filter(None, texts), None)


def _several(value: Any) -> list[Any]:
    """A list of wordings, or a cell that has one on each line, or after each bar or question mark."""
    value = structured(value)
    if isinstance(value, list):
        return [each.get("text", each) if isinstance(each, dict) else each for each in value]
    parts = re.split(r"\n|\|", field_text(value))
    listed = [part for each in parts for part in each.split(";")]
    return listed if all(is_question(each) or not each.strip() for each in listed) else parts


class AnsweredLayout(Layout[Answered]):
    blank_answers = False  # whether a row may have none

    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        if (found := columns.answers()) is None:
            raise columns.missing_answers()
        self._reader, self._tally, self._name = AnswerReader(columns, found, tally), tally, name
        self._is_label, self._context = found.is_label, columns.given("context_column")
        self._judge, self._verdicts = Judge(columns.options), verdict_columns(columns, found)
        # A question is matched alone, unless the user names its context.
        self._aside = [
            name for name in columns.having("context", "document", "rejected") if name not in found.questions
        ]
        self.meaning = self._reader.meaning + (f", context in {self._context!r}" if self._context else "")

    def read(self, cells: dict[str, Any], number: int) -> list[Answered]:
        wordings, answer = self._reader.wordings(cells), self._reader.answer(cells)
        if not wordings or not (answer or self.blank_answers):
            raise self._reader.lacking.with_traceback(None)
        if cells:
            self._judge.check(cells, self._verdicts)
            if self._context and (context := field_text(cells.pop(self._context, None))):
                wordings = [f"{each}\n\n{context}" for each in wordings]
            for name in self._aside:
                if cells.pop(name, None):
                    self._tally.set_aside(name)
        self.size += len(wordings[0]) + len(answer)
        source = f"{self._name}, row {number}"
        if len(wordings) == 1:
            return [Answered(wordings[0], answer, source, self._is_label)]
        return [Answered(each, answer, source, self._is_label) for each in wordings]


def document_answers(questions: Questions, name: str) -> Iterator[Answered]:
    for wordings, section in questions.asked:
        yield from (Answered(each, joined(section.body), section.source(name)) for each in wordings)


def faq_document(source: Source, path: Path, tally: Tally) -> Iterator[Answered]:
    """The questions in a file that is not a table. Its other text is counted."""
    questions = find_questions(read_document(path, source.options.encoding))
    if not questions.is_faq:
        raise NoLayout(
            f"{path} is neither a table nor a list of questions and answers.",
            "Make each question a heading, or put Q: before it and A: before its answer.",
        )
    tally.layout(str(path), "questions, each with the text under it as its answer")
    for section in questions.others:
        if section.body or is_question(section.headings[-1].text):
            reason = "outside the questions and answers" if section.body else "with a question and no answer"
            tally.leave_out("section", reason, section.source(str(path)))
    yield from document_answers(questions, source.short_name(path))


def read_answered(source: Source) -> list[Answered]:
    return read_records(source, AnsweredLayout, partial(faq_document, source), may_guess=True)


class _AskedLayout(AnsweredLayout):
    blank_answers = True


def read_asked(source: Source) -> list[Answered]:
    """Questions to test with. A blank answer says that the question should get none."""
    return read_records(source, _AskedLayout, partial(faq_document, source), may_guess=True)
