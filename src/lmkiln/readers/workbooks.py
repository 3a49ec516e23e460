"""The cells of a workbook's sheets, as its owner sees them."""

import re
import warnings
from collections.abc import Callable, Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any

from lmkiln.errors import reading
from lmkiln.readers.cells import Number, cell_text
from lmkiln.readers.files import open_bytes, suffix
from lmkiln.readers.grids import Line
from lmkiln.system.progress import counted, remark

SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
Formats = dict[tuple[int, int], str]  # by row and column

# In a number format: quoted or escaped text, a currency, padding or a colour, digits, or a sign that stands for itself.
_FORMAT_PARTS = re.compile(
    r'"(?P<text>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^]-]*)[^]]*]|[_*].|\[[A-Za-z]+\d*]'
    r"|(?P<digits>[#0]+(?:,[#0]+)*(?:\.0*#*)?)|(?P<sign>[^\w@?/.,\[])|(?P<other>.)"
)


def read_sheets(path: Path) -> Iterator[tuple[str, Iterator[Line]]]:
    """Each visible sheet's name and cells."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with reading(path, "a spreadsheet"), open_bytes(path) as file:
        book = CalamineWorkbook.from_filelike(file)
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    if len(names) < len(sheets):
        remark(f"Left out {counted(len(sheets) - len(names), 'hidden sheet')} of {path}.")
    merges = suffix(path) != ".ods"
    for name in names:
        with reading(path, "a spreadsheet"):
            sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
            grid = sheet.to_python(skip_empty_area=False)
            # One answer for several questions is often one tall cell.
            for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else ():
                for cells in grid[top + 1 : bottom + 1]:
                    cells[left : left + 1] = grid[top][left : left + 1]
        title = f"{path} (sheet {name})" if len(names) > 1 else str(path)
        yield title, _lines(grid, cache(partial(_formats, path, name)))


def _lines(grid: list[list[Any]], formats: Callable[[], Formats]) -> Iterator[Line]:
    def text(value: Any, row: int, column: int) -> str:
        if type(value) not in (int, float):
            return cell_text(value)
        number = Number(cell_text(value))
        number.shown = lambda: formatted(value, formats().get((row, column), "General"))
        return number

    for row, cells in enumerate(grid, 1):
        yield row, [text(value, row, column) for column, value in enumerate(cells, 1)]


def _formats(path: Path, sheet: str) -> Formats:
    """Calamine gives only values, so 15% would be 0.15. openpyxl is far slower, and reads only xlsx."""
    if suffix(path) not in (".xlsx", ".xlsm"):
        return {}
    import openpyxl

    with reading(path, "a spreadsheet"), open_bytes(path) as file, warnings.catch_warnings(action="ignore"):
        cells = openpyxl.load_workbook(file, read_only=True, data_only=True)[sheet]
        cells.reset_dimensions()  # some programs write wrong ones
        return {
            (cell.row, cell.column): cell.number_format
            for row in cells.iter_rows()
            for cell in row
            if cell.data_type == "n" and cell.value is not None and cell.number_format != "General"
        }


def formatted(value: float, code: str) -> str:
    """A number with its format's percent or currency sign, zeros and decimals. Other formats give it plain."""
    sections = code.split(";")
    own_minus = value < 0 and len(sections) > 1
    parts = list(_FORMAT_PARTS.finditer(sections[own_minus]))
    digits = [part["digits"] for part in parts if part["digits"]]
    if len(digits) != 1 or any(part["other"] for part in parts) or not abs(value) < 1e15:
        return cell_text(float(value))
    whole, _, fraction = digits[0].partition(".")
    amount = Decimal(f"{abs(value):.15g}") * 100 ** sum(part["sign"] == "%" for part in parts)
    amount = amount.quantize(Decimal(10) ** -len(fraction), ROUND_HALF_UP, Context(prec=400))
    before, _, after = format(amount, ",f" if "," in whole else "f").partition(".")
    after = after.rstrip("0").ljust(fraction.count("0"), "0")
    number = before.zfill(whole.count("0")) + (f".{after}" if after else "")
    shown = "".join(number if part["digits"] else part[part.lastgroup] if part.lastgroup else "" for part in parts)
    return ("-" if value < 0 and not own_minus else "") + shown.strip()
