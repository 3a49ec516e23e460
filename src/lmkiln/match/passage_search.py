"""How likely each passage of some documents is to answer a question."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from lmkiln.core.encoders import is_english
from lmkiln.match import weights
from lmkiln.match.accents import Accents
from lmkiln.match.calibration import leads, sigmoid
from lmkiln.match.embedders import Embedder
from lmkiln.match.index import inverted_index, stored_vectors
from lmkiln.match.lexical import word_pairs, word_stems
from lmkiln.match.results import Candidate, Match
from lmkiln.match.wording import search_key
from lmkiln.readers.records import Passage

_WINDOW_BYTES = 200  # at least. A sentence or two match a question better than the mean of a whole passage does
_SENTENCE = re.compile(r".+?(?:[.!?؟।](?=\s)|[。！？]|\n|$)\s*", re.DOTALL)
_LONGEST_HEADING = 100  # characters of the innermost headings, which go before each window
_OPENING = 70  # characters that name a passage with no heading
_RIVALS = 50
_SUREST = 0.99


class Passages:
    def __init__(self, records: Sequence[Passage]) -> None:
        """Of passages that are the same under the same heading, the first stands for all."""
        self.rows = list({(each.text, each.heading): each for each in reversed(records)}.values())[::-1]
        keys = [search_key(f"{each.heading} {each.text}") for each in self.rows]
        self.is_english = is_english([each.text for each in self.rows])
        self.indexes = {split: inverted_index(keys, split, bm25=True) for split in (word_stems, word_pairs)}

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def accents(self) -> Accents:
        return Accents(each.text for each in self.rows[:2000])

    def match(self, row: int, score: float) -> Match:
        text, source, heading = self.rows[row]
        return Match(
            heading.rpartition(" > ")[2] or " ".join(text[:_OPENING].split()) + ("..." if len(text) > _OPENING else ""),
            text,
            round(score, 4),
            source,
        )


def _windows(passage: Passage) -> Iterator[str]:
    heading = f"{passage.heading[-_LONGEST_HEADING:]}: " if passage.heading else ""
    window, left = "", len(passage.text)
    for sentence in _SENTENCE.findall(passage.text):
        window, left = window + sentence, left - len(sentence)
        if not left or (len(window.encode(errors="replace")) >= _WINDOW_BYTES and left > _WINDOW_BYTES // 4):
            yield heading + window.strip()
            window = ""


class PassageSearch:
    def __init__(self, passages: Passages, embedder: Embedder | None, owner: object) -> None:
        self.passages, self.embedder = passages, embedder
        self.weights = weights.PASSAGES if embedder else weights.PASSAGES_BY_SPELLING
        if embedder:
            windows = [list(_windows(each)) for each in passages.rows]
            self._vectors = stored_vectors(embedder, [text for each in windows for text in each], (owner, "passages"))
            self._starts = np.cumsum([0, *map(len, windows[:-1])])
            self._lengths = np.linalg.norm(np.add.reduceat(self._vectors, self._starts), axis=1).clip(min=1e-6)

    def features(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each question, (passages, features) to rank by, and the share of its words that each passage has."""
        spelt = (
            texts if self.passages.is_english or not self.embedder else list(map(self.passages.accents.restore, texts))
        )
        cosines = self.embedder.asked(spelt) @ self._vectors.T if self.embedder else None
        for number, key in enumerate(map(search_key, texts)):
            columns, shares = [], []
            for split, index in self.passages.indexes.items():
                scores, whole = index.bm25(split([key]), len(self.passages))
                # A long question gains more from its words, but not in proportion.
                columns.append(scores / np.sqrt(whole + 1))
                shares.append(scores / (whole + 1))
            if self.embedder and cosines is not None:
                best, summed = (each.reduceat(cosines[number], self._starts) for each in (np.maximum, np.add))
                columns += [self.embedder.scaled(best), self.embedder.scaled(summed / self._lengths)]
            yield np.stack(columns, axis=1), shares[0]

    def rank(self, features: np.ndarray, shares: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The best rows, their leads, and the evidence for the first, in the order of `weights.Weights.confidence`."""
        scores, count = features @ self.weights.ranking, max(top, _RIVALS)
        rows = np.argpartition(-scores, count)[:count] if len(scores) > count else np.arange(len(scores))
        rows = rows[np.lexsort((rows, -scores[rows]))]
        ahead = leads(scores[rows], self.weights.no_answer)
        return rows, ahead, np.array([1, ahead[0], min(1.0, shares[rows[0]]), *features[rows[0], 2:3]])

    def candidates(self, texts: Sequence[str], top: int) -> list[list[Candidate]]:
        found = []
        for features, shares in self.features(texts):
            rows, ahead, evidence = self.rank(features, shares, top)
            chances = sigmoid(evidence @ self.weights.confidence + self.weights.confidence[1] * (ahead - ahead[0]))
            chances = np.minimum(chances / max(1.0, chances.sum()), _SUREST)
            found.append(
                [
                    Candidate(self.passages.match(*each))
                    for each in zip(rows[:top].tolist(), chances.tolist(), strict=False)
                ]
            )
        return found
