"""Runs of the model that write nothing: logits, final states and scores for tokens that are given."""

import operator
from collections.abc import Iterator, Sequence

import numpy as np

from lmkiln.engine.request import log_softmax
from lmkiln.engine.scheduler import Scheduler
from lmkiln.executor import MAX_LOGIT_ROWS, Chunk


def read(scheduler: Scheduler, tokens: Sequence[int], first: int = 0, hidden: bool = False) -> Iterator[np.ndarray]:
    """The outputs at positions from `first` on, some rows at a time. Others may use the model in between."""
    with scheduler.exclusive() as executor:
        cache = executor.new_cache(len(tokens))
    start = 0
    while start < len(tokens):
        end = min(len(tokens), start + executor.max_rows)
        if not hidden:
            end = min(end, max(start, first) + MAX_LOGIT_ROWS)
        with scheduler.exclusive():
            chunk = Chunk(tokens[start:end], cache, max(0, end - max(start, first)))
            outputs = executor.run([chunk], hidden).copy()
        yield outputs
        start = end


def negative_log_likelihood(scheduler: Scheduler, tokens: np.ndarray, counted: np.ndarray) -> float:
    """Summed over those of `tokens[1:]` that are `counted`."""
    total, position = 0.0, int(counted.argmax())
    for logits in read(scheduler, tokens[:-1].tolist(), first=position) if counted.any() else ():
        rows = np.flatnonzero(counted[position : position + len(logits)])
        for some in np.array_split(rows, 1 + logits.size // (1 << 17)):  # a few rows at a time stay in the cache
            total -= log_softmax(logits[some])[np.arange(len(some)), tokens[position + 1 + some]].sum(dtype=np.float64)
        position += len(logits)
    return float(total)


def score_endings(scheduler: Scheduler, texts: Sequence[tuple[list[int], int]]) -> Iterator[tuple[float, bool]]:
    """For tokens and a count: the log probability of the last `count`, and whether each was the likeliest.

    Short texts share a run.
    """

    def scored(logits: np.ndarray, tokens: list[int]) -> tuple[float, bool]:
        ending = tokens[len(tokens) - len(logits) :]
        logprob = sum(float(log_softmax(row)[token]) for row, token in zip(logits, ending, strict=True))
        return logprob, logits.argmax(axis=1).tolist() == ending

    sizes = [(len(tokens) - 1, count) for tokens, count in texts]
    for start, end in runs_that_fit(sizes, (scheduler.max_rows, MAX_LOGIT_ROWS)):
        (tokens, count), some = texts[start], texts[start:end]
        if len(some) == 1:
            yield scored(np.concatenate(list(read(scheduler, tokens[:-1], len(tokens) - 1 - count))), tokens)
            continue
        with scheduler.exclusive() as executor:
            logits = executor.run([Chunk(tokens[:-1], None, count) for tokens, count in some]).copy()
        parts = np.split(logits, np.cumsum([count for _, count in some])[:-1])
        yield from (scored(part, tokens) for part, (tokens, _) in zip(parts, some, strict=True))


def runs_that_fit(sizes: Sequence[tuple[int, ...]], limits: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The bounds of runs of items whose sizes sum to within the limits. One that is too large stands alone."""
    start, room = 0, limits
    for index, size in enumerate(sizes):
        if index > start and any(map(operator.gt, size, room)):
            yield start, index
            start, room = index, limits
        room = tuple(map(operator.sub, room, size))
    if sizes:
        yield start, len(sizes)
