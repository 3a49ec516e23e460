"""Rows from CSV, TSV, spreadsheets, JSON, JSON Lines and Parquet, as people really save them."""

import csv
import datetime
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from lmkiln.data.files import open_bytes, read_lines, read_text, suffix
from lmkiln.errors import UserError, reading, unknown

MAX_JSON_CHARACTERS = 1 << 29  # a .json file is parsed whole
MAX_CELL_CHARACTERS = 1 << 27
_SAMPLE_ROWS = 200
_SEPARATORS = "\t;,|"
_SHEETS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_JSON_LINES = (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".parquet", *_JSON_LINES, *_SHEETS)


class Row(NamedTuple):
    number: int  # its line or row in the file
    cells: dict[str, Any]


@dataclass
class Table:
    """Column names are in the form that `column_key` gives. `rows` can be read once."""

    name: str
    columns: list[str]
    sample: list[Row]
    rows: Iterator[Row]

    def find(self, names: Iterable[str]) -> str | None:
        return next((name for name in map(column_key, names) if name in self.columns), None)

    def require(self, name: str) -> str:
        if (found := self.find([name])) is None:
            raise unknown(f"column of {self.name}:", name, self.columns)
        return found

    def text(self, row: Row, column: str) -> str:
        value = row.cells.get(column)
        if isinstance(value, list | dict | bytes):
            raise UserError(f"{self.name}, row {row.number}: {column!r} holds a {type(value).__name__}, not text.")
        return cell_text(value)


def column_key(name: object) -> str:
    """A header without its differences of case, spacing and Unicode form."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", " ", unicodedata.normalize("NFC", str(name)).casefold()).strip(" :")


def cell_text(value: Any) -> str:
    """A cell as its owner sees it: a spreadsheet stores 7 as 7.0, and a date as its midnight."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    if isinstance(value, float):
        return "" if value != value else f"{value:.15g}" if abs(value) < 1e15 else f"{value:.0f}"
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else str(value)


def read_tables(path: Path, encoding: str | None = None) -> Iterator[Table]:
    """One table for a file, or for each sheet of a workbook. Blank rows and empty sheets are left out."""
    kind = suffix(path)
    for name, rows in _sheets(path) if kind in _SHEETS else [(str(path), _rows(path, kind, encoding))]:
        if sample := list(islice(rows, _SAMPLE_ROWS)):
            columns = list(dict.fromkeys(column for row in sample for column in row.cells))
            yield Table(name, columns, sample, chain(sample, rows))


def _rows(path: Path, kind: str, encoding: str | None) -> Iterator[Row]:
    if kind in (".json", ".parquet", *_JSON_LINES):
        reader = {".json": _json_records, ".parquet": _parquet_records}.get(kind, _json_lines_records)
        return _record_rows(path, reader(path, encoding))
    return _grid_rows(str(path), _delimited(path, encoding))


# Records


def _record_rows(path: Path, records: Iterable[tuple[int, Any]]) -> Iterator[Row]:
    keys: dict[str, str] = {}
    for number, record in records:
        if isinstance(record, str | list):
            record = {"text" if isinstance(record, str) else "messages": record}
        if not isinstance(record, dict):
            raise UserError(f"{path}, row {number}: expected an object or a string, not {str(record)[:40]}.")
        keys |= {key: column_key(key) for key in record.keys() - keys.keys()}
        yield Row(number, {keys[key]: value for key, value in record.items()})


