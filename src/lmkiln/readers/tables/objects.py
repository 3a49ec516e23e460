"""The records of JSON, JSON Lines, YAML and Parquet files, however they are wrapped and nested."""

import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from lmkiln.errors import UserError, reading
from lmkiln.readers import files
from lmkiln.readers.names import column_key, known_roles, role_of
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.spelling import is_question
from lmkiln.readers.tables.cells import Row, Table, cell_text
from lmkiln.readers.tables.grids import grid_table
from lmkiln.readers.tally import text_size

JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".json", ".parquet", *JSON_LINES)

Records = Iterable[tuple[int, Any]]
_DECODER = json.JSONDecoder(parse_float=Decimal)  # an answer of 1.50 keeps its 0
# A record with one of these is an example itself, whatever lists it also has.
_OWN_CONTENT = {"answer", "answers", "messages", "chosen", "text", "document", "second"}


def read_objects(path: Path, options: ReadOptions) -> Table:
    if files.suffix(path) == ".parquet":
        return _table(path, _parquet(path), options)
    if files.suffix(path) in JSON_LINES:
        return _table(path, _json_lines(path, options.encoding), options)
    return value_table(path, _json_values(path, options.encoding), options)


def value_table(path: Path, values: list[Any], options: ReadOptions) -> Table:
    """Of a file's top-level values: one that holds all the records, or records one after another."""
    records = _unwrapped(values)
    if records and all(
        isinstance(row, list) and not any(isinstance(cell, list | dict) for cell in row) for row in records
    ):
        lines = enumerate(([cell_text(cell) for cell in row] for row in records), 1)
        return grid_table(str(path), lines, options)
    return _table(path, enumerate(records, 1), options)


def _table(path: Path, records: Records, options: ReadOptions) -> Table:
    columns: list[str] = []
    wanted = {column_key(name) for name in options.named_columns}
    spellings: dict[str, str] = {}
    return Table(str(path), columns, _rows(path, records, columns, spellings, wanted), spellings=spellings)


