"""A sheet's wordings, grouped by their answers, and the look-up of one that is asked word for word."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from lmkiln.core.encoders import is_english
from lmkiln.match.accents import Accents
from lmkiln.match.index import inverted_index, text_hashes
from lmkiln.match.lexical import character_runs
from lmkiln.match.results import Match
from lmkiln.match.wording import bare, differ_in_marks, search_key, words
from lmkiln.readers.records import Answered
from lmkiln.system.progress import counted, remark

_OWN_TEXT = 600  # characters at an answer's start that say what it is about


class Sheet:
    """Rows are sorted by answer, so an answer's wordings are the rows from `bounds[answer]` to the next bound."""

    def __init__(self, records: Sequence[Answered]) -> None:
        numbers: dict[str, int] = {}
        distinct: dict[tuple[int, str], Answered] = {}
        for record in records:
            distinct.setdefault(
                (numbers.setdefault(record.answer, len(numbers)), " ".join(words(record.question))), record
            )
        order = sorted(distinct, key=lambda each: each[0])
        self.rows = [distinct[each] for each in order]
        self.owners = np.array([answer for answer, _ in order])
        self.bounds = np.searchsorted(self.owners, np.arange(len(numbers) + 1))
        keys = [bare(typed) for _, typed in order]
        self.lexical = inverted_index(keys, character_runs)
        self.hashes = text_hashes(keys)
        self._by_hash = np.argsort(self.hashes, kind="stable")
        self.tf_idf = lru_cache(maxsize=4096)(self._tf_idf)
        self.is_english = is_english([row.question for row in self.rows])
        self._name_conflicts()

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def answers(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def accents(self) -> Accents:
        return Accents(text for row in self.rows for text in row[:2])

    def wordings(self, row: int) -> range:
        """The rows that share this one's answer."""
        return range(*self.bounds[self.owners[row] :][:2].tolist())

    def own_text(self, answer: int) -> str:
        """An answer's start, or a label such as order_status as words. One such as 17 says nothing."""
        row = self.rows[int(self.bounds[answer])]
        if not row.is_label:
            return row.answer[:_OWN_TEXT]
        spelt = re.sub(r"[_\-./]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", row.answer)).lower()
        return spelt if re.search(r"[^\W\d]{2}", re.sub(r"\b(label|class|intent)\b", "", spelt)) else row.question

    def joint_text(self, answer: int) -> str:
        """An answer means little without its question, as "Yes" shows."""
        row = self.rows[int(self.bounds[answer])]
        return self.own_text(answer) if row.is_label else f"{row.question} {self.own_text(answer)}"

    def _tf_idf(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Past the wordings, a row stands for an answer's own text."""
        text = self.rows[row].question if row < len(self) else self.own_text(row - len(self))
        return self.lexical.tf_idf(search_key(text), len(self))

    def match(self, row: int, score: float) -> Match:
        question, answer, source, _ = self.rows[row]
        return Match(question, answer, round(score, 4), source)

    def stored_rows(self, query: str) -> list[int]:
        """Those that are this question, however it is typed. Of several, the ones with its own diacritics win."""
        asked = words(query)
        wanted = text_hashes([search_key(query)])
        first, end = (int(np.searchsorted(self.hashes, wanted, side, self._by_hash)[0]) for side in ("left", "right"))
        rows = {row: words(self.rows[row].question) for row in self._by_hash[first:end][:100].tolist()} if asked else {}
        same = [row for row, stored in rows.items() if stored == asked]
        return same or [row for row, stored in rows.items() if not any(map(differ_in_marks, asked, stored))]

    def _name_conflicts(self) -> None:
        hashes = self.hashes[self._by_hash]
        repeated = self._by_hash[1:][hashes[1:] == hashes[:-1]]
        found = {
            rows[0]: rows
            for row in repeated[:10_000].tolist()
            if len(rows := self.stored_rows(self.rows[row].question)) > 1
        }
        if found:
            first, second = (self.rows[row] for row in found[min(found)][:2])
            remark(
                f"{counted(len(found), 'question')} with different answers will get them offered, and none outright. "
                f"The first is {first.question[:80]!r}, in {first.source} and {second.source}."
            )