def _json_lines_records(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.isspace():
            with reading(f"{path}, line {number},", "JSON"):
                record = json.loads(line, parse_float=str)
            yield number, record


def _json_records(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """A list of records, an object around one such list, or records one after another."""
    buffer = io.StringIO()
    for piece in read_text(path, encoding):
        if buffer.write(piece) and buffer.tell() > MAX_JSON_CHARACTERS:
            raise UserError(f"{path} is over {MAX_JSON_CHARACTERS >> 20} MB. Save it as JSON Lines (.jsonl).")
    text, values, end = buffer.getvalue(), [], 0
    decoder, visible = json.JSONDecoder(parse_float=str), re.compile(r"\S")
    with reading(path, "JSON"):
        while start := visible.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
    if len(values) == 1 and isinstance(values[0], dict):
        lists = [value for key, value in values[0].items() if isinstance(value, list) and key != "messages"]
        has_text = any(column_key(key) in ("text", "content") for key, value in values[0].items() if value not in lists)
        values = lists if len(lists) == 1 and not has_text else values
    return enumerate(values[0] if len(values) == 1 and isinstance(values[0], list) else values, 1)


def _parquet_records(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    from pyarrow import parquet

    with reading(path, "Parquet"), open_bytes(path) as file:
        batches = parquet.ParquetFile(file, buffer_size=1 << 20).iter_batches(batch_size=256)
        yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)


# Grids

Line = tuple[int, Sequence[Any]]


def _sheets(path: Path) -> Iterator[tuple[str, Iterator[Row]]]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    with reading(path, "a spreadsheet"), open_bytes(path) as file:
        book = CalamineWorkbook.from_filelike(file)
        names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        grids = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    for sheet, grid in grids.items():
        name = f"{path} (sheet {sheet})" if len(grids) > 1 else str(path)
        yield name, _grid_rows(name, enumerate(([cell_text(cell) for cell in row] for row in grid), 1))


def _delimited(path: Path, encoding: str | None) -> Iterator[Line]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    lines = read_lines(path, encoding)
    sample = list(islice(lines, 5 * _SAMPLE_ROWS))
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0] if sample else ""):  # Excel's own hint
        sample[0] = "\n"
    separator = declared[1] if declared else max(_SEPARATORS, key=lambda each: _regularity(sample, each))
    if not declared and not _regularity(sample, separator):
        separator = "\t" if suffix(path) == ".tsv" else ","
    # Tab-separated text often has quotes that are just characters.
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and not _quotes_balance(sample) else csv.QUOTE_MINIMAL
    reader = csv.reader(chain(sample, lines), delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: a quote is not closed properly ({error}).") from None


def _quotes_balance(sample: list[str]) -> bool:
    try:
        for _ in csv.reader(sample, delimiter="\t", strict=True):
            pass
    except csv.Error as error:
        return "end of data" in str(error) and len(sample) == 5 * _SAMPLE_ROWS
    return True


def _regularity(sample: list[str], separator: str) -> float:
    """The share of rows that this separator cuts to one width, if a header of that width stands near the top."""
    rows = [cells for cells in csv.reader(sample, delimiter=separator) if any(map(str.strip, cells))]
    widths = Counter(len(cells) for cells in rows)
    headers = [cells for cells in rows[: min(10, max(1, len(rows) - 1))] if _is_header(cells, 2)]
    share = max((widths[len(cells)] / len(rows) for cells in headers), default=0.0)
    return share if share > 0.3 else 0.0


def _is_header(cells: Sequence[str], least: int) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()]
    return len(names) >= least and all(len(name) <= 60 and not name.endswith(("?", "!", "。", "？")) for name in names)


def _grid_rows(name: str, lines: Iterable[Line]) -> Iterator[Row]:
    """The header is the first row that is as full as most rows are. Titles above it are narrower."""
    filled = ((number, cells) for number, cells in lines if any(map(str.strip, cells)))
    sample = list(islice(filled, _SAMPLE_ROWS))
    if not sample:
        return
    counts = [sum(bool(cell.strip()) for cell in cells) for _, cells in sample]
    usual = max(Counter(counts).items(), key=lambda pair: (pair[1], pair[0]))[0]
    # A first column of row numbers often has no name.
    start = next(
        index
        for index, (_, cells) in enumerate(sample)
        if counts[index] >= usual or (counts[index] == usual - 1 > 0 and not cells[0].strip() and len(cells) >= usual)
    )
    if usual == 1:
        named = (index for index, (_, cells) in enumerate(sample[:10]) if column_key("".join(cells)) in KNOWN_HEADERS)
        start = next(named, start)
    header = sample[start][1]
    if not _is_header(header, 1) or (usual == 1 and len(" ".join(header).split()) > 3):
        header, start = [""] * len(header), start - 1
    columns = [column_key(cell) or f"column {index}" for index, cell in enumerate(header, 1)]
    columns = [key if columns.index(key) == index else f"{key} {index + 1}" for index, key in enumerate(columns)]
    for number, cells in chain(sample[start + 1 :], filled):
        if any(map(str.strip, cells[len(columns) :])):
            raise UserError(
                f"{name}, line {number}: {len(cells)} cells under {len(columns)} column names. "
                "Put quotes around text that holds the separator."
            )
        if cells != header:  # files that were joined repeat it
            yield Row(number, dict(zip(columns, cells, strict=False)))


TEXT_COLUMNS = ("text", "content", "body", "document", "article", "story", "passage", "sentence", "code")
KNOWN_HEADERS = (*TEXT_COLUMNS, "question", "query")
