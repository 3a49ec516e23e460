"""Pairs of texts that are alike or that have a score, and triplets that add a text that is not alike."""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import StatisticsError, correlation
from typing import Any, NamedTuple

from lmkiln.errors import UserError
from lmkiln.readers.layouts.answered import field_text
from lmkiln.readers.layouts.columns import Columns, NoLayout
from lmkiln.readers.layouts.verdicts import WEIGHTS, Judge, label_key, label_meanings
from lmkiln.readers.layouts.walk import Layout, read_records
from lmkiln.readers.records import Pair
from lmkiln.readers.sources import Source
from lmkiln.readers.tables.cells import as_number
from lmkiln.readers.tally import Incomplete, LeftOut, Tally

_ALIKE = (
    "entailment, entails, entail, entailed, true, yes, similar, duplicate, paraphrase, equivalent, same, match, "
    "positive, relevant"
)
_UNLIKE = "contradiction, contradictory, contradicts, false, no, dissimilar, different, negative, irrelevant, unrelated"
_MEANINGS = dict.fromkeys(_ALIKE.split(", "), 1.0) | dict.fromkeys(_UNLIKE.split(", "), 0.0) | {"neutral": 0.5}
_MEANINGS |= {f"{negation} {word}": 0.0 for negation in ("not", "non", "no") for word in _ALIKE.split(", ")}
_LIKENESS_NAMES = (
    "is duplicate",
    "duplicate",
    "is paraphrase",
    "paraphrase",
    "is similar",
    "similar",
    "quality",
    "relevance",
)
_BOOKKEEPING = re.compile(r"id\d?$|\b(idx|index|year|unnamed|column 1|no|number|length|len|fold|split)\b|^n$")
_ASK = "Say what they mean, as in --label-values 0=entailment,1=neutral,2=contradiction or --label-values 0=0,1=1."


class _Explained(float):
    """A score that a word or the user gave, and whose direction is therefore known."""


class PairColumns(NamedTuple):
    first: str
    second: str


def pair_columns(columns: Columns) -> PairColumns | None:
    if columns.given("column") or columns.having("answer", "answers", "messages"):
        return None
    if "sent0" in columns.free and "sent1" in columns.free:  # SimCSE's
        return PairColumns("sent0", "sent1")
    firsts, seconds = columns.having("first") or columns.having("question"), columns.having("second")
    if "query" in firsts:
        seconds = seconds or [name for name in columns.having("document", "text") if columns.is_prose(name)]
    return PairColumns(firsts[0], seconds[0]) if firsts and seconds else None


def named_pair(columns: Columns) -> PairColumns | None:
    """Two columns that the user named are a pair when a column of scores or of negatives stands beside them."""
    first, second = columns.given("question_column"), columns.given("answer_column")
    if first and second and (columns.given("label_column") or columns.having("score", "negative")):
        return PairColumns(first, second)
    return None


