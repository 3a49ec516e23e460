"""Files that test a language model by what it finds likeliest: multiple choice, and the last word of a passage.

The prompts are those of lm-evaluation-harness for HellaSwag, ARC, PIQA and LAMBADA.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from string import ascii_lowercase
from typing import Any, NamedTuple

from lmkiln.errors import UserError
from lmkiln.readers.files import read_text, suffix
from lmkiln.readers.layouts.answered import field_text
from lmkiln.readers.layouts.columns import Columns, NoLayout
from lmkiln.readers.layouts.messages import structured
from lmkiln.readers.layouts.texts import read_passages
from lmkiln.readers.layouts.walk import Layout, read_records, tables_of
from lmkiln.readers.sources import Source
from lmkiln.readers.tables import is_table
from lmkiln.readers.tables.cells import SAMPLE_ROWS
from lmkiln.readers.tally import Incomplete, Tally
from lmkiln.system.progress import remark, remarks

_LISTS = ("endings", "choices", "options")
_NUMBERED = re.compile(r"(?:(?:ending|choice|option|opt|sol|answer) ?([a-j]|\d)|([a-j]))")
_KEYS = ("label", "gold", "answerkey", "answer key", "answer index", "correct answer", "correct", "answer")
_STARTS = ("context", "ctx", "startphrase", "query", "sentence", "text", "prompt")  # which a choice continues
_QUESTIONS = ("question", "goal", "question stem")
_HELLASWAG = ("activity label", "ctx a", "ctx b")
_ADVICE = "Multiple choice needs a context or question, its endings or choices, and a label or answer."
_LAST_WORD = re.compile(r"(?s)(.*\S)(\s+\S+)")


class Quiz(NamedTuple):
    context: str
    choices: Sequence[str]  # each follows the context after a space
    right: int
    source: str


class LastWord(NamedTuple):
    context: str
    word: str  # with the space before it
    source: str


class _Unkeyed(NamedTuple):
    """Only a whole file shows whether its keys are texts, letters, or numbers from 0 or from 1."""

    quiz: Quiz
    key: str
    names: Sequence[str]  # that the file gives the choices, if any
    listed: bool  # whether they are one list, in which programs count from 0


def _tidied(text: str) -> str:
    """HellaSwag's texts from wikiHow hold marks such as [title] and [step]."""
    return re.sub(r"\[[^]\n]*]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


class _QuizLayout(Layout[_Unkeyed]):
    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        def first(names: Sequence[str]) -> str | None:
            return next(filter(columns.free.__contains__, names), None)

        self._name, self._list = name, first(_LISTS)
        numbered = {each: found[1] or found[2] for each in columns.free if (found := _NUMBERED.fullmatch(each))}
        self._numbered = dict(sorted(numbered.items(), key=lambda pair: pair[1]))
        self._raw = set(_HELLASWAG) <= set(columns.free)
        self._key = columns.given("label_column") or columns.given("answer_column") or first(_KEYS)
        self._question = columns.given("question_column") or first(_QUESTIONS)
        self._start = columns.given("context_column") or first(_STARTS)
        if not ((self._list or len(self._numbered) > 1) and self._key and (self._question or self._start or self._raw)):
            raise NoLayout(f"{name} does not hold multiple-choice questions.", _ADVICE)
        asked = _HELLASWAG if self._raw else filter(None, (self._start, self._question))
        choices = [self._list] if self._list else self._numbered
        parts = (" and ".join(map(repr, each)) for each in (asked, choices, [self._key]))
        self.meaning = "multiple choice, with the question in {}, choices in {} and the key in {}".format(*parts)

    def read(self, cells: dict[str, Any], number: int) -> list[_Unkeyed]:
        def text(name: str | None) -> str:
            return field_text(cells.pop(name or "", None))

        choices, names = self._choices(cells)
        if self._raw:
            activity, first, second = map(text, _HELLASWAG)
            context, choices = _tidied(f"{activity}: {first} {second.capitalize()}"), list(map(_tidied, choices))
            cells.pop("ctx", None)  # the two halves again
        else:
            start, question = cells.pop(self._start or "", None) or "", text(self._question)
            start = start if isinstance(start, str) else field_text(start)
            context = "\n".join(filter(None, [start, question and f"Question: {question}\nAnswer:"]))
        key = text(self._key)
        if not (context.strip() and key) or len(choices) < 2 or not all(each.strip() for each in choices):
            raise Incomplete("without a question, two choices and a key, or with a blank choice")
        self.size += len(context) + sum(map(len, choices))
        return [_Unkeyed(Quiz(context, choices, 0, f"{self._name}, row {number}"), key, names, bool(self._list))]

    def _choices(self, cells: dict[str, Any]) -> tuple[list[str], list[str]]:
        given = structured(cells.pop(self._list, None)) if self._list else {}
        if not self._list:
            given = {name: cells.pop(column, None) for column, name in self._numbered.items()}
            blank = len(list(takewhile(lambda each: each in (None, ""), reversed(given.values()))))
            given = dict(islice(given.items(), len(given) - blank))
        elif isinstance(given, dict) and given.keys() == {"text", "label"}:  # as ARC has them
            given = dict(zip(given["label"], given["text"], strict=False))
        if not isinstance(given, dict | list):
            return [], []
        texts = [
            each if type(each) is str else field_text(each)
            for each in (given.values() if isinstance(given, dict) else given)
        ]
        return texts, [str(name).lower() for name in given] if isinstance(given, dict) else []


def _of_file(path: Path, tally: Tally) -> Iterator[_Unkeyed]:
    raise NoLayout(f"{path} is not a table.", _ADVICE)
    yield


def _readings(row: _Unkeyed) -> dict[str, int]:
    """Which choice the key names, under each way to read it."""
    key, choices = row.key.lower().strip("(). "), [each.strip() for each in row.quiz.choices]
    numbers = [str(number) for number in range(len(choices) + 1)]
    ways = {
        "their names": [name for name in row.names if not name.isdecimal() or row.listed],
        "letters": ascii_lowercase[: len(choices)],
        "numbers from 0": numbers[:-1],
        "numbers from 1": numbers[1:],
    }
    found = {way: list(names).index(key) for way, names in ways.items() if key in list(names)}
    return found | ({"the choices' texts": choices.index(row.key)} if row.key in choices else {})


def read_quizzes(source: Source) -> list[Quiz]:
    rows = read_records(source, _QuizLayout, _of_file)
    readings = list(map(_readings, rows))
    ways = list(readings[0])
    for row, own in zip(rows, readings, strict=True):
        if not (ways := [way for way in ways if way in own]):
            like = " in the way that the rows before it do" if own else ""
            raise UserError(f"{row.quiz.source}: the key {row.key[:40]!r} does not name one of the choices{like}.")
    if rows[0].listed and {"numbers from 0", "numbers from 1"} <= set(ways):
        ways.remove("numbers from 1")
    for other in (
        way for way in ways[1:] if "their names" not in ways and any(own[way] != own[ways[0]] for own in readings)
    ):
        raise UserError(f"The keys in {source.paths[0]} could be {ways[0]} or {other}. Give them as letters.")
    if ways[0].startswith("numbers"):
        remark(f"The keys are {ways[0]}.", routine=True)
    return [row.quiz._replace(right=own[ways[0]]) for row, own in zip(rows, readings, strict=True)]


def read_last_words(source: Source) -> list[LastWord]:
    words = []
    for text, place, _ in read_passages(source):
        if not (found := _LAST_WORD.fullmatch(text.rstrip())):
            raise UserError(f"{place} has only one word, so there is nothing to predict it from.")
        # The harness parts a passage at its last space, so a line break before the last word is predicted too.
        context, space, word = found[0].rpartition(" ")
        words.append(LastWord(context, space + word, place) if context.strip() else LastWord(found[1], found[2], place))
    return words


def _ask_last_words(texts: Sequence[str], name: str) -> bool:
    """Passages that all stop short at a word, which as a rule they have used before."""
    open_ended = [words for text in texts if len(words := text.split()) > 3 and words[-1].isalnum()]
    if not texts or len(open_ended) < 0.9 * len(texts):
        return False
    repeated = sum(words[-1].lower() in re.findall(r"\w+", " ".join(words[:-1]).lower()) for words in open_ended)
    punctuated = sum(bool(re.search(r"[.!?]", " ".join(words))) for words in open_ended)
    return "lambada" in name.lower() or (len(texts) >= 5 and min(repeated, punctuated) >= 0.7 * len(texts))


def quiz_kind(source: Source) -> str | None:
    """By the first file: "choices", "last-word" or neither. A column that the user names is plain text."""
    path, encoding = source.paths[0], source.options.encoding
    with remarks(quiet=True), suppress(UserError):
        if source.options.column is not None:
            return None
        if not is_table(path, encoding):
            lines = next(read_text(path, encoding), "").splitlines() if suffix(path) == ".txt" else []
            texts = [line for line in lines[:SAMPLE_ROWS] if line.strip()]
            return "last-word" if _ask_last_words(texts, path.name) else None
        for _, table in islice(tables_of(source, path), 1):
            columns = Columns(table, source.options)
            with suppress(NoLayout):
                _QuizLayout(columns, Tally(), path.name)
                return "choices"
            if (main := columns.main_text()) and not columns.answers():
                return "last-word" if _ask_last_words(list(map(str, table.values(main))), path.name) else None
    return None
