"""The log probabilities of a sequence's tokens, with the likeliest alternatives to each."""

from array import array
from collections.abc import Iterator
from math import nan
from typing import NamedTuple

import numpy as np

from lmkiln.engine.sampler import log_normalisers


class TokenScore(NamedTuple):
    """Natural logs of the model's own probabilities, before any sampling setting."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens at this place, best first


class Logprobs:
    """Kept in flat arrays, at 8 bytes an entry. As Python objects, a batch of long replies takes a gigabyte."""

    def __init__(self, alternatives: int) -> None:
        self._width = 1 + alternatives  # the token itself comes first
        self._tokens, self._values = array("i"), array("f")

    def __len__(self) -> int:
        return len(self._values) // self._width

    def add(self, token: int, logits: np.ndarray | None) -> None:
        """`logits` is None for a text's first token, which nothing predicts."""
        tokens, values = [token], [nan]
        if logits is not None:
            tokens += _likeliest(logits, self._width - 1).tolist()
            values = (logits[tokens] - log_normalisers(logits[None])).tolist()
        missing = self._width - len(tokens)
        self._tokens.extend(tokens + [-1] * missing)
        self._values.extend(values + [nan] * missing)  # last, since another thread takes the length from it

    def scores(self, start: int = 0, end: int | None = None) -> Iterator[TokenScore]:
        for row in range(start, len(self) if end is None else end):
            entries = slice(row * self._width, (row + 1) * self._width)
            own, *top = zip(self._tokens[entries], self._values[entries], strict=True)
            yield TokenScore(*own, [entry for entry in top if entry[0] >= 0])


def _likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    """The indices of the highest `count`, best first. Of equal ones, the lower index comes first."""
    count = min(count, len(logits))
    if count == 0:
        return np.empty(0, np.int64)
    # Each of `count` parts holds one value as high as the lowest of their maxima, so few need sorting.
    bound = logits[: len(logits) // count * count].reshape(count, -1).max(axis=1).min()
    candidates = np.flatnonzero(logits >= bound)
    return candidates[np.argsort(-logits[candidates], kind="stable")[:count]]
