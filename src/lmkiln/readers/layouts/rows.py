"""Rows as they stand, each with the text that a model is to read, for writing them out again beside its results."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lmkiln.readers.layouts.columns import Columns
from lmkiln.readers.layouts.texts import file_passages, row_text, text_column
from lmkiln.readers.layouts.walk import Layout, read_records
from lmkiln.readers.sources import Source
from lmkiln.readers.tables.cells import Number
from lmkiln.readers.tally import Tally


class WholeRow(NamedTuple):
    text: str
    cells: dict[str, Any]  # by their columns' names as the file spells them


class _WholeRowLayout(Layout[WholeRow]):
    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        usual = columns.given("column") or columns.question() or next(iter(columns.having("text")), None)
        self._column, self._spellings = usual or text_column(columns), columns.table.spellings
        self._blanks = dict.fromkeys(columns.table.columns, "") if columns.table.is_grid else {}
        self.meaning = f"text in {self._column!r}"

    def read(self, cells: dict[str, Any], number: int) -> tuple[WholeRow]:
        text = row_text(cells.get(self._column)).strip()
        kept = {
            self._spellings.get(name, name): value.shown() if isinstance(value, Number) else value
            for name, value in (self._blanks | cells).items()
        }
        self.size += len(text)
        cells.clear()
        return (WholeRow(text, kept),)


def _of_file(source: Source, path: Path, tally: Tally) -> Iterator[WholeRow]:
    return (
        WholeRow(each.text, {"text": each.text, "source": each.source}) for each in file_passages(source, path, tally)
    )


def read_rows(source: Source) -> list[WholeRow]:
    return read_records(source, _WholeRowLayout, partial(_of_file, source))
