"""Runs of the model that write nothing: logits, final states and scores for tokens that are given."""

from collections.abc import Iterator, Sequence

import numpy as np

from lmkiln.engine.request import log_softmax
from lmkiln.engine.scheduler import Scheduler
from lmkiln.executor import MAX_LOGIT_ROWS, Chunk


def read(
    scheduler: Scheduler, tokens: Sequence[int], first: int = 0, hidden: bool = False
) -> Iterator[np.ndarray]:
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
        for some in np.array_split(
            rows, 1 + logits.size // (1 << 17)
        ):  # a few rows at a time stay in the cache
            total -= log_softmax(logits[some])[np.arange(len(some)), tokens[position + 1 + some]].sum(
                dtype=np.float64
            )
        position += len(logits)
    return float(total)
