"""The cells of a CSV or TSV file, whichever separator it has."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lmkiln.errors import UserError
from lmkiln.readers.files import LONGEST_LINE, read_lines, suffix
from lmkiln.readers.names import known_roles
from lmkiln.readers.tables.cells import Line
from lmkiln.readers.tables.grids import TITLE_ROWS

_SEPARATORS = "\t;|,"  # the rarer one is in prose, the more it says when every row has it
_SAMPLE_LINES = 1000  # that the separator is judged on
_NO_SEPARATOR = "\x1f"


def read_delimited(path: Path, encoding: str | None) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    lines, number = read_lines(path, encoding), 1
    sample = list(islice(lines, _SAMPLE_LINES))
    if declared := re.fullmatch(r'"?sep=([^"\w ])"?\s*', sample[0] if sample else ""):  # Excel's own hint
        sample[0] = "\n"
    try:
        separator = declared[1] if declared else _separator(sample, tabs=suffix(path) == ".tsv")
        # Tab-separated text often has quotes that are just characters.
        tabbed = separator == "\t" or suffix(path) == ".tsv"
        quoting: Any = csv.QUOTE_NONE if tabbed and not _quotes_enclose(sample, separator) else csv.QUOTE_MINIMAL
        reader = csv.reader(
            chain(sample, lines), delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True
        )
        for cells in reader:
            if reader.line_num > number and separator == "\t" and _swallows_rows(cells):
                raise csv.Error("it runs on into the next row")
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: a quote is not closed properly ({error}).") from None


def _separator(sample: list[str], tabs: bool) -> str:
    """The one that gives a header of known names, or else rows of one width."""
    grids = {
        each: [cells for cells in csv.reader(sample, delimiter=each) if any(map(str.strip, cells))]
        for each in _SEPARATORS
    }
    for separator, rows in grids.items():
        if any(len(known_roles(cells)) > 1 for cells in rows[:TITLE_ROWS]):
            return separator
    regularity = {each: _regularity(rows) for each, rows in grids.items()}
    best = max(regularity, key=lambda each: regularity[each] + (0 if each == "," else 0.2))
    # Where something else separates, the commas of a single column are left unquoted.
    in_prose = best == "," and all(cell.startswith(" ") for cells in grids[best] for cell in cells[1:])
    one_name = any(all(len(rows[0]) == 1 for rows in grids.values()) and known_roles(row) for row in grids[","][:1])
    if tabs and (regularity["\t"] > 0.3 or in_prose):
        return "\t"
    if regularity[best] > (0.75 if one_name or in_prose else 0.3) and not (one_name and in_prose):
        return best
    return _NO_SEPARATOR if one_name or in_prose else "\t" if tabs else ","


def _regularity(rows: list[list[str]]) -> float:
    """The share of rows that have the width of one near the top, if that is two cells or more."""
    widths = Counter(map(len, rows))
    top = [cells for cells in rows[: min(10, max(1, len(rows) - 1))] if len(cells) > 1]
    return max((widths[len(cells)] / len(rows) for cells in top), default=0.0)


def _quotes_enclose(sample: list[str], separator: str) -> bool:
    try:
        return not any(map(_swallows_rows, csv.reader(sample, delimiter=separator, strict=True)))
    except csv.Error as error:
        return "end of data" in str(error) and len(sample) == _SAMPLE_LINES


def _swallows_rows(cells: list[str]) -> bool:
    """Whether a cell between two stray quotes is really several rows: each of its lines has all the tabs of one."""
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and len(cells) > 1 and all(line.count("\t") == len(cells) - 1 for line in lines if line)
