"""Takes texts through a model a matrix at a time, so that each can be rounded for what it will really read."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lmkiln.core.executor import Chunk

if TYPE_CHECKING:
    from lmkiln.cpu.executor import CpuExecutor


class Reading(NamedTuple):
    """For every token of the texts, padded as the matrix is packed.

    Each text's first token counts like any other. Attention rests on its huge activations, and a rounding that has not
    seen them raises perplexity by half.
    """

    inputs: np.ndarray
    onto: np.ndarray | None  # what the matrix's results are added to


def readings(executor: "CpuExecutor", texts: Sequence[Sequence[int]], names: Sequence[str]) -> Iterator[Reading]:
    """For these matrices, in the order that they run in. None is used before its reading has been taken."""
    together = executor.max_rows // max(map(len, texts))
    chunks = [Chunk(text, None, len(text)) for text in texts]
    batches = [chunks[start : start + together] for start in range(0, len(chunks), together)]
    ends = np.cumsum([sum(chunk.outputs for chunk in batch) for batch in batches]).tolist()
    saved: dict[int, np.ndarray] = {}  # by a buffer's identity, its rows for all tokens
    needed: list[np.ndarray] = []
    for piece in executor.pieces(names):
        saved = {id(each): np.empty((ends[-1], each.shape[1]), np.float32) for each in piece.kept} | saved
        for batch, start, end in zip(batches, [0, *ends], ends, strict=False):
            for buffer in needed:
                buffer[: end - start] = saved[id(buffer)][start:end]
            executor.run_piece(batch, piece)
            for buffer in piece.kept:
                saved[id(buffer)][start:end] = buffer[: end - start]
        needed = piece.kept
        yield Reading(saved[id(piece.inputs)], saved.get(id(piece.onto)))
