"""A user's files as one stream of documents."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lmkiln.data.files import NotText, Paths, find_files, read_text, suffix
from lmkiln.data.tables import TABLE_SUFFIXES, TEXT_COLUMNS, Table, read_tables
from lmkiln.errors import UserError

log = logging.getLogger(__name__)

END = b"\xff"  # follows each document; UTF-8 never holds this byte


@dataclass(frozen=True)
class Source:
    """Files, and how to read them."""

    files: tuple[tuple[Path, bool], ...]  # each with whether the user named it
    column: str | None = None
    encoding: str | None = None

    @classmethod
    def find(cls, data: Paths, column: str | None = None, encoding: str | None = None) -> "Source":
        return cls(tuple(find_files(data).items()), column, encoding)


class NoTextColumn(UserError):
    pass


def text_column(table: Table, name: str | None) -> str:
    """The named column, a usual name, or the one that holds nearly all of the table's text."""
    if name is not None:
        return table.require(name)
    sizes: Counter[str] = Counter()
    for row in table.sample:
        sizes.update({column: len(value) for column, value in row.cells.items() if isinstance(value, str)})
    usual = table.find(column for column in TEXT_COLUMNS if sizes[column] >= 0.2 * sizes.total() > 0)
    longest = next((column for column, size in sizes.most_common(1) if size >= 0.8 * sizes.total()), None)
    if (found := usual or longest or table.find(["text"])) is None:
        columns = ", ".join(table.columns[:30])
        raise NoTextColumn(
            f"Which column of {table.name} holds the text? Name one with --column: {columns}. "
            "For questions and answers, name --question-column and --answer-column."
        )
    return found


def stream_documents(source: Source) -> Iterator[bytes]:
    """UTF-8 in pieces, with END after each file of text and each row of a table."""
    skipped: list[Path] = []
    has_prose = any(suffix(path) not in TABLE_SUFFIXES for path, _ in source.files)
    announced: set[str] = set()
    for path, named in source.files:
        try:
            if suffix(path) in TABLE_SUFFIXES:
                for table in read_tables(path, source.encoding):
                    yield from _table_documents(table, source.column, announced)
            else:
                yield from _file_document(path, source.encoding)
        except (NotText, NoTextColumn) as error:
            # Among source code or notes, a package.json is not a data set.
            if named or (isinstance(error, NoTextColumn) and not has_prose):
                raise
            skipped.append(path)
    if skipped:
        names = ", ".join(path.name for path in skipped[:3]) + (", ..." if len(skipped) > 3 else "")
        log.warning(f"Left out {len(skipped)} of {len(source.files)} files that hold no text to read: {names}")


def _file_document(path: Path, encoding: str | None) -> Iterator[bytes]:
    empty = True
    for piece in read_text(path, encoding):
        empty = empty and not piece
        yield piece.encode()
    if not empty:
        yield END


def _table_documents(table: Table, name: str | None, announced: set[str]) -> Iterator[bytes]:
    column, empty = text_column(table, name), 0
    if len(table.columns) > 1 and column not in announced:
        log.info(f"Reading the column {column!r} of {table.name}.")
        announced.add(column)
    for row in table.rows:
        text = table.text(row, column)
        if not text or text.isspace():
            empty += 1
            continue
        try:
            yield text.encode() + END
        except UnicodeEncodeError:
            raise UserError(f"{table.name}, row {row.number}: the text holds half of a surrogate pair.") from None
    if empty:
        log.warning(f"Left out {empty} rows of {table.name} that have no {column!r}.")
