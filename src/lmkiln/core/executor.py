"""The small protocol between the engine and the two things that can run a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from lmkiln.core.cache import KVCache
from lmkiln.core.spec import Spec
from lmkiln.errors import UserError

PRECISIONS = ("int8", "int4", "bf16", "f32")
MAX_LOGIT_ROWS = 128  # in one run
MOST_UNSURE = 12  # tokens of a chunk
CACHE_BLOCK = 64  # tokens; a cache of a multiple of this allocates no more than its capacity


class Chunk(NamedTuple):
    """The next tokens of one sequence."""

    inputs: Sequence[int] | np.ndarray  # token ids, or their embeddings (count, width)
    cache: KVCache | None  # None if this is the whole sequence
    outputs: int = 1  # how many of the last positions to return
    unsure: int = 0  # how many of the last tokens may be taken back, which is then cheap where the executor can
    second: int = 0  # where the second text of a pair starts, if it is one
    top: int = 0  # if set, only so many of each output's largest logits are needed. The rest need only be lower


class Executor(Protocol):
    """One thread at a time may use it."""

    spec: Spec
    max_rows: int  # tokens in one run, over all chunks
    # What one more token costs, as a share of a step for one. Infinite if it could change another's rounding.
    extra_token_cost: float

    def new_cache(self, capacity: int) -> KVCache: ...

    def cache_bytes(self, capacity: int) -> int:
        """What `new_cache` would take."""

    def release_memory(self) -> None:
        """Give back what caches that are gone have left allocated."""

    def embeddings(self, tokens: Sequence[int]) -> np.ndarray: ...

    def run(self, chunks: Sequence[Chunk], hidden: bool = False) -> np.ndarray:
        """Float32 logits, or final states if `hidden`: a row for each output, valid until the next run."""


def check_chunk(spec: Spec, chunk: Chunk, whole: bool = True) -> None:
    """Refuse what would index out of bounds. Unless `whole`, only the ids are checked."""
    inputs, cache, outputs, unsure, second, _ = chunk
    count, start = len(inputs), 0 if cache is None else cache.length
    if isinstance(inputs, np.ndarray):
        if inputs.shape[1:] != (spec.width,):
            raise UserError(f"Embeddings must have the shape (count, {spec.width}), not {inputs.shape}.")
    elif count and (min(inputs) < 0 or max(inputs) >= spec.vocab_size):
        wrong = next(token for token in inputs if not 0 <= token < spec.vocab_size)
        raise UserError(f"The token id {wrong} is outside this model's vocabulary, 0 to {spec.vocab_size - 1}.")
    if not whole:
        return
    if not count or not 0 <= outputs <= count or start < 0 or not 0 <= unsure <= min(count, MOST_UNSURE) or second < 0:
        raise UserError(f"Cannot give {outputs} outputs for {count} tokens at position {start}.")
    room = spec.context if cache is None else min(spec.context, cache.capacity)
    if start + count > room:
        raise UserError(f"{start + count} tokens do not fit a context of {room}.")
    if start and not spec.causal:
        raise UserError("A model that is not causal must read each text at once.")
