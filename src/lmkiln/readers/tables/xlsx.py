"""Excel's workbooks. Calamine reads their values quickly, and what it leaves out is looked up in the sheet's XML."""

import io
import posixpath
import re
import warnings
from collections.abc import Iterator
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from lmkiln.readers.files import open_archive, read_bytes, suffix
from lmkiln.readers.tables.number_formats import BUILT_IN, formatted
from lmkiln.readers.tables.sheet import Book, Sheet, Span
from lmkiln.system.progress import remark

# Calamine takes memory for every cell up to the farthest. Past this many for each that is stored, openpyxl reads them.
_MOST_CELLS_FOR_ONE = 30
_HIDDEN = re.compile(rb"""hidden=["'](?:1|true)""")
_ADDRESS = re.compile(rb"([A-Z]+)(\d+)")


def open_book(path: Path) -> Book:
    archive, data = open_archive(path), read_bytes(path)
    book = CalamineWorkbook.from_filelike(io.BytesIO(data))
    if suffix(path) == ".xlsb":
        remark(f"Hidden rows and number formats cannot be seen in {path}. Save it as .xlsx if it has any.")
        opener = partial(_binary_sheet, book)
    else:
        opener = partial(_sheet, book, data, _Package(archive))
    return {
        sheet.name: partial(opener, sheet.name) if sheet.visible == SheetVisibleEnum.Visible else None
        for sheet in book.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet
    }


def _binary_sheet(book: CalamineWorkbook, name: str) -> Sheet:
    sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    return Sheet(enumerate(sheet.to_python(skip_empty_area=False)), sheet.merged_cell_ranges)


class _Package:
    """The parts that all sheets share."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._names = {name.lower().replace("\\", "/"): name for name in archive.namelist()}
        self._workbook = self._tree("xl/workbook.xml")
        settings = self._workbook.find("{*}workbookPr")
        self.from_1904 = settings is not None and settings.get("date1904") in ("1", "true")

    def _read(self, name: str) -> bytes:
        return self._archive.read(self._names[name.lower()])

    def _tree(self, name: str) -> ElementTree.Element:
        return ElementTree.fromstring(self._read(name))

    def sheet_xml(self, name: str) -> bytes:
        sheet = next(each for each in self._workbook.iterfind(".//{*}sheet") if each.get("name") == name)
        link = next(value for key, value in sheet.items() if key.endswith("}id"))
        target = next(
            each.attrib["Target"] for each in self._tree("xl/_rels/workbook.xml.rels") if each.get("Id") == link
        )
        xml = self._read(posixpath.normpath(posixpath.join("/xl", target)).lstrip("/"))
        prefix = re.search(rb"<(\w+:)worksheet", xml[:1000])  # some programs put one on every tag
        return xml.replace(b"<" + prefix[1], b"<").replace(b"</" + prefix[1], b"</") if prefix else xml

    @cached_property
    def formats(self) -> list[str | None]:
        """The number format of each style."""
        styles = self._tree("xl/styles.xml")
        own = styles.iterfind("{*}numFmts/{*}numFmt")
        codes = BUILT_IN | {int(each.attrib["numFmtId"]): each.attrib["formatCode"] for each in own}
        return [codes.get(int(each.get("numFmtId", 0))) for each in styles.iterfind("{*}cellXfs/{*}xf")]


def _sheet(book: CalamineWorkbook, data: bytes, package: _Package, name: str) -> Sheet:
    xml = package.sheet_xml(name)
    hidden = [xml[xml.rfind(b"<", 0, found.start()) : xml.find(b">", found.end())] for found in _HIDDEN.finditer(xml)]
    hidden_columns = {
        column
        for tag in hidden
        if tag.startswith(b"<col ")
        for column in range(int(_attribute(tag, b"min")) - 1, min(int(_attribute(tag, b"max")), 1 << 14))
    }
    merged: list[Span] = [
        (_position(first), _position(last)) for first, last in re.findall(rb"<mergeCell ref=.(\w+):(\w+)", xml)
    ]

    @cache
    def styled() -> dict[tuple[int, int], tuple[bytes, bytes]]:
        """The style and the stored value of each number that has a style."""
        cells = re.findall(rb"<c ((?![^>]*t=.[sib])[^>]*?\bs=.(\d+)[^>/]*)>(?:<f[^<]*(?:</f>)?)?<v>([^<]+)", xml)
        return {_position(_attribute(tag, b"r")): (style, value) for tag, style, value in cells if b"r=" in tag}

    def shown(row: int, column: int) -> str | None:
        style, value = styled().get((row, column), (None, b""))
        code = package.formats[int(style)] if style and b"T" not in value else None  # a T marks a date in ISO's form
        return formatted(float(value), code, package.from_1904) if code else None

    if _is_sparse(xml):
        rows = _sparse_rows(data, name)
    else:
        rows = enumerate(book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False))
    hidden_rows = {int(_attribute(tag, b"r")) - 1 for tag in hidden if tag.startswith(b"<row ")}
    uncalculated = (
        re.findall(rb"<c (?![^>]*t=.str)[^>]*><f[^<]*</f>(?:<v ?/>|<v></v>)?</c>", xml) if b"<f" in xml else ()
    )
    return Sheet(rows, merged, hidden_rows, hidden_columns, shown, xml.count(b' t="e"') + len(uncalculated))


def _attribute(tag: bytes, name: bytes) -> bytes:
    found = re.search(rb"\b%b=.(\w+)" % name, tag)
    if found is None:
        raise KeyError(name.decode())
    return found[1]


def _position(address: bytes) -> tuple[int, int]:
    """B3 is row 2 and column 1."""
    letters, digits = _ADDRESS.findall(address)[0]
    return int(digits) - 1, sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters))) - 1


def _is_sparse(xml: bytes) -> bool:
    last_row = re.compile(rb"<row [^>]*?\br=.(\d+)").match(xml, max(0, xml.rfind(b"<row ")))
    letters = set(re.findall(rb' r="([I-Z]|[A-Z]{2,3})\d', xml))  # a match for each cell would take long
    width = 1 + max((_position(each + b"1")[1] for each in letters), default=7)
    return bool(last_row) and int(last_row[1]) * width > _MOST_CELLS_FOR_ONE * (xml.count(b"<c ") + 10_000)  # type: ignore[index]


def _sparse_rows(data: bytes, name: str) -> Iterator[tuple[int, list[Any]]]:
    import openpyxl

    with warnings.catch_warnings(action="ignore"):
        cells = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)[name]
    cells.reset_dimensions()  # or else every row is filled out to the widest
    for row, found in enumerate(cells.iter_rows()):
        if found:
            yield row, [None if cell.data_type == "e" else cell.value for cell in found]
