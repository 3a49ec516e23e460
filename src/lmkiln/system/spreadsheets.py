"""CSV that a spreadsheet opens with every text as text."""

import csv
import re
from collections.abc import Iterable
from typing import IO, Any

ENCODING = "utf-8-sig"  # without the byte order mark, Excel takes a file for its own code page
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    risky = isinstance(cell, str) and (cell.lstrip()[:1] in ("=", "+", "-", "@") or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if risky and not _NUMBER.fullmatch(cell) else cell


def write_rows(file: IO[str], rows: Iterable[Iterable[Any]], delimiter: str = ",") -> None:
    """Every text is in quotes, so that a spreadsheet that splits at semicolons cannot start a cell within one."""
    csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_as_text, row) for row in rows)
