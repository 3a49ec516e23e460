"""The cells of a workbook's sheets, as its owner sees them."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from lmkiln.errors import reading
from lmkiln.readers.files import suffix
from lmkiln.readers.tables.cells import Line, Number, cell_text
from lmkiln.readers.tables.sheet import Book, Sheet
from lmkiln.system.progress import counted, remark

# The module that opens each. Each has `open_book`.
SUFFIXES = {".xlsx": "xlsx", ".xlsm": "xlsx", ".xls": "xls", ".xlsb": "xlsx", ".ods": "ods"}


def read_sheets(path: Path) -> Iterator[tuple[str, str | None, Iterator[Line]]]:
    """For each visible sheet: a name for messages, its own name if there are several, and its cells."""
    with reading(path, "a spreadsheet"):
        book: Book = import_module(f"lmkiln.readers.tables.{SUFFIXES[suffix(path)]}").open_book(path)
    visible = {name: opener for name, opener in book.items() if opener}
    if len(visible) < len(book):
        remark(f"Left out {counted(len(book) - len(visible), 'hidden sheet')} of {path}.")
    for name, opener in visible.items():
        with reading(path, "a spreadsheet"):
            sheet = opener()
        title = f"{path} (sheet {name})" if len(visible) > 1 else str(path)
        yield title, name if len(visible) > 1 else None, _lines(title, sheet)


def _lines(title: str, sheet: Sheet) -> Iterator[Line]:
    def shown(value: Any, row: int, column: int) -> str:
        with reading(title, "a spreadsheet"):
            text = sheet.shown(row, column)
        return cell_text(value) if text is None else text

    def text(value: Any, row: int, column: int) -> str:
        if value is None or isinstance(value, bool):
            return cell_text(value)
        number = Number(cell_text(value))
        number.shown = partial(shown, value, row, column)
        return number

    # One answer for several questions is often one tall cell. Rows that are otherwise empty do not get it.
    tall: dict[int, list[tuple[int, int]]] = {}  # by first row: the last row, and the column
    for (top, left), (bottom, _) in sheet.merged:
        if bottom > top:
            tall.setdefault(top, []).append((bottom, left))
    running: list[tuple[int, int, str]] = []
    hidden_rows, hidden_columns = 0, set()
    with reading(title, "a spreadsheet"):
        for row, values in sheet.rows:
            cells = [value if type(value) is str else text(value, row, column) for column, value in enumerate(values)]
            if running and "".join(cells).strip():
                running = [each for each in running if each[0] >= row]
                for _, column, cell in running:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = cell
            if row in tall:
                running += [(bottom, column, cells[column]) for bottom, column in tall[row] if column < len(cells)]
            if row in sheet.hidden_rows:
                hidden_rows += bool("".join(cells).strip())
                continue
            if sheet.hidden_columns:
                hidden_columns |= {
                    column for column, cell in enumerate(cells) if cell and column in sheet.hidden_columns
                }
                cells = [cell for column, cell in enumerate(cells) if column not in sheet.hidden_columns]
            yield row + 1, cells
    for count, noun in ((hidden_rows, "hidden row"), (len(hidden_columns), "hidden column")):
        if count:
            remark(f"Left out {counted(count, noun)} of {title}.")
    if sheet.without_value:
        remark(
            f"Read as blank: {counted(sheet.without_value, 'cell')} of {title} with an error, or with a formula that "
            "was never calculated."
        )
