"""Tables of questions and answers, of conversations, and of texts that are alike."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lmkiln.chat import Message, checked_messages
from lmkiln.data.columns import Columns, missing_columns
from lmkiln.data.documents import Source, text_column
from lmkiln.data.files import read_lines, suffix
from lmkiln.data.tables import TABLE_SUFFIXES, Row, Table, read_tables
from lmkiln.errors import UserError

log = logging.getLogger(__name__)

MOST_ROWS = 2_000_000
_SPEAKERS = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
_ENTAILMENT = {"entailment": 1.0, "neutral": 0.5, "contradiction": 0.0}


def tables(source: Source) -> Iterator[Table]:
    others = [path for path, _ in source.files if suffix(path) not in TABLE_SUFFIXES]
    for path, named in source.files:
        if path not in others:
            yield from read_tables(path, source.encoding)
        elif named or len(others) == len(source.files):
            raise UserError(f"{path} is not a table. Use CSV, TSV, xlsx, JSON, JSON Lines or Parquet.")
    if others:
        log.warning(f"Left out {len(others)} files that are not tables, such as {others[0].name}.")


def holds_conversations(source: Source, columns: Columns) -> bool:
    """Whether the first table has questions and answers or messages, and the user has not named a text column."""
    mostly_tables = 2 * sum(suffix(path) in TABLE_SUFFIXES for path, _ in source.files) >= len(source.files)
    if source.column is not None or not (mostly_tables or columns.question or columns.answer):
        return False
    for path, named in source.files:
        if suffix(path) in TABLE_SUFFIXES and (named or suffix(path) != ".json" or len(source.files) == 1):
            for table in read_tables(path, source.encoding):
                if columns.find(table, "messages") or columns.question_and_answer(table):
                    return True
            return False
    return bool(columns.question or columns.answer)


def _filled(
    table: Table, needed: Sequence[str], meaning: str, so_far: Sequence[Any]
) -> Iterator[tuple[Row, list[str]]]:
    """The rows that have all the needed cells. Says how the table is read, and counts the other rows."""
    log.info(f"Reading {table.name}: {meaning}.")
    incomplete = []
    for row in table.rows:
        cells = [table.text(row, column).strip() for column in needed]
        if len(so_far) >= MOST_ROWS:
            raise UserError(f"{table.name} takes the data past the limit of {MOST_ROWS:,} rows.")
        if all(cells):
            yield row, cells
        else:
            incomplete.append(row.number)
    if incomplete:
        lacking = " or ".join(map(repr, needed))
        log.warning(f"Left out {len(incomplete)} rows of {table.name} with no {lacking}, from row {incomplete[0]}.")


def _usable(source: Source, found: Sequence[Any], unusable: Sequence[Table]) -> None:
    """A workbook may have a sheet of notes beside its data."""
    if unusable and not found:
        raise missing_columns(unusable[0])
    for table in unusable:
        log.warning(f"Left out {table.name}, whose columns are others: {', '.join(table.columns[:5])}.")
    if not found:
        raise UserError(f"There are no complete rows in {source.files[0][0]}.")


def read_conversations(source: Source, columns: Columns) -> list[list[Message]]:
    found: list[list[Message]] = []
    unusable = []
    for table in tables(source):
        if pair := columns.question_and_answer(table):
            context, system = columns.find(table, "context", besides=pair), columns.find(table, "system")
            meaning = f"questions in {pair[0]!r}, answers in {pair[1]!r}"
            meaning += f", context in {context!r}" * bool(context) + f", system prompts in {system!r}" * bool(system)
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
            question, label = (
                columns.find(table, "question") or columns.find(table, "text"),
                columns.find(table, "label"),
            )
            pair, labels = ((question, label) if question and label else None, labels or bool(question and label))
        if pair is None:
            unusable.append(table)
            continue
        meaning = f"questions in {pair[0]!r}, {'labels' if labels else 'answers'} in {pair[1]!r}"
        rows.extend(cells for _, cells in _filled(table, pair, meaning, rows))
    _usable(source, rows, unusable)
    return Answered([row[0] for row in rows], [row[1] for row in rows], labels)


@dataclass(frozen=True)
class Pairs:
    firsts: list[str]
    seconds: list[str]
    scores: list[float] | None  # None if every pair is alike


def read_pairs(source: Source, columns: Columns) -> Pairs | None:
    """None if the files hold something else."""
    rows: list[list[str]] = []
    scores = []
    for table in tables(source) if all(suffix(path) in TABLE_SUFFIXES for path, _ in source.files) else ():
        first, second = columns.find(table, "first") or table.find(["query"]), columns.find(table, "second")
        if not (first and second):
            if rows:
                raise UserError(f"{table.name} does not hold pairs, as the tables before it do.")
            return None
        score = columns.find(table, "score") or columns.find(table, "label")
        meaning = f"pairs in {first!r} and {second!r}" + f", scored in {score!r}" * bool(score)
        for row, cells in _filled(table, [first, second, *([score] if score else [])], meaning, rows):
            rows.append(cells)
            scores += [_score(cell, f"{table.name}, row {row.number}") for cell in cells[2:]]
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


def read_texts(source: Source, columns: Columns) -> list[str]:
    """A text for each row of a table and each line of another file. Only blank lines and rows are left out."""
    texts: list[str] = []
    for path, _ in source.files:
        if suffix(path) not in TABLE_SUFFIXES:
            texts += filter(None, map(str.strip, read_lines(path, source.encoding)))
            continue
        for table in read_tables(path, source.encoding):
            column = (source.column is None and columns.find(table, "question")) or text_column(table, source.column)
            log.info(f"Reading the column {column!r} of {table.name}.")
            texts += (table.text(row, column).strip() for row in table.rows)
    return texts
