"""A sheet of questions and answers that can be asked."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np

from lmkiln.errors import UserError
from lmkiln.match.accents import Accents
from lmkiln.match.index import lexical_index, question_vectors
from lmkiln.match.watching import Watched
from lmkiln.model import Model
from lmkiln.readers.layouts.answered import read_answered
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.sources import Paths, Source
from lmkiln.readers.spelling import folded

DEFAULT_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MOST_QUERY_CHARACTERS = 20_000
# Chosen with bench/matching.py, on a sheet of 300 rows with model-written paraphrases and off-topic questions.
LEXICAL_WEIGHT = 0.3
THRESHOLD, LEXICAL_THRESHOLD = 0.48, 0.3

# No two are about the same thing, so the cosines between them show what "unrelated" looks like to an embedder.
_UNRELATED = (
    "How do volcanoes form?",
    "My knee hurts when I run.",
    "What is a good recipe for lentil soup?",
    "The train to the coast leaves at noon.",
    "Who won the chess tournament?",
    "Please water the plants on Friday.",
    "Why is my printer so slow?",
    "She plays the violin in an orchestra.",
)


@dataclass(frozen=True)
class Match:
    question: str
    answer: str
    score: float  # 1 for the same question, about 0 for an unrelated one


@dataclass(frozen=True)
class Matches:
    query: str
    matched: bool  # whether the best one is good enough to answer with
    matches: list[Match]


class _Sheet:
    """One version of the files."""

    def __init__(self, source: Source, embedder: Model | None) -> None:
        rows = dict.fromkeys(row[:2] for row in read_answered(source))
        self.questions, self.answers = ([row[side] for row in rows] for side in (0, 1))
        keys = [folded(question) for question in self.questions]
        self.rows_by_key: dict[str, list[int]] = {}
        for row, key in enumerate(keys):
            self.rows_by_key.setdefault(key, []).append(row)
        self.lexical = lexical_index(keys)
        if embedder is not None:
            paths = [str(path.resolve()) for path in source.paths]
            self.vectors = question_vectors(embedder, [_composed(question) for question in self.questions], paths)
            self.accents = Accents(text for row in rows for text in row)


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


class Faq:
    """Made by `lmkiln.load_faq`. It follows edits to its files, and several threads may use it."""

    def __init__(self, data: Paths, embedder: Model | None, reading: ReadOptions, threshold: float | None) -> None:
        self.embedder = embedder
        self.threshold = threshold if threshold is not None else THRESHOLD if embedder else LEXICAL_THRESHOLD
        self._reading = reading
        self._files = Watched(data, lambda paths: _Sheet(Source.find(paths, reading), embedder))
        if embedder is not None:
            asked, stored = (embedder.embed(_UNRELATED, True, prompt_name=name) for name in ("query", "document"))
            self._floor = float(np.clip((asked @ stored.T)[np.triu_indices(len(asked), 1)].mean(), 0, 0.99))

    @property
    def problem(self) -> str | None:
        """Why the files as they are now cannot be used, if so. Their last good version then still answers."""
        self._files.current()
        return self._files.problem

    def __len__(self) -> int:
        return len(self._files.current().questions)

    @overload
    def match(self, query: str, top: int = 3) -> Matches: ...  # type: ignore[overload-overlap]

    @overload
    def match(self, query: Sequence[str], top: int = 3) -> list[Matches]: ...

    def match(self, query: str | Sequence[str], top: int = 3) -> Matches | list[Matches]:
        """The `top` closest stored questions, best first, for a question or for each of a list."""
        queries, sheet = [query] if isinstance(query, str) else list(query), self._files.current()
        if top < 1:
            raise UserError(f"top must be 1 or more, not {top}.")
        if any(not isinstance(each, str) or len(each) > MOST_QUERY_CHARACTERS for each in queries):
            raise UserError(f"A question must be text of at most {MOST_QUERY_CHARACTERS:,} characters.")
        results = []
        for start in range(0, len(queries), 256):
            some = queries[start : start + 256]
            meanings = self._meanings(sheet, some)
            results += [self._best(sheet, each, meaning, top) for each, meaning in zip(some, meanings, strict=True)]
        return results[0] if isinstance(query, str) else results

    def _meanings(self, sheet: _Sheet, queries: Sequence[str]) -> Sequence[np.ndarray | None]:
        if self.embedder is None:
            return [None] * len(queries)
        restored = [sheet.accents.restore(_composed(each)) for each in queries]
        vectors = self.embedder.embed(restored, normalize=True, prompt_name="query")
        return list((vectors @ sheet.vectors.T - self._floor) / (1 - self._floor))

    def _best(self, sheet: _Sheet, query: str, meaning: np.ndarray | None, top: int) -> Matches:
        key = folded(query)
        scores = sheet.lexical.scores(key, len(sheet.questions))
        if meaning is not None:
            scores = LEXICAL_WEIGHT * scores + (1 - LEXICAL_WEIGHT) * meaning
        ranks = scores.clip(max=0.9999)
        # A stored question, however it is typed, finds itself. Among those that fold alike, the nearest spelling wins.
        for row in sheet.rows_by_key.get(key, ()) if key else ():
            ranks[row] = 1 + (
                _composed(sheet.questions[row]).casefold().strip("?？ ") == _composed(query).casefold().strip("?？ ")
            )
        rows = np.argpartition(-ranks, min(top, len(ranks)) - 1)[:top]
        best = sorted(rows.tolist(), key=lambda row: (-ranks[row], row))
        matches = [
            Match(sheet.questions[row], sheet.answers[row], round(min(1.0, float(ranks[row])), 4)) for row in best
        ]
        return Matches(query, bool(key) and matches[0].score >= self.threshold, matches)

    def accuracy(self, data: Paths) -> dict[str, float]:
        """For a sheet of other questions with the right answers: how often the best match has that answer."""
        asked = read_answered(Source.find(data, self._reading))
        results = self.match([row.question for row in asked], top=1)
        right = [result.matches[0].answer == row.answer for result, row in zip(results, asked, strict=True)]
        matched = [result.matched for result in results]
        return {"accuracy": float(np.mean(right)), "matched": float(np.mean(matched)), "queries": len(results)}