class PairLayout(Layout[Pair]):
    def __init__(self, columns: Columns, tally: Tally, name: str) -> None:
        if (found := pair_columns(columns) or named_pair(columns)) is None:
            raise NoLayout(f"{columns.table.name} does not hold pairs of texts.")
        self._found, self._negatives = found, columns.having("negative")
        self._meanings, self._judge = label_meanings(columns.options), Judge(columns.options)
        self._weights = [name for name in columns.free if name in WEIGHTS]
        self._tally, self._parses = tally, [name for name in columns.free if name.endswith(" parse")]  # SNLI's trees
        self._score = self._score_column(columns)
        self._lacking = Incomplete(f"with no {found.first!r} or {found.second!r}")
        self.meaning = f"pairs in {found.first!r} and {found.second!r}"
        if self._score:
            self.meaning += f", scored in {self._score!r}"
            self._check_numbers(columns)
        if self._negatives:
            self.meaning += f", texts that are not alike in {', '.join(map(repr, self._negatives))}"
        if self._score and self._negatives:
            raise UserError(
                f"{columns.table.name} has both negatives and scores. Leave one unread, as with --ignore-column "
                f"{self._score!r}."
            )

    def _score_column(self, columns: Columns) -> str | None:
        if columns.is_given("label_column"):
            return columns.given("label_column")
        others = [name for name in columns.free if name not in (*self._found, *self._negatives, *self._weights)]

        def is_likeness(name: str, or_number: bool) -> bool:
            values = columns.table.values(name)
            known = [label_key(each) in _MEANINGS or (or_number and as_number(each) is not None) for each in values]
            return 2 * sum(known) > len(known)

        labels = [name for name in columns.having("label") if name.endswith("label") or is_likeness(name, True)]
        usual = [*columns.having("score"), *labels, *(name for name in others if name in (*_LIKENESS_NAMES, "labels"))]
        if found := usual or [name for name in others if is_likeness(name, False)]:
            return found[0]
        for name in others:
            if not _BOOKKEEPING.search(name) and is_likeness(name, True):
                raise UserError(
                    f"In {columns.table.name}, {name!r} may say how alike a pair is. If it does, and higher is more "
                    f"alike, pass --label-column {name!r}. If not, pass --ignore-column {name!r}."
                )
        return None

    def _check_numbers(self, columns: Columns) -> None:
        """Data sets number entailment's classes in different orders."""
        numbers = {as_number(each) for each in columns.table.values(self._score or "") if not isinstance(each, bool)}
        if self._found.first == "premise" and not self._meanings and numbers <= {-1, 0, 1, 2, 3} and numbers:
            raise UserError(f"In {columns.table.name}, {self._score!r} numbers the classes of entailment. {_ASK}")

    def read(self, cells: dict[str, Any], number: int) -> list[Pair]:
        first, seconds = field_text(cells.pop(self._found.first, None)), _texts(cells.pop(self._found.second, None))
        if not (first and seconds):
            raise self._lacking.with_traceback(None)
        negatives = (
            [text for name in self._negatives for text in _texts(cells.pop(name, None))] if self._negatives else ()
        )
        score = self._read_score(cells.pop(self._score, None)) if self._score else None
        if cells:
            self._judge.check(cells, self._weights)
            for name in self._parses:
                if cells.pop(name, None):
                    self._tally.set_aside(name)
        self.size += len(first) + len(seconds[0]) + sum(map(len, negatives))
        return [Pair(first, second, score, negatives) for second in seconds]

    def _read_score(self, value: Any) -> float:
        if not self._meanings and type(value) is not bool and (number := as_number(value)) is not None:
            return number
        key = label_key("" if value is None else value)
        if not key or (key == "-1" and key not in self._meanings):  # SNLI has - or -1 where its labellers disagreed
            raise LeftOut(f"with no {self._score!r}")
        if self._meanings and key not in self._meanings and key not in _MEANINGS:
            raise UserError(f"--label-values does not say what the label {key!r} means.")
        meaning = label_key(self._meanings.get(key, key))
        if (score := _MEANINGS.get(meaning, as_number(meaning))) is None:
            raise UserError(
                f"the label {meaning[:30]!r} is no number, and no usual word for how alike a pair is. "
                f"Give each label a score, as in --label-values {meaning[:30]!r}=1,other=0."
            )
        return _Explained(score)


def _texts(value: Any) -> list[str]:
    if not isinstance(value, list):
        return [text] if (text := field_text(value)) else []
    return [text for each in value if (text := field_text(each.get("text", each) if isinstance(each, dict) else each))]


def _not_a_table(path: Path, tally: Tally) -> Iterator[Pair]:
    raise NoLayout(f"{path} is not a table of pairs.")
    yield


def read_pairs(source: Source) -> list[Pair]:
    pairs = read_records(source, PairLayout, _not_a_table)
    scores = {pair.score for pair in pairs}
    if None in scores and len(scores) > 1:
        raise UserError("Some of the pairs have scores, and some have none.")
    if None not in scores and not any(isinstance(pair.score, _Explained) for pair in pairs):
        _check_direction(pairs, source.paths[0])
    return pairs


def _check_direction(pairs: list[Pair], path: Path) -> None:
    """Higher has to mean more alike. Three numbers are usually classes, and pairs that are alike share more words."""
    numbers = sorted({pair.score or 0.0 for pair in pairs})
    listed = ", ".join(f"{number:g}" for number in numbers[:6])
    if set(numbers) - {-1} in ({0, 1, 2}, {1, 2, 3}, {0, 2}, {1, 2}) or numbers == [-1, 0, 1]:
        raise UserError(f"The labels {listed} of {path} may be classes in any order, or scores. {_ASK}")
    some = pairs[:: 1 + len(pairs) // 1000]
    try:
        agreement = correlation([_shared_spelling(pair) for pair in some], [pair.score or 0.0 for pair in some])
    except StatisticsError:  # one of the two never varies
        return
    if agreement < -2 / len(some) ** 0.5:  # two standard errors
        raise UserError(
            f"In {path}, the pairs with higher labels have less in common, so the labels ({listed}) may be distances "
            f"or classes. {_ASK}"
        )


def _shared_spelling(pair: Pair) -> float:
    """The share of the shorter text's runs of three characters that the other has too."""
    first, second = (
        {text[at : at + 3] for at in range(min(len(text), 300))} for text in (pair.first.lower(), pair.second.lower())
    )
    return len(first & second) / min(len(first), len(second))
