"""Chooses a token from logits, or scores one, in compiled code and without sorting the vocabulary."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from lmkiln.core.sampling import Sampling
from lmkiln.engine.sampler.arguments import BUCKETS, Draw, Normalise
from lmkiln.errors import UserError
from lmkiln.jit.abi import aligned_zeros, encode, round_up
from lmkiln.jit.library import Library, library

_NOT_NUMBERS = "The model's output holds NaN or infinity. Its weights are damaged, or diverged."
_CHANGING = struct.Struct("5q")  # the fields of Draw up to `allowed`
_FLOAT32 = np.dtype(np.float32)


def _address(memory: Any) -> int:
    """Of writable memory. NumPy's own way takes five times as long, which shows in a small model's every token."""
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def sampler_library() -> Library:
    return library("lmkiln.engine.sampler.kernels")


def log_normalisers(logits: np.ndarray) -> np.ndarray:
    """(rows,): what to subtract from each row of float32 logits (rows, size) to get log probabilities."""
    if logits.dtype != np.float32 or logits.ndim != 2 or (logits.size and logits.strides[1] != 4):
        raise ValueError("The logits do not fit the kernel.")
    out = np.empty(len(logits), np.float32)
    sampler_library().kernel("normalise")(
        encode(Normalise(logits, len(logits), logits.strides[0] // 4, logits.shape[1], out))
    )
    if not np.isfinite(out).all():
        raise UserError(_NOT_NUMBERS)
    return out


class Workspace:
    """Room to sample from `size` logits, for one thread at a time."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.arrays = aligned_zeros((3, round_up(size, BUCKETS) + BUCKETS))
        self._library = sampler_library()

    def kernel(self) -> Callable[[int], int]:
        return self._library.kernel("draw")


class Sampler:
    """One reply's choices. They depend on its seed and its logits, and on nothing else."""

    def __init__(
        self,
        workspace: Workspace,
        settings: Sampling,
        seed: int,
        prompt: Iterable[int],
        logit_bias: Mapping[int, float] | None = None,
    ) -> None:
        self._workspace, self._settings, self._kernel = workspace, settings, workspace.kernel()
        self._seed, self._draws = seed % (1 << 63), 0
        self.greedy = settings.temperature == 0 or settings.top_k == 1
        self._penalises = bool(
            settings.repetition_penalty != 1 or settings.presence_penalty or settings.frequency_penalty
        )
        self._places: dict[int, int] = {}  # of each token so far, in the next two arrays
        self._seen = np.empty(workspace.size if self._penalises else 0, np.int32)
        self._penalties = np.zeros(len(self._seen), np.float32)
        self._written: set[int] = set()
        biases = logit_bias or {}
        # How many of the largest logits decide a draw, or 0 if any may.
        self.top = 0 if self._penalises or biases else 1 if self.greedy else max(0, settings.top_k)
        self._biased, self._biases = np.array(list(biases), np.int32), np.array(list(biases.values()), np.float32)
        adjustments = (self._seen, self._penalties, self._biased, self._biases, len(biases))
        filters = (settings.temperature, settings.top_k, settings.top_p, settings.min_p, settings.repetition_penalty)
        arguments = Draw._make((0, 0, 0, 0, 0, *adjustments, *filters, *workspace.arrays))  # each draw sets the zeros
        self._arguments = bytearray(encode(arguments))
        self._address = _address(self._arguments)
        for token in prompt if settings.repetition_penalty != 1 else ():
            if 0 <= token < workspace.size:
                self._place(token)

    def _place(self, token: int) -> int:
        place = self._places.get(token, len(self._places))
        self._seen[place], self._places[token] = token, place
        return place

    def draw(self, logits: np.ndarray, mask: np.ndarray | None = None) -> int:
        """An index into `logits`, a contiguous float32 vector no longer than the workspace.

        `mask` has a bit for each index that may be drawn, as `Constraint.mask` gives it.
        """
        if mask is not None and (mask.dtype != np.int32 or mask.strides != (4,) or 32 * len(mask) < len(logits)):
            raise ValueError("The mask does not fit the logits.")
        if logits.dtype is not _FLOAT32 or logits.strides != (4,) or not 0 < len(logits) <= self._workspace.size:
            raise ValueError("The logits do not fit the sampler.")
        noise = hash_to_bits(self._seed, self._draws + 1)
        allowed = 0 if mask is None else mask.ctypes.data
        _CHANGING.pack_into(self._arguments, 0, _address(logits), len(logits), noise, len(self._places), allowed)
        token = self._kernel(self._address)
        if token < 0:
            raise UserError(_NOT_NUMBERS)
        return token

    def draw_again(self, logits: np.ndarray, mask: np.ndarray) -> int:
        """After a draw that was not allowed. The same bits would favour that token's neighbours."""
        self._draws += 1 << 32
        return self.draw(logits, mask)

    def take(self, token: int) -> None:
        """Count a token as written, whether it was drawn or forced."""
        self._draws += 1
        if self._penalises:
            presence = 0.0 if token in self._written else self._settings.presence_penalty
            self._penalties[self._place(token)] += presence + self._settings.frequency_penalty
            self._written.add(token)


def hash_to_bits(seed: int, count: int) -> int:
    """53 random bits for this seed's draw number `count`."""
    return xxhash.xxh3_64_intdigest(count.to_bytes(8, "little"), seed) >> 11
