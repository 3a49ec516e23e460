"""Tables from CSV, TSV, workbooks, JSON, YAML and Parquet, as people really save them."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from pathlib import Path

from lmkiln.errors import reading
from lmkiln.readers.files import open_bytes, read_lines, suffix
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.tables import objects, workbooks
from lmkiln.readers.tables.cells import Table
from lmkiln.readers.tables.delimited import read_delimited
from lmkiln.readers.tables.grids import grid_table
from lmkiln.readers.tables.yaml_files import read_yaml, yaml_kind
from lmkiln.system.progress import remarks

_DELIMITED = (".csv", ".tsv")
_SUFFIXES = {*_DELIMITED, *objects.SUFFIXES, *workbooks.SUFFIXES}


def is_table(path: Path, encoding: str | None = None) -> bool:
    return suffix(path) in _SUFFIXES or yaml_kind(path, encoding) is not None


def has_more_rows(path: Path, encoding: str | None, most: int) -> bool:
    """Whether a file of lines has more than `most` rows, in a fraction of the time and memory of reading them."""
    if suffix(path) not in (*_DELIMITED, *objects.JSON_LINES):
        return False
    with reading(path, "text"), open_bytes(path) as file:
        lines = accumulate(chunk.count(b"\n") for chunk in iter(lambda: file.read(1 << 20), b""))
        if not any(count > most for count in lines):
            return False
    with remarks(quiet=True):
        if suffix(path) in _DELIMITED:
            filled = (cells for _, cells in read_delimited(path, encoding) if any(cells))
            return any(islice(filled, most + 1, None))  # one is the header
        return any(islice(filter(None, map(str.strip, read_lines(path, encoding))), most, None))


def read_tables(path: Path, options: ReadOptions) -> Iterator[Table]:
    """One table for a file, or for each sheet of a workbook. Blank rows and empty sheets are left out."""
    tables: Iterable[Table]
    if suffix(path) in workbooks.SUFFIXES:
        tables = (grid_table(name, lines, options, sheet) for name, sheet, lines in workbooks.read_sheets(path))
    elif suffix(path) in objects.SUFFIXES:
        tables = [objects.read_objects(path, options)]
    elif suffix(path) in _DELIMITED:
        tables = [grid_table(str(path), read_delimited(path, options.encoding), options)]
    else:
        tables = [read_yaml(path, options)]
    return (table for table in tables if table.sample)
