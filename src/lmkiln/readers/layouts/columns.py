"""Which columns of a table hold what."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from statistics import mean
from typing import Any, NamedTuple

from lmkiln.errors import UserError, unknown
from lmkiln.readers.names import column_key, role_of
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.spelling import is_question
from lmkiln.readers.tables.cells import Row, Table, as_number
from lmkiln.readers.tally import text_size

_LOOK_AHEAD = 100_000  # records, for a field that the user named
# Names that mean a question and its answer only when they come together.
_NAMED_TOGETHER = (
    ("input", "target"),
    ("inputs", "targets"),
    ("source", "target"),
    ("problem", "solution"),
    ("question", "solution"),
    ("prompt", "generation"),
    ("message 1", "message 2"),
    ("article", "summary"),
    ("document", "summary"),
    ("dialogue", "summary"),
    ("human", "assistant"),
    ("user", "assistant"),
    ("user", "bot"),
)
_SURE_LABELS = ("label", "class", "intent", "sentiment")  # a post, too, has a category or a tag


class NoLayout(UserError):
    """A table or a file does not hold the kind of record that is wanted."""

    def __init__(self, cause: str, advice: str = "", could_guess: bool = False) -> None:
        super().__init__(f"{cause} {advice}".strip())
        self.cause, self.could_guess = cause, could_guess


class AnswerColumns(NamedTuple):
    questions: list[str]  # the first, and any with other wordings of it
    answer: str
    is_label: bool = False


class Columns:
    """`guess` allows two columns of unknown names to be questions and answers, though none ends in a question mark."""

    def __init__(self, table: Table, options: ReadOptions, guess: bool = False) -> None:
        self.table, self.options, self._guess = table, options, guess
        self._given = {
            flag: None if name.lower() == "none" and flag != "column" else self._require(name)
            for flag, name in options.given().items()
            if flag.endswith("column") and flag != "ignore_column"
        }
        ignored = {self._find(name) for name in options.ignore_column or ()}
        self.free = [name for name in table.columns if name not in ignored and name not in self._given.values()]

    def _find(self, name: str) -> str | None:
        """By its name, or else by its number, from 1."""
        columns = self.table.columns
        if column_key(name) in columns:
            return column_key(name)
        return columns[int(name) - 1] if name.isdecimal() and 0 < int(name[:9]) <= len(columns) else None

    def _require(self, name: str) -> str:
        ahead: list[Row] = []
        while not (self._find(name) or self.table.is_grid) and len(ahead) < _LOOK_AHEAD:
            if (row := next(self.table.rows, None)) is None:
                break
            ahead.append(row)
        if ahead:
            self.table.rows = chain(ahead, self.table.rows)
        if (found := self._find(name)) is None:
            raise NoLayout(str(unknown(f"column of {self.table.name}:", name, self.table.columns[:50])))
        return found

    def is_given(self, flag: str) -> bool:
        """Also if it was given as none."""
        return flag in self._given

    def given(self, flag: str) -> str | None:
        return self._given.get(flag)

    def having(self, *roles: str) -> list[str]:
        return [name for name in self.free if role_of(name) in roles]

    def one(self, flag: str, *roles: str) -> str | None:
        """The column that the flag names, or else the only one with a usual name for these roles."""
        if flag in self._given:
            return self._given[flag]
        found = self.having(*roles)
        if len(found) > 1:
            raise UserError(
                f"In {self.table.name}, {found[0]!r} or {found[1]!r} could be the {flag.removesuffix('_column')}. "
                f"Name it with --{flag.replace('_', '-')}."
            )
        return found[0] if found else None

    def question(self) -> str | None:
        return self.one("question_column", "question", "questions") or ("input" if "input" in self.free else None)

    def answers(self) -> AnswerColumns | None:
        """Questions with their answers, or texts with their labels."""
        answer = self.given("answer_column")
        if not (answer or (self.given("label_column") and not self.having("answer", "answers", "steps", "chosen"))):
            answer = next(iter(self.having("chosen")), None) or self.one("answer_column", "answer", "answers", "steps")
            if not (answer or self.having("label") or self.is_given("label_column")) and "prediction" in self.free:
                answer = "prediction"  # as `predict` writes it
        numbered = [name for name in self.having("first", "second") if name.startswith("question")]
        wordings = [*numbered, *self.having("wording")]
        if answer:
            question = self.question() or next(iter([*wordings, *self.having("text")]), None)
            others = [name for name in self.free if not name.startswith(f"{answer}.") and role_of(name) != "other"]
            others = [name for name in others if name != answer and self._has_words(name)]
            if question is None and len(others) == 1 and role_of(others[0]) in (None, "context", "title"):
                question = others[0]
            return AnswerColumns(list(dict.fromkeys([question, *wordings])), answer) if question else None
        for question, answer in _NAMED_TOGETHER:
            if (
                question in self.table.columns
                and self.given("question_column") in (None, question)
                and answer in self.free
            ):
                return AnswerColumns([question], answer)
        return self._labelled(wordings) or self._two_columns()

    def _labelled(self, wordings: list[str]) -> AnswerColumns | None:
        if self.having("second", "messages"):
            return None
        spelt = [name for name in self.free if name in ("label text", "label name")]  # beside the class's number
        if not (self.is_given("label_column") or self.having("label")):
            return None
        text = self.question() or next(iter(self.having("text")), None)
        if text is None and (self.given("label_column") or set(_SURE_LABELS) & set(self.free)):
            text = self.main_text(besides=self.having("label"))
        if text is None:
            return None
        label = spelt[0] if spelt and not self.is_given("label_column") else self.one("label_column", "label")
        if label is None or any(isinstance(value, list | dict) for value in self.table.values(label)):
            return None
        return AnswerColumns([text, *wordings], label, is_label=True)

    def _two_columns(self) -> AnswerColumns | None:
        """Whatever they are called, in whatever language. Columns of numbers or ids beside them do not count."""
        asked = self.given("question_column")
        named = [asked] if asked else []
        two = named + [name for name in self.free if role_of(name) != "other" and self._has_words(name)]
        if len(two) != 2 or (len(self.table.sample) < 2 and not self.table.is_grid):
            return None
        known = {role_of(name) for name in two if name != asked}
        if known - {None, "question", "questions"}:
            return None
        asking = [mean(is_question(str(value)) for value in self.table.values(name) or [""]) for name in two]
        question, answer = two[::-1] if not asked and (asking[1] > asking[0] + 0.3 or role_of(two[1])) else two
        if not asked and self._is_classes(question) and not self._is_classes(answer):
            question, answer = answer, question
        if not (self._guess or asked or known != {None} or max(asking) >= 0.5):
            return None
        return AnswerColumns([question], answer, is_label=self._is_classes(answer) and not self._is_classes(question))

    def missing_answers(self) -> NoLayout:
        could_guess = not self._guess and Columns(self.table, self.options, guess=True).answers() is not None
        return NoLayout(
            f"{self.table.name} has no columns that are known to hold questions and answers.",
            f"Name them with --question-column and --answer-column: {self.listed()}.",
            could_guess,
        )

    def listed(self) -> str:
        return ", ".join(self.table.columns[:30])

    def main_text(self, besides: Sequence[str] = ()) -> str | None:
        """A column with a usual name for a text, or the one that holds nearly all of the table's."""
        names = [name for name in self.free if name not in besides]
        sizes = Counter(
            {name: sum(len(each) for each in self.table.values(name) if isinstance(each, str)) for name in names}
        )
        usual = [name for name in names if role_of(name) in ("text", "document", "chosen")]
        for name in sorted(usual, key=lambda name: (name != "text", -sizes[name])):
            if sizes[name] >= 0.2 * sizes.total() > 0:
                return name
        longest = [name for name, size in sizes.most_common(1) if size >= 0.8 * sizes.total() > 0]
        return next(iter([*longest, *(name for name in usual if name == "text")]), None)

    def _has_words(self, name: str) -> bool:
        """Not just numbers, dates, addresses or other things that are not text."""
        values = self.table.values(name)
        return 2 * sum(map(_is_wordy, values)) >= len(values) > 0 or (
            any(map(_is_wordy, values)) and name != self.table.columns[0]
        )

    def is_prose(self, name: str) -> bool:
        """Phrases or sentences, and not user names or file names."""
        values = [value for value in self.table.values(name) if isinstance(value, str)]
        return self._has_words(name) and any(" " in value.strip() or not value.isascii() for value in values)

    def _is_classes(self, name: str) -> bool:
        values = [str(value) for value in self.table.values(name)]
        short = all(len(value.split()) <= 3 and not value.endswith((".", "!", "。")) for value in values)
        return (
            short and len(values) >= 10 and 3 * len(set(values)) <= len(values) and text_size(values) < 25 * len(values)
        )


def _is_wordy(value: Any) -> bool:
    return (
        isinstance(value, str) and as_number(value) is None and any(map(str.isalpha, value)) and "://" not in value[:8]
    )
