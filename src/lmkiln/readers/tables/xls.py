"""The workbooks of Excel 97 to 2003."""

import io
from functools import partial
from pathlib import Path
from typing import Any

import xlrd

from lmkiln.readers.files import read_bytes
from lmkiln.readers.tables.number_formats import BUILT_IN, formatted
from lmkiln.readers.tables.sheet import Book, Sheet


def open_book(path: Path) -> Book:
    book = xlrd.open_workbook(
        file_contents=read_bytes(path), formatting_info=True, ragged_rows=True, logfile=io.StringIO()
    )
    return {sheet.name: None if sheet.visibility else partial(_sheet, book, sheet) for sheet in book.sheets()}


def _sheet(book: Any, sheet: Any) -> Sheet:
    def values(row: int) -> list[Any]:
        return [
            None if kind == xlrd.XL_CELL_ERROR else bool(value) if kind == xlrd.XL_CELL_BOOLEAN else value
            for kind, value in zip(sheet.row_types(row), sheet.row_values(row), strict=True)
        ]

    def shown(row: int, column: int) -> str | None:
        key = book.xf_list[sheet.cell_xf_index(row, column)].format_key
        code = BUILT_IN.get(key) if key in BUILT_IN or key not in book.format_map else book.format_map[key].format_str
        return formatted(sheet.cell_value(row, column), code, book.datemode == 1) if code else None

    return Sheet(
        ((row, values(row)) for row in range(sheet.nrows)),
        [((top, left), (bottom - 1, right - 1)) for top, bottom, left, right in sheet.merged_cells],
        {row for row, info in sheet.rowinfo_map.items() if info.hidden},
        {column for column, info in sheet.colinfo_map.items() if info.hidden},
        shown,
        sum(sheet.row_types(row).count(xlrd.XL_CELL_ERROR) for row in range(sheet.nrows)),
    )
