"""OpenDocument spreadsheets. Each cell stores the text that it shows, which the libraries for them pass over."""

import io
import re
from functools import cache, partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from python_calamine import CalamineWorkbook

from lmkiln.errors import UserError
from lmkiln.readers.files import open_archive, read_bytes
from lmkiln.readers.records import MOST_RECORDS
from lmkiln.readers.tables.sheet import Book, Sheet, Span

_OFFICE, _STYLE, _TABLE, _TEXT = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("office", "style", "table", "text")
)
_CALC_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
_PARAGRAPH, _VALUE, _VISIBILITY = _TEXT + "p", _OFFICE + "value", _TABLE + "visibility"
_ROWS, _COLUMNS = _TABLE + "number-rows-repeated", _TABLE + "number-columns-repeated"
_SPANNED = _TABLE + "number-rows-spanned"
_SPACES = {_TEXT + "s": " ", _TEXT + "tab": "\t", _TEXT + "line-break": "\n"}
_MOST_COLUMNS = 1 << 14


def open_book(path: Path) -> Book:
    xml = open_archive(path).read("content.xml")
    if not _is_plain(xml):
        return _parsed(xml)
    book, parsed = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path))), cache(partial(_parsed, xml))

    def sheet(name: str) -> Sheet:
        whole = cache(lambda: parsed()[name]())  # type: ignore[misc]
        rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
        return Sheet(enumerate(rows), shown=lambda row, column: whole().shown(row, column))

    return {name: partial(sheet, name) for name in book.sheet_names}


def _is_plain(xml: bytes) -> bool:
    """Whether Calamine, which is four times as fast, would miss nothing and meet no cell far from the rest."""
    if any(mark in xml for mark in (b":visibility=", b':display="false"', b"rows-spanned", b'"error"', b"time-value")):
        return False
    far_down = re.compile(rb'rows-repeated="\d{3}').search(xml, 0, xml.rfind(b"<text:p"))
    return not (
        far_down
        or re.search(rb'columns-repeated="\d{3,}"(?!/></table:table-row>|[^<]*/><table:table-(row|column))', xml)
    )


def _parsed(xml: bytes) -> Book:
    content = ElementTree.fromstring(xml)
    hidden_styles = {
        style.get(_STYLE + "name")
        for style in content.iterfind(f"{_OFFICE}automatic-styles/{_STYLE}style")
        if any(part.get(_TABLE + "display") == "false" for part in style)
    }
    return {
        table.attrib[_TABLE + "name"]: None
        if table.get(_TABLE + "style-name") in hidden_styles
        else partial(_sheet, table)
        for table in content.iterfind(f"{_OFFICE}body/{_OFFICE}spreadsheet/{_TABLE}table")
    }


def _text(element: Element) -> str:
    if not len(element):
        return element.text or ""
    parts = [element.text or ""]
    for inner in element:
        spaces = _SPACES.get(inner.tag)
        parts += [spaces * min(int(inner.get(_TEXT + "c", 1)), 1000) if spaces else _text(inner), inner.tail or ""]
    return "".join(parts)


def _sheet(table: Element) -> Sheet:
    rows: list[tuple[int, list[Any]]] = []
    merged: list[Span] = []
    shown: dict[tuple[int, int], str] = {}
    hidden_rows: set[int] = set()
    hidden_columns: set[int] = set()
    row = column = errors = 0
    for element in table.iter(_TABLE + "table-column"):
        first, column = column, min(_MOST_COLUMNS, column + int(element.get(_COLUMNS, 1)))
        hidden_columns.update(range(first, column) if element.get(_VISIBILITY, "visible") != "visible" else ())
    for element in table.iter(_TABLE + "table-row"):
        values: list[Any] = []
        column, repeats, numbers = 0, int(element.get(_ROWS, 1)), dict[int, str]()
        for cell in element:
            first, column = column, min(_MOST_COLUMNS, column + int(cell.get(_COLUMNS, 1)))
            if cell.get(_CALC_TYPE) == "error":
                errors += 1
            elif len(cell) and (text := "\n".join([_text(part) for part in cell if part.tag == _PARAGRAPH])).strip():
                number = cell.get(_VALUE)
                values += [""] * (first - len(values)) + [text if number is None else float(number)] * (column - first)
                if cell.get(_OFFICE + "value-type") != "string":
                    numbers |= dict.fromkeys(range(first, column), text)
                if spanned := cell.get(_SPANNED):
                    merged.append(((row, first), (row + int(spanned) - 1, first)))
        if values:
            if len(rows) + repeats > MOST_RECORDS:
                raise UserError(f"A sheet has more than the limit of {MOST_RECORDS:,} rows.")
            for each in range(row, row + repeats):
                rows.append((each, values))
                for column, text in numbers.items():
                    shown[each, column] = text
            if element.get(_VISIBILITY, "visible") != "visible":
                hidden_rows.update(range(row, row + repeats))
        row += repeats
    return Sheet(rows, merged, hidden_rows, hidden_columns, lambda *cell: shown.get(cell), errors)
