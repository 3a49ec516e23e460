"""Matching by spelling: TF-IDF over runs of characters for questions, and BM25 over words for passages."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import xxhash

_LONGEST_RUN = 5  # characters; about a word's stem
_FIRST_IDEOGRAPH = 0x2E80  # from here on, one character is about a word
_TEXT_BITS = np.uint64(24)  # a key holds a term's hash above the number of its text
_BLOCK_CHARACTERS = 200_000  # hashed at a time, which bounds the temporary arrays
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_SATURATION, _LENGTH_SHARE = 1.2, 0.75  # BM25's k1 and b, at their usual values
_STEM = 6  # characters of a word that count, which does for endings in most languages
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ud7af"  # scripts whose characters are taken one by one
_TERM = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")

Keys = tuple[np.ndarray, np.ndarray]  # sorted and distinct, with how often each occurs in its text
Splitter = Callable[[Sequence[str]], Keys]  # takes texts as `search_key` gives them


def _counted(hashes: np.ndarray, numbers: np.ndarray) -> Keys:
    distinct, counts = np.unique(hashes >> _TEXT_BITS << _TEXT_BITS | numbers, return_counts=True)
    return distinct, counts.astype(np.float32)


def character_runs(texts: Sequence[str]) -> Keys:
    joined = "".join(f" {text} " for text in texts)
    codes = np.frombuffer(joined.encode("utf-32-le", "replace"), np.uint32).astype(np.uint64)
    numbers = np.repeat(np.arange(len(texts), dtype=np.uint64), [len(text) + 2 for text in texts])
    hashes, kept, owners = np.zeros_like(codes), [], []
    for length in range(1, min(_LONGEST_RUN, len(codes)) + 1):
        count = len(codes) - length + 1
        hashes = (hashes[:count] + codes[length - 1 :]) * _MIXER
        wide = codes[:count] >= _FIRST_IDEOGRAPH
        wanted = (numbers[:count] == numbers[length - 1 :]) & (wide if length == 1 else ~wide | (length <= 2))
        kept.append(hashes[wanted])
        owners.append(numbers[:count][wanted])
    return _counted(np.concatenate(kept), np.concatenate(owners))


@lru_cache(maxsize=1 << 16)
def _stem_hash(word: str) -> int:
    return xxhash.xxh3_64_intdigest((word if word[-1].isdigit() else word[:_STEM]).encode(errors="replace"))


def _stems(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    split = [_TERM.findall(text) for text in texts]
    hashes = np.array([_stem_hash(word) for words in split for word in words], np.uint64)
    return hashes, np.repeat(np.arange(len(texts), dtype=np.uint64), list(map(len, split)))


def word_stems(texts: Sequence[str]) -> Keys:
    return _counted(*_stems(texts))


def word_pairs(texts: Sequence[str]) -> Keys:
    """Neighbours. In Chinese, Thai or Vietnamese, these are most of the words."""
    hashes, numbers = _stems(texts)
    within = numbers[:-1] == numbers[1:]
    return _counted((hashes[:-1] * _MIXER + hashes[1:])[within], numbers[:-1][within])


def _blocks(texts: Sequence[str], split: Splitter) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, int]]:
    """The terms of some texts, each with its text's number in the block and its count; then the block's first text."""
    blocks = np.cumsum([len(text) + 2 for text in texts]) // _BLOCK_CHARACTERS
    starts = [0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist()]
    for start, end in zip(starts, [*starts[1:], len(texts)], strict=True):
        keys, counts = split(texts[start:end])
        yield keys >> _TEXT_BITS, (keys & (1 << _TEXT_BITS) - 1).astype(np.int32), counts, start


def _run_starts(terms: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.r_[True, terms[1:] != terms[:-1]][: len(terms)])


class InvertedIndex(NamedTuple):
    """For each distinct term, the texts that have it and its weight in each."""

    terms: np.ndarray
    starts: np.ndarray  # (terms + 1,) into the next two
    texts: np.ndarray
    weights: np.ndarray

    @classmethod
    def build(cls, texts: Sequence[str], split: Splitter, bm25: bool = False) -> Self:
        """The first pass counts, so that the second can put each entry in its place with no copy of them all."""
        terms, spread, total = np.zeros(0, np.uint64), np.zeros(0, np.int64), 0.0
        waiting: list[tuple[np.ndarray, np.ndarray]] = []

        def merged() -> tuple[np.ndarray, np.ndarray]:
            found, counts = map(np.concatenate, zip((terms, spread), *waiting, strict=True))
            distinct, places = np.unique(found, return_inverse=True)
            waiting.clear()
            return distinct, np.bincount(places, counts, len(distinct)).astype(np.int64)

        for found, _, counts, _ in _blocks(texts, split):
            firsts = _run_starts(found)
            waiting.append((found[firsts], np.diff(firsts, append=len(found))))
            total += counts.sum()
            if sum(len(each) for each, _ in waiting) > len(terms):
                terms, spread = merged()
        terms, spread = merged()
        starts = np.concatenate([[0], np.cumsum(spread)])
        index, filled = (
            cls(terms, starts, np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)),
            starts.copy(),
        )
        for found, numbers, counts, first in _blocks(texts, split):
            firsts = _run_starts(found)
            places, lengths = np.searchsorted(terms, found[firsts]), np.diff(firsts, append=len(found))
            if bm25:
                relative = np.bincount(numbers, counts)[numbers] * len(texts) / total
                weights = counts * (_SATURATION + 1) / (counts + _SATURATION * (1 + _LENGTH_SHARE * (relative - 1)))
            else:
                weights = (1 + np.log(counts)) * np.repeat(_rarity(spread[places], len(texts)), lengths)
                weights /= np.sqrt(np.bincount(numbers, weights**2))[numbers]
            targets = np.repeat(filled[places] - firsts, lengths) + np.arange(len(found))
            index.texts[targets], index.weights[targets] = numbers + first, weights
            filled[places] += lengths
        return index

    def _ranges(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not len(self.terms):
            return np.zeros((2, len(keys)), np.int64)  # type: ignore[return-value]
        places = np.searchsorted(self.terms, keys >> _TEXT_BITS).clip(max=len(self.terms) - 1)
        starts = self.starts[places]
        return starts, np.where(self.terms[places] == keys >> _TEXT_BITS, self.starts[places + 1], starts)

    def _sums(self, starts: np.ndarray, ends: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
        scores = np.zeros(count, np.float32)
        for start, end, weight in zip(starts.tolist(), ends.tolist(), weights.astype(np.float32), strict=True):
            if end > start:
                np.add.at(scores, self.texts[start:end], self.weights[start:end] * weight)
        return scores

    def tf_idf(self, key: str, count: int) -> tuple[np.ndarray, np.ndarray]:
        """A text's runs of characters, and their weights as a unit vector, in an index of `count` texts."""
        keys, repeats = character_runs([key])
        starts, ends = self._ranges(keys)
        weights = (1 + np.log(repeats)) * _rarity(ends - starts, count)
        return keys, weights / np.linalg.norm(weights)

    def cosines(self, keys: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
        """With each text, for what `tf_idf` gave. A large index skips its commonest runs, which say little."""
        starts, ends = self._ranges(keys)
        return self._sums(starts, np.where(ends - starts > max(5000, count // 10), starts, ends), weights, count)

    def bm25(self, keys: Keys, count: int) -> tuple[np.ndarray, float]:
        """Each text's score, and that of a text of the usual length that has each of the query's terms once."""
        starts, ends = self._ranges(keys[0])
        rarity = np.log1p((count - (ends - starts) + 0.5) / (ends - starts + 0.5))
        return self._sums(starts, ends, rarity, count), float(rarity.sum())


def _rarity(spread: np.ndarray, count: int) -> np.ndarray:
    return np.asarray(1 + np.log((1 + count) / (1 + spread)), np.float32)


def gram_matrix(vectors: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The cosines between texts, for what `tf_idf` gave for each."""
    keys, weights = map(np.concatenate, zip(*vectors, strict=True))
    # Runs are hashed to a few thousand columns. With a sign each, those that collide add only a little noise.
    columns, signs = (keys >> np.uint64(52)).astype(np.intp), (keys >> np.uint64(51) & np.uint64(1)).astype(np.float32)
    rows = np.repeat(np.arange(len(vectors)) << 12, [len(each) for each, _ in vectors])
    dense = np.zeros(len(vectors) << 12, np.float32)
    np.add.at(dense, rows + columns, weights * (2 * signs - 1))
    matrix = dense.reshape(len(vectors), -1)
    return np.asarray(matrix @ matrix.T)
