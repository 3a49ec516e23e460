"""Plain text: as one stream to learn from, or as separate passages to embed."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lmkiln.errors import UserError
from lmkiln.readers.documents import is_document, is_marked_up, read_document
from lmkiln.readers.documents.paragraphs import joined, passages, sections
from lmkiln.readers.files import NotText, read_lines, read_text
from lmkiln.readers.layouts.columns import Columns, NoLayout
from lmkiln.readers.layouts.transcripts import has_special_tokens
from lmkiln.readers.layouts.verdicts import WEIGHTS
from lmkiln.readers.layouts.walk import Layout, read_records, stream_records
from lmkiln.readers.records import END, Passage
from lmkiln.readers.sources import Source
from lmkiln.readers.tables.cells import as_number, cell_text
from lmkiln.readers.tally import Incomplete, LeftOut, Tally, text_size


def text_column(columns: Columns) -> str:
    if named := columns.given("column"):
        return named
    name, table = columns.main_text(), columns.table
    if name is None or 10 * text_size(table.values(name)) < text_size(table.sample) * (
        not columns.options.ignore_column
    ):
        raise NoLayout(
            f"It is not clear which column of {table.name} holds the text.",
            f"Name one with --column: {columns.listed()}. For questions and answers, name --question-column and "
            "--answer-column.",
        )
    return name


def row_text(value: Any) -> str:
    """A list of strings is a text's paragraphs."""
    if type(value) is list and all(isinstance(each, str) for each in value):
        return "\n\n".join(map(cell_text, value))
    return cell_text(value)


class _StreamLayout(Layout[bytes]):
    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        self._column, self._tally = text_column(columns), tally
        self._weights = [name for name in columns.free if name in WEIGHTS]
        self._rejected = columns.having("rejected")
        self._conversations = [] if columns.given("column") else columns.having("messages", "answer")
        self._lacking = Incomplete(f"with no {self._column!r}")
        self.meaning = f"text in {self._column!r}"

    def read(self, cells: dict[str, Any], number: int) -> tuple[bytes]:
        value = cells.pop(self._column, None)
        text = row_text(value)
        if not text or text.isspace():
            if name := next(filter(cells.get, self._conversations), None):
                raise UserError(
                    f"it has {name!r}, where the rows before have plain text. Put each kind in a file of its own, or "
                    f"read only the text with --column {self._column!r}."
                )
            # A row that is wholly blank only separates others, as in WikiText.
            raise self._lacking.with_traceback(None) if text_size(cells) > 100 else LeftOut(str(self._lacking))
        if text[0] in "<[" and has_special_tokens(text):
            raise Incomplete("in a model's chat format, among plain text")
        if cells:
            for name in self._weights:
                if as_number(cells.get(name)) == 0:
                    raise LeftOut(f"that {name!r} marks as not to be used")
            for name in self._rejected:
                if cells.pop(name, None):
                    self._tally.set_aside(name)
        self.size += len(text)
        return (text.encode() + END,)


def _file_stream(encoding: str | None, path: Path, tally: Tally) -> Iterator[bytes]:
    pieces = [joined(read_document(path, encoding))] if is_marked_up(path) else read_text(path, encoding)
    empty = True
    for piece in filter(None, pieces):
        if empty and has_special_tokens(piece):
            raise NotText(
                f"{path} is in a model's chat format, whose special tokens would be learnt as plain spelling. Save it "
                'as JSON Lines, with one conversation in each "text".'
            )
        empty = False
        yield piece.encode(errors="replace")
    if not empty:
        yield END


def stream_documents(source: Source) -> Iterator[bytes]:
    """UTF-8 in pieces, with END after each file and each row of a table."""
    return stream_records(source, _StreamLayout, partial(_file_stream, source.options.encoding))


class _RowLayout(Layout[Passage]):
    """A row with no text still gives one, so that a table's rows and their vectors keep in step."""

    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        asked = None if columns.given("column") else columns.one("question_column", "question")
        self._column, self._name, self._tally = asked or text_column(columns), name, tally
        self._aside = [name for name in columns.free if name != asked] if asked else []
        self.meaning = f"text in {self._column!r}"

    def read(self, cells: dict[str, Any], number: int) -> tuple[Passage]:
        text = row_text(cells.pop(self._column, None)).strip()
        for name in self._aside:  # questions are rightly a small part of their sheet
            if cells.pop(name, None):
                self._tally.set_aside(name)
        self.size += len(text)
        return (Passage(text, f"{self._name}, row {number}"),)


def file_passages(source: Source, path: Path, tally: Tally) -> Iterator[Passage]:
    name, encoding = source.short_name(path), source.options.encoding
    if is_document(path):
        yield from passages(sections(read_document(path, encoding)), name)
    else:
        lines = enumerate(map(str.strip, read_lines(path, encoding)), 1)
        yield from (Passage(line, f"{name}, line {number}") for number, line in lines if line)


def read_passages(source: Source) -> list[Passage]:
    """One for each row of a table, each passage of a document, and each line of another file that is not blank."""
    return read_records(source, _RowLayout, partial(file_passages, source))
