"""A workbook's sheet, whichever format it was saved in."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Span = tuple[tuple[int, int], tuple[int, int]]  # the first and the last cell, each as its row and column


@dataclass(frozen=True)
class Sheet:
    """Rows and columns count from 0. Rows that are empty may be missing."""

    rows: Iterable[tuple[int, list[Any]]]
    merged: Sequence[Span] = ()
    hidden_rows: Collection[int] = ()
    hidden_columns: Collection[int] = ()
    shown: Callable[[int, int], str | None] = lambda row, column: None  # a number or a date in its cell's format
    without_value: int = 0  # cells that hold an error, or a formula that was never calculated


Book = dict[str, Callable[[], Sheet] | None]  # by name; None for a sheet that is hidden
