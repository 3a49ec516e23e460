"""What can be answered from: questions with their answers, and the passages of documents."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.readers.documents import read_document
from lmkiln.readers.documents.markdown import plain_paragraphs
from lmkiln.readers.documents.paragraphs import Paragraph, Section, passages, sections
from lmkiln.readers.documents.questions import find_questions
from lmkiln.readers.layouts.answered import AnsweredLayout, document_answers, field_text
from lmkiln.readers.layouts.columns import Columns
from lmkiln.readers.layouts.conversations import ConversationLayout, messages_column
from lmkiln.readers.layouts.texts import row_text
from lmkiln.readers.layouts.walk import Layout, read_records
from lmkiln.readers.names import role_of
from lmkiln.readers.records import Answered, Passage
from lmkiln.readers.sources import Source
from lmkiln.readers.tally import Incomplete, LeftOut, Tally

MOST_ENTRIES = 500_000  # their vectors then take up to 2.3 GB

Entry = Answered | Passage


class _KnowledgeLayout(Layout[Entry]):
    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        self._name, self._text = name, columns.given("column")
        self._inner: AnsweredLayout | ConversationLayout | None = None
        if messages_column(columns):
            self._inner = ConversationLayout(columns, tally, name)
        elif not self._text:
            found, text = columns.answers(), columns.main_text()
            # An article's category or tag is no answer to it.
            is_article = text and role_of(text) in ("text", "document") and (not found or columns.having("title"))
            if is_article and (not found or (found.is_label and not columns.given("label_column"))):
                self._text = text
            else:
                self._inner = AnsweredLayout(columns, tally, name)
        self._titles = columns.having("title")[:1]
        self.meaning = self._inner.meaning if self._inner else f"passages in {self._text!r}"

    def read(self, cells: dict[str, Any], number: int) -> Iterable[Entry]:
        if self._inner is None:
            return self._passages(cells, f"{self._name}, row {number}")
        records = self._inner.read(cells, number)
        self.size = self._inner.size
        if isinstance(self._inner, AnsweredLayout):
            return records  # type: ignore[return-value]
        turns = [[each["content"] for each in row.messages if each["role"] != "system"] for row in records]  # type: ignore[union-attr]
        if any(len(each) != 2 or not all(each) for each in turns):
            raise LeftOut("with more than one question and its answer")
        return [Answered(question, answer, f"{self._name}, row {number}") for question, answer in turns]

    def _passages(self, cells: dict[str, Any], source: str) -> list[Passage]:
        text = row_text(cells.pop(self._text or "", None))
        if not text.strip():
            raise Incomplete(f"with no {self._text!r}")
        titles = (field_text(cells.pop(name, None)) for name in self._titles)
        self.size += len(text)
        headings = tuple(Paragraph(title, 1) for title in titles if title)
        return list(passages([Section(headings, plain_paragraphs(text))], source))


def _of_document(source: Source, path: Path, tally: Tally) -> Iterator[Entry]:
    paragraphs, name = read_document(path, source.options.encoding), source.short_name(path)
    questions = find_questions(paragraphs)
    if questions.is_faq and len(questions.asked) > 1:
        tally.layout(str(path), "questions, each with the text under it as its answer")
        yield from document_answers(questions, name)
        yield from passages([section for section in questions.others if section.body], name)
    else:
        yield from passages(sections(paragraphs), name)


def read_knowledge(source: Source) -> list[Entry]:
    return read_records(source, _KnowledgeLayout, partial(_of_document, source), may_guess=True, most=MOST_ENTRIES)
