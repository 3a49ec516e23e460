"""The account of what reading used, and of what it left out."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lmkiln.errors import UserError
from lmkiln.readers.names import role_of
from lmkiln.system.progress import counted, remark

_SLIVER = 0.1  # of a table's text; a title is about this much of a short post
_MOST_NAMED = 12


class LeftOut(Exception):
    """A row gives no record. The message completes "Left out 3 rows ..."."""


class Incomplete(LeftOut):
    """A row lacks what the layout needs. If most do, the layout is wrong."""


def some(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths[:3]) + (", ..." if len(paths) > 3 else "")


def text_size(value: Any) -> int:
    """The characters in a value, however deep they lie."""
    if isinstance(value, str):
        return len(value)
    size, waiting = 0, [value]
    while waiting:
        each = waiting.pop()
        if isinstance(each, str):
            size += len(each)
        elif isinstance(each, dict | list):
            waiting += each.values() if isinstance(each, dict) else each
    return size


class Tally:
    """One for all the files of a reading, so that a thousand files of one layout take a few lines to describe."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._left_out: dict[tuple[str, str], tuple[int, str]] = {}  # by noun and reason: the count, and the first
        self._unread: defaultdict[str, int] = defaultdict(int)  # rows, by field
        self._unread_sizes: defaultdict[str, int] = defaultdict(int)  # characters, by field, in the present table
        self._incomplete = 0

    def layout(self, name: str, meaning: str) -> None:
        if meaning not in self._said:
            self._said.add(meaning)
            remark(f"Reading {name}: {meaning}.", routine=True)

    def leave_out(self, noun: str, reason: str, place: str, count: int = 1) -> None:
        before, first = self._left_out.get((noun, reason), (0, place))
        self._left_out[noun, reason] = (before + count, first)

    def leave_out_row(self, why: LeftOut, place: str) -> None:
        self._incomplete += isinstance(why, Incomplete)
        self.leave_out("row", str(why), place)

    def unread(self, cells: Mapping[str, Any]) -> None:
        for field, value in cells.items():
            if value or value == 0:
                self._unread[field] += 1
                if type(value) is not int:
                    self._unread_sizes[field] += len(value) if type(value) is str else text_size(value)

    def set_aside(self, field: str) -> None:
        """A field that is understood, but has no use in this job. However long it is, the layout is right."""
        self._unread[field] += 1

    def check_share(self, name: str, rows: int, size: int) -> None:
        """Stop if the `rows` that were used, with their `size` in characters, are a sliver of the table."""
        unread = sum(self._unread_sizes.values())
        if rows and size * rows < _SLIVER * (size + unread) * (rows + self._incomplete):
            if size * (rows + self._incomplete) < rows * (size + unread):
                cause = f"most of it is in {Counter(self._unread_sizes).most_common(1)[0][0]!r}"
            else:
                cause = f"{self._incomplete:,} of {rows + self._incomplete:,} rows lack what the others have"
            raise UserError(
                f"Only a sliver of the text in {name} would be read: {cause}. Say what to read, with --column or with "
                "--question-column and --answer-column."
            )

    def start_table(self) -> None:
        self._unread_sizes.clear()
        self._incomplete = 0

    def first_reason(self) -> str:
        """Why nothing was read, for an error."""
        return next(iter(self._lines()), "")

    def _lines(self) -> list[str]:
        return [
            f"Left out {counted(count, noun)} {reason} ({'the first: ' if count > 1 else ''}{first})."
            for (noun, reason), (count, first) in self._left_out.items()
        ]

    def report(self) -> None:
        for line in self._lines():
            remark(line)
        if self._unread:
            fields = [
                f"{field!r} ({counted(count, 'row')})"
                for field, count in Counter(self._unread).most_common(_MOST_NAMED)
            ]
            if len(self._unread) > _MOST_NAMED:
                fields.append(f"and {len(self._unread) - _MOST_NAMED:,} more")
            remark(f"Not read: {', '.join(fields)}.", routine=all(role_of(field) == "other" for field in self._unread))
