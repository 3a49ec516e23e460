"""Tables of questions and answers, of conversations, and of texts that are alike."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from lmkiln.core.chat import Message, checked_messages
from lmkiln.errors import UserError
from lmkiln.readers.cells import Row
from lmkiln.readers.columns import Columns, missing_columns
from lmkiln.readers.documents import read_files, text_column
from lmkiln.readers.files import read_lines, suffix
from lmkiln.readers.sources import Source, some
from lmkiln.readers.tables import Table, has_more_rows, is_table, read_tables
from lmkiln.system.progress import counted, remark, remarks

MOST_ROWS = 2_000_000
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
_ENTAILMENT = {"entailment": 1.0, "neutral": 0.5, "contradiction": 0.0}


def tables(source: Source) -> Iterator[Table]:
    others = [path for path in source.paths if not is_table(path)]
    for path, named in source.files:
        if has_more_rows(path, source.encoding, MOST_ROWS):
            raise _too_many(path)
        if is_table(path):
            yield from read_tables(path, source.encoding)
        elif named or len(others) == len(source.files):
            raise UserError(f"{path} is not a table. Use CSV, TSV, xlsx, JSON, JSON Lines or Parquet.")
    if others:
        remark(f"Left out {counted(len(others), 'file')} of other kinds than tables: {some(others)}")


def _too_many(name: object) -> UserError:
    return UserError(f"{name} takes the data past the limit of {MOST_ROWS:,} rows.")


def _first_tables(source: Source) -> list[Table]:
    """Those of the first file, only to see their columns. None, if tables are the lesser part by number and size."""
    signs = [1 if is_table(path) else -1 for path in source.paths]
    if sum(signs) < 0 and sum(sign * path.stat().st_size for sign, path in zip(signs, source.paths, strict=True)) < 0:
        return []
    for path in sorted(filter(is_table, source.paths), key=lambda path: suffix(path) == ".json"):  # may be settings
        with remarks(quiet=True):
            return list(read_tables(path, source.encoding))
    return []


def holds_conversations(source: Source, columns: Columns) -> bool:
    """Whether the data is questions and answers or messages, and the user has not named a text column."""
    if source.column is not None or columns.question or columns.answer:
        return source.column is None
    return any(columns.find(table, "messages") or columns.question_and_answer(table) for table in _first_tables(source))


def _filled(
    table: Table, needed: Sequence[str], meaning: str, so_far: Sequence[Any]
) -> Iterator[tuple[Row, list[str]]]:
    """The rows that have all the needed cells. Says how the table is read, and counts the other rows."""
    remark(f"Reading {table.name}: {meaning}.", routine=True)
    incomplete = []
    for row in table.rows:
        cells = [table.text(row, column).strip() for column in needed]
        if len(so_far) >= MOST_ROWS:
            raise _too_many(table.name)
        if all(cells):
            yield row, cells
        else:
            incomplete.append(row.number)
    if incomplete:
        lacking = " or ".join(map(repr, needed))
        remark(
            f"Left out {counted(len(incomplete), 'row')} of {table.name} with no {lacking}, from row {incomplete[0]}."
        )


def _usable(source: Source, found: Sequence[Any], unusable: Sequence[Table]) -> None:
    """A workbook may have a sheet of notes beside its data."""
    if unusable and not found:
        raise missing_columns(unusable[0])
    for table in unusable:
        remark(f"Left out {table.name}, whose columns are others: {', '.join(table.columns[:5])}.")
    if not found:
        raise UserError(f"There are no complete rows in {source.paths[0]}.")


def read_conversations(source: Source, columns: Columns) -> list[list[Message]]:
    found: list[list[Message]] = []
    unusable = []
    for table in tables(source):
        if pair := columns.question_and_answer(table):
            context, system = columns.find(table, "context", besides=pair), columns.find(table, "system")
            meaning = f"questions in {pair[0]!r}, answers in {pair[1]!r}"
            meaning += f", context in {context!r}" if context else ""
            meaning += f", system prompts in {system!r}" if system else ""
            for row, (question, answer) in _filled(table, pair, meaning, found):
                background, rules = (table.text(row, column).strip() if column else "" for column in (context, system))
                turns = [("system", rules), ("user", f"{question}\n\n{background}".strip()), ("assistant", answer)]
                found.append([Message(role=role, content=text) for role, text in turns if text])
        elif column := columns.find(table, "messages"):
            for row, _ in _filled(table, (), f"conversations in {column!r}", found):
                found.append(_messages(row.cells.get(column), f"{table.name}, row {row.number}"))
        else:
            unusable.append(table)
    _usable(source, found, unusable)
    return found


def _messages(cell: Any, place: str) -> list[Message]:
    """OpenAI's role and content, or ShareGPT's from and value."""
    try:
        turns = []
        for turn in json.loads(cell) if isinstance(cell, str) else cell:
            role, content = (str(turn.get("role") or turn.get("from")).lower(), turn.get("content", turn.get("value")))
            text = "".join(part["text"] for part in content) if isinstance(content, list) else content
            turns.append({"role": _SPEAKERS.get(role, role), "content": text})
        return checked_messages(turns)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    except (ValueError, TypeError, AttributeError, KeyError):
        raise UserError(f"{place}: expected a list of messages, each with a role and text.") from None


@dataclass(frozen=True)
class Answered:
    """Questions with their answers, or texts with their labels."""

    questions: list[str]
    answers: list[str]
    labels: bool  # whether the answers are only names of classes


def read_answered(source: Source, columns: Columns) -> Answered:
    rows: list[list[str]] = []
    unusable, labels = [], False
    for table in tables(source):
        pair = None if columns.label else columns.question_and_answer(table)
        if pair is None:
            question = columns.find(table, "question") or columns.find(table, "text")
            label = columns.find(table, "label")
            pair, labels = ((question, label) if question and label else None, labels or bool(question and label))
        if pair is None:
            unusable.append(table)
            continue
        meaning = f"questions in {pair[0]!r}, {'labels' if labels else 'answers'} in {pair[1]!r}"
        context = columns.find(table, "context") if columns.context else None  # only one that the user names
        meaning += f", context in {context!r}" if context else ""
        for row, (question, answer) in _filled(table, pair, meaning, rows):
            rows.append([f"{question}\n\n{table.text(row, context).strip()}".strip() if context else question, answer])
    _usable(source, rows, unusable)
    return Answered([row[0] for row in rows], [row[1] for row in rows], labels)


@dataclass(frozen=True)
class Pairs:
    firsts: list[str]
    seconds: list[str]
    scores: list[float] | None  # None if every pair is alike


def read_pairs(source: Source, columns: Columns) -> Pairs | None:
    """None if the files hold something else."""

    def sides(table: Table) -> tuple[str | None, str | None]:
        return columns.find(table, "first") or table.find(["query"]), columns.find(table, "second")

    if not any(all(sides(table)) for table in _first_tables(source)[:1]):
        return None
    rows: list[list[str]] = []
    scores = []
    for table in tables(source):
        first, second = sides(table)
        if not (first and second):
            raise UserError(f"{table.name} does not hold pairs, as other tables here do.")
        score = columns.find(table, "score") or columns.find(table, "label")
        meaning = f"pairs in {first!r} and {second!r}" + (f", scored in {score!r}" if score else "")
        for row, cells in _filled(table, [first, second, *([score] if score else [])], meaning, rows):
            rows.append(cells)
            if score:  # a workbook's number as it is stored, not as it is shown
                scores.append(_score(str(row.cells[score]).strip(), f"{table.name}, row {row.number}"))
    if len(scores) not in (0, len(rows)):
        raise UserError("Some of the tables of pairs have scores, and some have none.")
    return Pairs([row[0] for row in rows], [row[1] for row in rows], scores or None) if rows else None


def _score(cell: str, place: str) -> float:
    try:
        score = _ENTAILMENT[cell.lower()] if cell.lower() in _ENTAILMENT else float(cell.replace(",", "."))
    except ValueError:
        score = float("nan")
    if not abs(score) < float("inf"):
        raise UserError(f"{place}: the score {cell[:30]!r} is not a number.")
    return score


def read_texts(source: Source) -> list[str]:
    """A text for each row of a table and each line of another file. Only blank lines and rows are left out."""

    def of_table(table: Table) -> Iterator[str]:
        column = (source.column is None and Columns().find(table, "question")) or text_column(table, source.column)
        remark(f"Reading the column {column!r} of {table.name}.", routine=True)
        return (table.text(row, column).strip() for row in table.rows)

    lines = read_files(source, of_table, lambda *file: filter(None, map(str.strip, read_lines(*file))))
    texts = list(islice(lines, MOST_ROWS + 1))
    if len(texts) > MOST_ROWS:
        raise UserError(f"{some(source.paths)}: there are more than the limit of {MOST_ROWS:,} texts.")
    return texts
