"""Tables from CSV, TSV, workbooks, JSON, JSON Lines and Parquet, as people really save them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from pathlib import Path

from lmkiln.errors import UserError, reading, unknown
from lmkiln.readers import records, workbooks
from lmkiln.readers.cells import Row, cell_text, column_key
from lmkiln.readers.delimited import read_delimited
from lmkiln.readers.files import open_bytes, read_lines, suffix
from lmkiln.readers.grids import SAMPLE_ROWS, grid_rows
from lmkiln.system.progress import remarks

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


def has_more_rows(path: Path, encoding: str | None, most: int) -> bool:
    """Whether a file of lines has more than `most` rows, in a fraction of the time and memory of reading them."""
    if suffix(path) not in (".csv", ".tsv", ".jsonl", ".ndjson"):
        return False
    with reading(path, "text"), open_bytes(path) as file:
        lines = accumulate(chunk.count(b"\n") for chunk in iter(lambda: file.read(1 << 20), b""))
        if not any(count > most for count in lines):
            return False
    with remarks(quiet=True):
        delimited = suffix(path) not in records.READERS
        rows = (
            (any(cells) for _, cells in read_delimited(path, encoding))
            if delimited
            else map(str.strip, read_lines(path, encoding))
        )
        return any(islice(filter(None, rows), most + delimited, None))  # one is the header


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
