"""The loop over files, tables and rows that every layout shares."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, Generic, TypeVar

from lmkiln.errors import UserError
from lmkiln.readers.files import NotText
from lmkiln.readers.layouts.columns import Columns, NoLayout
from lmkiln.readers.records import MOST_RECORDS
from lmkiln.readers.sources import Source
from lmkiln.readers.tables import has_more_rows, is_table, read_tables
from lmkiln.readers.tables.cells import Table
from lmkiln.readers.tables.yaml_files import read_rasa, yaml_kind
from lmkiln.readers.tally import LeftOut, Tally
from lmkiln.system.processes import collector_paused
from lmkiln.system.progress import Remark, remark, remarks

Record = TypeVar("Record")
_CHECK_ROWS = 50_000  # a run may never read to the end of a large file, so its share is also checked on the way


class Layout(Generic[Record]):
    """Made for each table, and again when its records show a new field. It raises NoLayout if it does not fit."""

    meaning: str  # of the columns, for the user
    size = 0  # characters that have been used

    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        """`name` is the table's, as a record's source gives it."""

    def read(self, cells: dict[str, Any], number: int) -> Iterable[Record]:
        """Takes the fields that it uses out of `cells`. It raises LeftOut for a row that gives nothing."""
        raise NotImplementedError


FileReader = Callable[[Path, Tally], Iterable[Record]]  # for a file that is not a table


def tables_of(source: Source, path: Path) -> Iterator[tuple[Path, Table]]:
    """Rasa's files refer to each other, so the first of them gives the tables of them all."""
    encoding = source.options.encoding
    if yaml_kind(path, encoding) != "rasa":
        yield from ((path, table) for table in read_tables(path, source.options))
    elif path == next(rasa := (each for each in source.paths if yaml_kind(each, encoding) == "rasa")):
        yield from (each for each in read_rasa([path, *rasa], encoding) if each[1].sample)


def stream_records(
    source: Source, layout: type[Layout[Record]], of_file: FileReader[Record], guess: bool = False
) -> Iterator[Record]:
    """A file that the user named must be readable. Others, and a workbook's sheets, are counted and skipped."""
    tally, found = Tally(), False
    refusals: list[UserError] = []
    try:
        for path, named in source.files:
            parts: Iterable[Iterable[Record]]
            if is_table(path, source.options.encoding):
                parts = (_table_records(source, *each, layout, tally, guess) for each in tables_of(source, path))
            else:
                parts = (of_file(each, tally) for each in [path])
            problems, gave = list[UserError](), False
            try:
                for part in map(iter, parts):
                    try:
                        first = list(islice(part, 1))
                    except NoLayout as error:
                        problems.append(error)
                        continue
                    gave |= bool(first)
                    yield from chain(first, part)
            except NotText as error:
                if named:
                    raise
                problems.append(error)
            if problems and named and not gave:
                raise problems[0]
            found |= gave
            refusals += problems
    except GeneratorExit:  # the reader has all that it has time for
        _report(tally, refusals)
        raise
    if not found and refusals:
        raise next((error for error in refusals if isinstance(error, NoLayout)), refusals[0])
    if not found and tally.first_reason():
        raise UserError(f"Nothing in {source.paths[0]} can be used. {tally.first_reason()}")
    _report(tally, refusals)


def _report(tally: Tally, refusals: list[UserError]) -> None:
    tally.report()
    if refusals:
        causes = " ".join(error.cause if isinstance(error, NoLayout) else str(error) for error in refusals[:3])
        count = f"{len(refusals):,} files or sheets" if len(refusals) > 1 else "1 file or sheet"
        remark(f"Left out {count}: {causes}{' ...' if len(refusals) > 3 else ''}")


def read_records(
    source: Source,
    layout: type[Layout[Record]],
    of_file: FileReader[Record],
    may_guess: bool = False,
    most: int | None = None,
) -> list[Record]:
    """With `may_guess`, columns of unknown names are taken for what they look like, if nothing else can be read."""
    most = most or MOST_RECORDS
    for path in source.paths:
        if has_more_rows(path, source.options.encoding, most):
            raise UserError(f"{path} takes the data past the limit of {most:,} rows.")
    heard: list[Remark] = []
    try:
        for guess in (False, True):
            try:
                with remarks(quiet=True) as heard, collector_paused():
                    records = list(islice(stream_records(source, layout, of_file, guess), most + 1))
                break
            except NoLayout as error:
                if guess or not (may_guess and error.could_guess):
                    raise
    finally:
        for each in heard:  # of the last attempt alone
            remark(*each)
    if len(records) > most:
        raise UserError(f"{source.paths[0]} takes the data past the limit of {most:,} rows.")
    if not records:
        raise UserError(f"There is nothing to read in {source.paths[0]}.")
    return records


def _table_records(
    source: Source, path: Path, table: Table, kind: type[Layout[Record]], tally: Tally, guess: bool
) -> Iterator[Record]:
    options, columns = source.options, table.columns
    name = source.short_name(path) + (f", sheet {table.sheet}" if table.sheet else "")
    layout = kind(Columns(table, options, guess), tally, name)
    known, used = len(columns), 0
    tally.layout(table.name, layout.meaning)
    tally.start_table()
    chosen_by_user = bool(options.named_columns or options.ignore_column)
    for number, cells in table.rows:
        try:
            if len(columns) != known:
                size, layout, known = layout.size, kind(Columns(table, options, guess), tally, name), len(columns)
                layout.size = size
                tally.layout(f"{table.name} from row {number}", layout.meaning)
            records = layout.read(cells, number)
        except LeftOut as why:
            tally.leave_out_row(why, f"{table.name}, row {number}")
            continue
        except UserError as error:
            raise UserError(f"{table.name}, row {number}: {error}") from None
        except RecursionError:
            raise UserError(f"{table.name}, row {number}: its values are nested too deeply.") from None
        if cells:
            tally.unread(cells)
        used += 1
        if used % _CHECK_ROWS == 0 and not chosen_by_user:
            tally.check_share(table.name, used, layout.size)
        yield from records
    if not chosen_by_user:
        tally.check_share(table.name, used, layout.size)