def _rows(
    path: Path, records: Records, columns: list[str], spellings: dict[str, str], wanted: set[str]
) -> Iterator[Row]:
    """Each field that is seen for the first time is added to `columns` and `spellings`."""
    keys: dict[str, str] = {}
    whole_examples: set[str] = set()  # the keys that mark a record as one
    seen: set[str] = set()

    def rows_of(record: dict[str, Any], inherited: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """A record that is mostly a list of others gives those, each with the outer record's fields."""
        for key in record.keys() - keys.keys():
            keys[key] = column_key(key)
            spellings.setdefault(keys[key], str(key))
            if role_of(keys[key]) in _OWN_CONTENT or keys[key] in wanted:
                whole_examples.add(key)
        cells = {keys[key]: value for key, value in record.items()}
        if len(cells) < len(record):
            raise UserError(f"{path}, row {number}: two fields differ only in case or spacing: {list(record)[:10]}.")
        inner = _inner_list(cells) if whole_examples.isdisjoint(record) else None
        if inner is None:
            yield inherited | cells
            return
        parts = cells.pop(inner)
        for part in parts:
            # An outer field that an inner one would hide is kept under a longer name, so that it is counted.
            hidden = set(map(column_key, part))
            outer = {f"outer {key}" if key in hidden else key: value for key, value in (inherited | cells).items()}
            yield from rows_of(part, outer)

    usual: tuple[str, ...] = ()  # the keys of the last plain record; most files have only one such set
    names: list[str] = []
    count = 0
    for number, record in records:
        if type(record) is dict and tuple(record) == usual:
            yield number, record if not names else dict(zip(names, record.values()))  # noqa: B905
            continue
        if isinstance(record, str | list):
            record = {"text" if isinstance(record, str) else "messages": record}
        if not isinstance(record, dict):
            raise UserError(f"{path}, row {number}: expected an object or a string, not {str(record)[:40]}.")
        with reading(path, "records"):
            found = list(rows_of(record, {}))
        for cells in found:
            columns += [key for key in cells if key not in seen]
            seen.update(cells)
            count += 1
            yield count if number == 1 and len(found) > 1 else number, cells
        if not whole_examples.isdisjoint(record):
            usual, names = tuple(record), [keys[key] for key in record]
            names = [] if names == list(usual) else names


def _inner_list(cells: dict[str, Any]) -> str | None:
    """The field whose objects hold most of the record's text, unless they are the turns of a conversation."""
    for key, value in cells.items():
        if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
            turns = "role" in value[0] or "from" in value[0]
            telling = known_roles(map(str, value[0])) & {"question", "answer", "answers"}
            if not turns and role_of(key) != "tools" and (telling or 2 * text_size(value) > text_size(cells)):
                return key
    return None


def _unwrapped(values: list[Any]) -> list[Any]:
    if len(values) != 1 or not isinstance(values[0], list | dict):
        return values
    whole = values[0]
    if isinstance(whole, list):
        return whole
    if whole.keys() >= {"columns", "data"} and isinstance(whole["data"], list):  # pandas' "split"
        return [whole["columns"], *whole["data"]]
    if 2 * sum(is_question(str(key)) for key in whole) > len(whole):
        return [{"question": question, "answer": answer} for question, answer in whole.items()]
    parts = {key: value for key, value in whole.items() if isinstance(value, list | dict) and value}
    roles = known_roles(map(str, whole))
    dialogues = whole.get("conversations")
    if isinstance(dialogues, list) and dialogues and isinstance(dialogues[0], list):  # as ChatterBot has them
        return [whole | {"conversations": turns} for turns in dialogues]
    if (
        len(parts) == len(whole) > 1
        and known_roles(parts) - {"messages", "tools", "history"}
        and "messages" not in roles
    ):
        # An object of columns, as pandas writes.
        columns = {key: part if isinstance(part, dict) else dict(enumerate(part)) for key, part in parts.items()}
        if all(not isinstance(cell, dict) for cells in columns.values() for cell in cells.values()):
            rows = dict.fromkeys(row for cells in columns.values() for row in cells)
            return [{key: cells.get(row) for key, cells in columns.items()} for row in rows]
    if parts and len(parts) == len(whole) and all(isinstance(part, dict) for part in parts.values()):
        if all(known_roles(map(str, part)) - {"other", "title"} for part in parts.values()):  # records by their ids
            return [{"id": key, **dict(part)} for key, part in parts.items()]
        if len(parts) == 1:
            return _unwrapped(list(parts.values()))
    for key, part in parts.items():
        if isinstance(part, list) and not roles & _OWN_CONTENT - {role_of(str(key))}:
            if all(isinstance(each, str) for each in part) and 2 * text_size(part) > text_size(whole):
                return [{"text": each} | {other: whole[other] for other in whole if other != key} for each in part]
            if len(whole) == 1 and role_of(str(key)) != "messages":
                return part
    return [whole]


def _json_lines(path: Path, encoding: str | None) -> Records:
    scan = _DECODER.raw_decode
    for number, line in enumerate(files.read_lines(path, encoding), 1):
        if number == 1 and line.strip() in ("[", "{"):  # indented JSON under the other ending
            yield from enumerate(_unwrapped(_json_values(path, encoding)), 1)
            return
        if line := line.strip("\ufeff \t\n"):  # each of several joined files may have a byte order mark
            try:
                record, end = scan(line)
                if end < len(line):
                    raise ValueError("more follows the first value")
            except (ValueError, ArithmeticError, RecursionError) as error:
                raise UserError(f"{path}, line {number}: this is not JSON ({getattr(error, 'msg', error)}).") from None
            yield number, record


def _json_values(path: Path, encoding: str | None) -> list[Any]:
    text = files.read_whole(path, encoding, " Save it as JSON Lines (.jsonl).")
    values, end, visible = [], 0, re.compile(r"\S")
    with reading(path, "JSON"):
        while start := visible.search(text, end):
            value, end = _DECODER.raw_decode(text, start.start())
            values.append(value)
    return values


def _parquet(path: Path) -> Records:
    from pyarrow import parquet

    with reading(path, "Parquet"), files.open_bytes(path) as file:
        table = parquet.ParquetFile(file, buffer_size=1 << 20)
        # Hugging Face's data sets store a class as a number, and its name in the file's metadata.
        described = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {})
        classes = {
            key: dict(enumerate(each["names"]))
            for key, each in features.items()
            if "names" in each and each.get("_type") == "ClassLabel"
        }
        records = (record for batch in table.iter_batches(batch_size=256) for record in batch.to_pylist())
        for number, record in enumerate(records, 1):
            for key, names in classes.items():
                record[key] = names.get(record[key])
            yield number, record
