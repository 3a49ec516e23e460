"""Tables from CSV, TSV, workbooks, JSON, JSON Lines and Parquet, as people really save them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from lmkiln.data import records, workbooks
from lmkiln.data.cells import Row, cell_text, column_key
from lmkiln.data.delimited import read_delimited
from lmkiln.data.files import suffix
from lmkiln.data.grids import SAMPLE_ROWS, grid_rows
from lmkiln.errors import UserError, unknown

_SUFFIXES = {".csv", ".tsv", *records.READERS, *workbooks.SUFFIXES}


@dataclass
class Table:
    """Column names are in the form that `column_key` gives. `rows` can be read once."""

    name: str
    columns: list[str]
    sample: list[Row]
    rows: Iterator[Row]

    def find(self, names: Iterable[str]) -> str | None:
        return next((name for name in map(column_key, names) if name in self.columns), None)

    def require(self, name: str) -> str:
        if (found := self.find([name])) is None:
            raise unknown(f"column of {self.name}:", name, self.columns)
        return found

    def text(self, row: Row, column: str) -> str:
        value = row.cells.get(column)
        if isinstance(value, list | dict | bytes):
            raise UserError(f"{self.name}, row {row.number}: {column!r} holds a {type(value).__name__}, not text.")
        text = cell_text(value)
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError:  # JSON can spell one
                raise UserError(f"{self.name}, row {row.number}: the text holds half of a surrogate pair.") from None
        return text


def is_table(path: Path) -> bool:
    return suffix(path) in _SUFFIXES


def read_tables(path: Path, encoding: str | None = None) -> Iterator[Table]:
    """One table for a file, or for each sheet of a workbook. Blank rows and empty sheets are left out."""
    parts: Iterable[tuple[str, Iterator[Row]]]
    if suffix(path) in workbooks.SUFFIXES:
        parts = ((name, grid_rows(name, lines)) for name, lines in workbooks.read_sheets(path))
    elif suffix(path) in records.READERS:
        parts = [(str(path), records.record_rows(path, encoding))]
    else:
        parts = [(str(path), grid_rows(str(path), read_delimited(path, encoding)))]
    for name, rows in parts:
        if sample := list(islice(rows, SAMPLE_ROWS)):
            columns = list(dict.fromkeys(column for row in sample for column in row.cells))
            yield Table(name, columns, sample, chain(sample, rows))
