"""One vector for each text, the same whatever other texts are read with it."""

from collections.abc import Iterator, Sequence

import numpy as np

from lmkiln.engine.reading import read, runs_that_fit
from lmkiln.engine.scheduler import Scheduler
from lmkiln.executor import Chunk


def _pooled(states: np.ndarray, lengths: Sequence[int], mode: str) -> np.ndarray:
    ends = np.cumsum(lengths)
    if mode in ("first", "last"):
        return np.asarray(states[ends - (lengths if mode == "first" else 1)])
    reduce = np.maximum.reduce if mode == "max" else np.add.reduce
    pooled = np.stack([reduce(states[end - length : end]) for end, length in zip(ends.tolist(), lengths, strict=True)])
    return pooled if mode == "max" else pooled / np.array(lengths, np.float32)[:, None]


def embed(scheduler: Scheduler, texts: Sequence[Sequence[int]], mode: str) -> Iterator[np.ndarray]:
    """Vectors for the texts in order, some at a time. Nothing is padded."""
    for start, end in runs_that_fit([(len(text),) for text in texts], (scheduler.max_rows,)):
        some, lengths = texts[start:end], [len(text) for text in texts[start:end]]
        if lengths[0] > scheduler.max_rows:
            vectors = _pooled(np.concatenate(list(read(scheduler, some[0], hidden=True))), lengths, mode)
        else:
            with scheduler.exclusive() as executor:
                vectors = _pooled(
                    executor.run([Chunk(text, None, len(text)) for text in some], hidden=True), lengths, mode
                )
        yield vectors
