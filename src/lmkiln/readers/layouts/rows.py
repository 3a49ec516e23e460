"""Rows as they stand, each with the text that a model is to read, for writing them out again beside its results."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lmkiln.core.chat import Conversation
from lmkiln.readers.layouts.asking import AskingReader
from lmkiln.readers.layouts.columns import Columns
from lmkiln.readers.layouts.conversations import messages_column
from lmkiln.readers.layouts.texts import file_passages, row_text, text_column
from lmkiln.readers.layouts.walk import Layout, read_records
from lmkiln.readers.sources import Source
from lmkiln.readers.tables.cells import Number
from lmkiln.readers.tally import Tally


class WholeRow(NamedTuple):
    text: str  # empty if the row has nothing to read
    cells: dict[str, Any]  # by their columns' names as the file spells them
    chat: Conversation | None = None  # where the row has more for a chat than its text


class _WholeRowLayout(Layout[WholeRow]):
    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        self._column, self._spellings = self._text_column(columns), columns.table.spellings
        self._blanks = dict.fromkeys(columns.table.columns, "") if columns.table.is_grid else {}
        self.meaning = f"text in {self._column!r}"

    def _text_column(self, columns: Columns) -> str:
        usual = columns.given("column") or columns.question() or next(iter(columns.having("text")), None)
        return usual or text_column(columns)

    def read(self, cells: dict[str, Any], number: int) -> tuple[WholeRow]:
        text = row_text(cells.get(self._column)).strip()
        kept = {
            self._spellings.get(name, name): value.shown() if isinstance(value, Number) else value
            for name, value in (self._blanks | cells).items()
        }
        self.size += len(text)
        cells.clear()
        return (WholeRow(text, kept),)


class _ChatRowLayout(_WholeRowLayout):
    """A row asks what it would ask in training, with its context, choices, system prompt, history and tools."""

    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        self._messages = messages_column(columns)
        super().__init__(columns, tally, name)
        self._asking = AskingReader(columns, tally, self._column, bool(self._messages))
        self.meaning = ", ".join(
            [f"conversations in {self._column!r}" if self._messages else self.meaning, *self._asking.parts]
        )

    def _text_column(self, columns: Columns) -> str:
        return self._messages or super()._text_column(columns)

    def read(self, cells: dict[str, Any], number: int) -> tuple[WholeRow]:
        chat = self._asking.read(dict(cells))
        (row,) = super().read(cells, number)
        return (WholeRow(chat.messages[-1]["content"] if chat else "", row.cells, chat),)


def _of_file(source: Source, path: Path, tally: Tally) -> Iterator[WholeRow]:
    return (
        WholeRow(each.text, {"text": each.text, "source": each.source}) for each in file_passages(source, path, tally)
    )


def read_rows(source: Source, as_chats: bool = False) -> list[WholeRow]:
    return read_records(source, _ChatRowLayout if as_chats else _WholeRowLayout, partial(_of_file, source))
