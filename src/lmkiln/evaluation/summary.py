"""Figures as lines of text."""

from collections.abc import Mapping, Sequence
from typing import Any

_SHOWN = 60  # characters of a text in a table
_SHOWN_ANSWER = 300


def _table(rows: Sequence[Mapping[str, Any]], decimals: int) -> list[str]:
    cells = [list(rows[0]), *([_cell(value, decimals) for value in row.values()] for row in rows)]
    widths = [max(10, *map(len, column)) + 2 for column in zip(*cells, strict=True)]
    return ["", *("".join(map(str.ljust, row, widths)).rstrip() for row in cells)]


def score_lines(scores: Mapping[str, Any]) -> list[str]:
    lines = [
        f"{name.replace('_', ' '):20}{_cell(value)}" for name, value in scores.items() if not isinstance(value, list)
    ]
    if rows := scores.get("thresholds"):
        lines += _table(rows, 2)
    if rows := scores.get("fields"):
        lines += _table(rows, 3)
    if rows := scores.get("confusions"):
        lines += ["", "Most confused:"]
        for row in rows:
            lines.append(f"{row['count']:4}  {_cell(row['expected'] or '(no answer)')}  ->  {_cell(row['got'])}")
            taken = f", taken for: {_cell(row['matched_question'])}" if "matched_question" in row else ""
            lines.append(f"      as in: {_cell(row['example'])}{taken}")
    if rows := scores.get("worst"):
        lines += ["", "Worst rows:"]
        for row in rows:
            question, expected, got = (_cell(text, longest=_SHOWN_ANSWER) for text in row.values())
            lines += [f"> {question}", f"  expected  {expected}", f"  got       {got}"]
    return lines


def _cell(value: Any, decimals: int = 4, longest: int = _SHOWN) -> str:
    """On one line, and with nothing that a terminal would take for a command."""
    if isinstance(value, str):
        text = "".join(letter for letter in " ".join(value.split()) if not ("\x7f" <= letter <= "\x9f" or letter < " "))
        return f"{text[: longest - 3]}..." if len(text) > longest else text
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.{decimals}f}"
