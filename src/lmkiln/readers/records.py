"""The rows of JSON, JSON Lines and Parquet files."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from lmkiln.errors import UserError, reading
from lmkiln.readers.cells import Row, column_key, known_columns
from lmkiln.readers.files import open_bytes, read_lines, read_text, suffix

MAX_JSON_SIZE = 1 << 29  # a .json file is parsed whole
Records = Iterable[tuple[int, Any]]
_DECODER = json.JSONDecoder(parse_float=str)  # an answer of 1.50 keeps its 0


def record_rows(path: Path, encoding: str | None) -> Iterator[Row]:
    keys: dict[str, str] = {}
    for number, record in READERS[suffix(path)](path, encoding):
        if isinstance(record, str | list):
            record = {"text" if isinstance(record, str) else "messages": record}
        if not isinstance(record, dict):
            raise UserError(f"{path}, row {number}: expected an object or a string, not {str(record)[:40]}.")
        if not record.keys() <= keys.keys():
            keys |= {key: column_key(key) for key in record}
        yield Row(number, {keys[key]: value for key, value in record.items()})


def _json_lines(path: Path, encoding: str | None) -> Records:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if number == 1 and line.strip() in ("[", "{"):  # indented JSON under the other ending
            yield from _json(path, encoding)
            return
        if not line.isspace():
            try:
                record = _DECODER.decode(line.removeprefix("\ufeff"))  # each of several joined files may have one
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, line {number}: this is not JSON ({getattr(error, 'msg', error)}).") from None
            yield number, record


def _json(path: Path, encoding: str | None) -> Records:
    """A list of records, an object that holds a table, or records one after another."""
    pieces, size, stored = [], 0, path.stat().st_size
    for piece in read_text(path, encoding):
        pieces.append(piece)
        if max(size := size + len(piece), stored) > MAX_JSON_SIZE:
            raise UserError(f"{path} is over {MAX_JSON_SIZE >> 20} MB. Save it as JSON Lines (.jsonl).")
    text, values, end, visible = "".join(pieces), [], 0, re.compile(r"\S")
    del pieces
    with reading(path, "JSON"):
        while start := visible.search(text, end):
            value, end = _DECODER.raw_decode(text, start.start())
            values.append(value)
    if len(values) == 1 and isinstance(values[0], list | dict):
        values = values[0] if isinstance(values[0], list) else _unwrapped(values[0])
    return enumerate(values, 1)


def _unwrapped(whole: dict[str, Any]) -> list[Any]:
    """The records in an object of columns, as pandas writes, or in its only list. Or else it is one record."""
    columns = {
        name: cells if isinstance(cells, dict) else dict(enumerate(cells))
        for name, cells in whole.items()
        if isinstance(cells, list | dict)
    }
    if len(columns) == len(whole) > 1 and known_columns(columns):
        rows = dict.fromkeys(row for cells in columns.values() for row in cells)
        return [{name: cells.get(row) for name, cells in columns.items()} for row in rows]
    lists = [value for key, value in whole.items() if isinstance(value, list) and key != "messages"]
    has_text = any(column_key(key) in ("text", "content") for key in whole.keys() - columns.keys())
    return lists[0] if len(lists) == 1 and not has_text else [whole]


def _parquet(path: Path, encoding: str | None) -> Records:
    from pyarrow import parquet

    with reading(path, "Parquet"), open_bytes(path) as file:
        batches = parquet.ParquetFile(file, buffer_size=1 << 20).iter_batches(batch_size=256)
        yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)


READERS: dict[str, Callable[[Path, str | None], Records]] = {
    ".json": _json,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".parquet": _parquet,
}
