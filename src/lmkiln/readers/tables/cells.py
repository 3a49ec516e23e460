"""A table's rows, and its cells as text."""

import datetime
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from lmkiln.errors import UserError

SAMPLE_ROWS = 200  # that a table's shape is judged on

Line = tuple[int, Sequence[str]]  # its number in the file, and its cells
Row = tuple[int, dict[str, Any]]  # its number in the file, and its cells by column


class Number(str):
    """A workbook's number. `shown` gives it in its cell's format, which is slow to look up."""

    shown: Callable[[], str]


@dataclass
class Table:
    """Column names are in the form that `column_key` gives. `columns` grows when a later record has a new field."""

    name: str
    columns: list[str]
    rows: Iterator[Row]  # can be read once
    is_grid: bool = False
    sheet: str | None = None  # in a workbook of several
    spellings: dict[str, str] = field(default_factory=dict)  # of the columns' names, in the file
    sample: list[dict[str, Any]] = field(init=False)

    def __post_init__(self) -> None:
        first = list(islice(self.rows, SAMPLE_ROWS))
        self.sample, self.rows = [dict(cells) for _, cells in first], chain(first, self.rows)

    def values(self, column: str) -> list[Any]:
        """Those in the sample that are not blank."""
        return [value for cells in self.sample if (value := cells.get(column)) not in (None, "", [])]


def cell_text(value: Any) -> str:
    """A cell as its owner sees it: a spreadsheet stores 7 as 7.0, and a date as its midnight."""
    if type(value) is str:
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:  # JSON can spell one
                raise UserError("the text holds half of a surrogate pair.") from None
        return value.replace("\r\n", "\n")
    if value is None:
        return ""
    if isinstance(value, Number):
        return value.shown()
    if isinstance(value, float):
        return "" if value != value else f"{value:.15g}" if abs(value) < 1e15 else f"{value:.0f}"
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, list | dict | bytes):
        raise UserError(f"a cell holds {'an object' if isinstance(value, dict) else 'a list'} where text should be.")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, datetime.datetime | datetime.time):
        return str(value).removesuffix(":00") if value.tzinfo is None else str(value)
    return str(value)


def as_number(value: Any) -> float | None:
    """A workbook's number as it is stored, not as it is shown. A decimal comma will do."""
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (ValueError, TypeError, OverflowError):
        return None
    return number if abs(number) < float("inf") else None
