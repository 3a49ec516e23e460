"""The cells of a CSV or TSV file, whichever separator it has."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lmkiln.errors import UserError
from lmkiln.readers.cells import known_columns
from lmkiln.readers.files import LONGEST_LINE, read_lines, suffix
from lmkiln.readers.grids import TITLE_ROWS, Line, could_be_header

_SEPARATORS = "\t;,|"
_SAMPLE_LINES = 1000  # that the separator is judged on
_NO_SEPARATOR = "\x1f"


def read_delimited(path: Path, encoding: str | None) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    lines, number = read_lines(path, encoding), 1
    sample = list(islice(lines, _SAMPLE_LINES))
    if declared := re.fullmatch(r'"?sep=([^"\w ])"?\s*', sample[0] if sample else ""):  # Excel's own hint
        sample[0] = "\n"
    try:
        separator = declared[1] if declared else _separator(sample, "\t" if suffix(path) == ".tsv" else ",")
        # Tab-separated text often has quotes that are just characters.
        bare = (separator == "\t" or suffix(path) == ".tsv") and not _quotes_balance(sample, separator)
        quoting: Any = csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL
        reader = csv.reader(
            chain(sample, lines), delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True
        )
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: a quote is not closed properly ({error}).") from None


def _separator(sample: list[str], usual: str) -> str:
    """The one that gives a header of known names, or else rows of one width."""
    grids = {
        each: [cells for cells in csv.reader(sample, delimiter=each) if any(map(str.strip, cells))]
        for each in _SEPARATORS
    }
    for separator, rows in grids.items():
        if any(known_columns(cells) > 1 for cells in rows[:TITLE_ROWS]):
            return separator
    best = max(grids, key=lambda each: _regularity(grids[each]))
    # Where semicolons separate, Excel leaves the commas of a single column unquoted.
    alone = all(rows and len(rows[0]) == 1 == known_columns(rows[0]) for rows in grids.values())
    return best if _regularity(grids[best]) > (0.75 if alone else 0.3) else _NO_SEPARATOR if alone else usual


def _regularity(rows: list[list[str]]) -> float:
    """The share of rows that have the width of a header near the top."""
    widths = Counter(map(len, rows))
    headers = [cells for cells in rows[: min(10, max(1, len(rows) - 1))] if could_be_header(cells, 2)]
    return max((widths[len(cells)] / len(rows) for cells in headers), default=0.0)


def _quotes_balance(sample: list[str], separator: str) -> bool:
    try:
        for _ in csv.reader(sample, delimiter=separator, strict=True):
            pass
    except csv.Error as error:
        return "end of data" in str(error) and len(sample) == _SAMPLE_LINES
    return True
