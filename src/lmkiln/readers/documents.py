"""A user's files as one stream of documents."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from lmkiln.errors import UserError
from lmkiln.readers.cells import COLUMN_NAMES
from lmkiln.readers.files import NotText, read_text
from lmkiln.readers.sources import Source, some
from lmkiln.readers.tables import Table, is_table, read_tables
from lmkiln.system.progress import counted, remark

END = b"\xff"  # follows each document; UTF-8 never holds this byte
Item = TypeVar("Item")


class NoTextColumn(UserError):
    pass


def text_column(table: Table, name: str | None) -> str:
    """The named column, a usual name, or the one that holds nearly all of the table's text."""
    if name is not None:
        return table.require(name)
    sizes: Counter[str] = Counter()
    for row in table.sample:
        sizes.update({column: len(value) for column, value in row.cells.items() if isinstance(value, str)})
    usual = table.find(column for column in COLUMN_NAMES["document"] if sizes[column] >= 0.2 * sizes.total() > 0)
    longest = next((column for column, size in sizes.most_common(1) if size >= 0.8 * sizes.total()), None)
    if (found := usual or longest or table.find(["text"])) is None:
        columns = ", ".join(table.columns[:30])
        raise NoTextColumn(
            f"Which column of {table.name} holds the text? Name one with --column: {columns}. "
            "For questions and answers, name --question-column and --answer-column."
        )
    return found


def read_files(
    source: Source, of_table: Callable[[Table], Iterator[Item]], of_text: Callable[[Path, str | None], Iterator[Item]]
) -> Iterator[Item]:
    """What each table and each other file gives. One that holds no text is counted, unless the user named it."""
    skipped: list[Path] = []
    has_prose = not all(map(is_table, source.paths))
    for path, named in source.files:
        try:
            if is_table(path):
                for table in read_tables(path, source.encoding):
                    yield from of_table(table)
            else:
                yield from of_text(path, source.encoding)
        except (NotText, NoTextColumn) as error:
            # Among source code or notes, a package.json is not a data set.
            if named or (isinstance(error, NoTextColumn) and not has_prose):
                raise
            skipped.append(path)
    if skipped:
        remark(f"Left out {len(skipped)} of {len(source.files)} files that hold no text to read: {some(skipped)}")


def stream_documents(source: Source) -> Iterator[bytes]:
    """UTF-8 in pieces, with END after each file of text and each row of a table."""
    announced: set[str] = set()
    return read_files(source, lambda table: _table_documents(table, source.column, announced), _file_document)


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
        remark(f"Reading the column {column!r} of {table.name}.", routine=True)
        announced.add(column)
    for row in table.rows:
        text = table.text(row, column)
        if not text or text.isspace():
            empty += 1
        else:
            yield text.encode() + END
    if empty:
        remark(f"Left out {counted(empty, 'row')} of {table.name} with no {column!r}.")
