"""Likeness of spelling: TF-IDF over runs of characters, without case, diacritics or punctuation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LONGEST_RUN = 5  # characters; about a word's stem
_FIRST_IDEOGRAPH = 0x2E80  # from here on, one character is about a word
_TEXT_BITS = np.uint64(24)  # a key holds a run's hash above the number of its text
_BLOCK_TEXTS = 5000  # hashed at a time, which bounds the temporary arrays


def _runs(texts: Sequence[str], first_number: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Sorted keys for the distinct runs of each folded text, and how often each occurs in it."""
    joined = "".join(f" {text} " for text in texts)
    codes = np.frombuffer(joined.encode("utf-32-le", "replace"), np.uint32).astype(np.uint64)
    numbers = np.repeat(np.arange(len(texts), dtype=np.uint64) + first_number, [len(text) + 2 for text in texts])
    hashes, keys = np.zeros_like(codes), []
    for length in range(1, min(_LONGEST_RUN, len(codes)) + 1):
        count = len(codes) - length + 1
        hashes = (hashes[:count] + codes[length - 1 :]) * np.uint64(0x9E3779B97F4A7C15)
        wide = codes[:count] >= _FIRST_IDEOGRAPH
        wanted = (numbers[:count] == numbers[length - 1 :]) & (wide if length == 1 else ~wide | (length <= 2))
        keys.append(hashes[wanted] >> _TEXT_BITS << _TEXT_BITS | numbers[:count][wanted])
    distinct, counts = np.unique(np.concatenate(keys), return_counts=True)
    return distinct, counts.astype(np.float32)


class LexicalIndex(NamedTuple):
    """For each distinct run, the texts that have it and its weight in each."""

    runs: np.ndarray
    starts: np.ndarray  # (runs + 1,) into the next two
    texts: np.ndarray
    weights: np.ndarray

    @classmethod
    def build(cls, texts: Sequence[str]) -> "LexicalIndex":
        parts = [_runs(texts[at : at + _BLOCK_TEXTS], at) for at in range(0, len(texts), _BLOCK_TEXTS)]
        keys, counts = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(keys, kind="stable")  # merges the sorted parts
        keys, counts = keys[order], counts[order]
        numbers, hashes = (keys & (1 << _TEXT_BITS) - 1).astype(np.int32), keys >> _TEXT_BITS
        starts = np.flatnonzero(np.r_[True, hashes[1:] != hashes[:-1], True])
        spread = np.diff(starts)
        weights = (1 + np.log(counts)) * np.repeat(_rarity(spread, len(texts)), spread)
        weights /= np.sqrt(np.bincount(numbers, weights**2))[numbers]
        return cls(hashes[starts[:-1]], starts, numbers, weights)

    def scores(self, query: str, count: int) -> np.ndarray:
        """The cosine between a folded query and each of the `count` texts. Runs that no text has count against it."""
        keys, repeats = _runs([query])
        places = np.searchsorted(self.runs, keys >> _TEXT_BITS).clip(max=len(self.runs) - 1)
        starts = self.starts[places]
        ends = np.where(self.runs[places] == keys >> _TEXT_BITS, self.starts[places + 1], starts)
        weights = (1 + np.log(repeats)) * _rarity(ends - starts, count)
        scores = np.zeros(count, np.float32)
        for start, end, weight in zip(starts.tolist(), ends.tolist(), weights / np.linalg.norm(weights), strict=True):
            if end > start:
                np.add.at(scores, self.texts[start:end], self.weights[start:end] * weight)
        return scores


def _rarity(spread: np.ndarray, count: int) -> np.ndarray:
    return np.asarray(1 + np.log((1 + count) / (1 + spread)), np.float32)
