"""The caches of many sequences in one tensor, so that a step over any of them has fixed shapes and addresses."""

from itertools import accumulate
from math import ceil
from weakref import WeakSet

import torch
from torch import Tensor

from lmkiln.spec import Spec

_GROWTH = 1.25  # the most that a pool allocates for each slot in use. Each growth copies the pool


class Stretch:
    """One sequence's part of a pool. It is free again once nothing refers to it."""

    def __init__(self, pool: "Pool", start: int, capacity: int) -> None:
        self.pool, self.start, self.capacity, self.length = pool, start, capacity, 0

    def filled(self) -> Tensor:
        return self.pool.states[:, :, self.start : self.start + self.length]

    def copy_from(self, other: "Stretch", length: int) -> None:
        self.pool.states[:, :, self.start : self.start + length] = other.filled()[:, :, :length].clone()
        self.length = length


class Pool:
    """`states` is (layers, 2, slots, kv_heads, head_size). The rows that pad a batch write to slot 0."""

    def __init__(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> None:
        self.states = torch.zeros(spec.layers, 2, 1, spec.kv_heads, spec.head_size, device=device, dtype=dtype)
        self._taken: WeakSet[Stretch] = WeakSet()

    @staticmethod
    def bytes_per_token(spec: Spec, dtype: torch.dtype) -> int:
        """With its share of the room to grow in."""
        return ceil(_GROWTH * 2 * spec.layers * spec.qkv_widths[1] * dtype.itemsize)

    def _in_order(self) -> list[Stretch]:
        return sorted(self._taken, key=lambda stretch: stretch.start)

    def take(self, capacity: int) -> Stretch:
        start = 1
        for other in self._in_order():
            if other.start - start >= capacity:
                break
            start = other.start + other.capacity
        if start + capacity > self.states.shape[2]:
            start = self._compact(capacity)
        self._taken.add(stretch := Stretch(self, start, capacity))
        return stretch

    def shrink(self) -> None:
        """Give back the memory of a burst of sequences that is over."""
        if self.states.shape[2] > 1 + _GROWTH * sum(stretch.capacity for stretch in self._taken):
            self._compact(0)

    def _compact(self, extra: int) -> int:
        """Move the sequences side by side in a new tensor, and return where `extra` more slots begin."""
        stretches, (layers, pair, _, *head) = self._in_order(), self.states.shape
        needed = extra + sum(stretch.capacity for stretch in stretches)
        states = self.states.new_zeros(layers, pair, 1 + int(_GROWTH * needed if extra else needed), *head)
        starts = list(accumulate((stretch.capacity for stretch in stretches), initial=1))
        for stretch, start in zip(stretches, starts, strict=False):
            states[:, :, start : start + stretch.length] = stretch.filled()
        self.states = states
        for stretch, start in zip(stretches, starts, strict=False):
            stretch.start = start
        return starts[-1]


class Step:
    """The model's view of a pool for one run: sequences at `starts` with `lengths` tokens, each read to `span`."""

    def __init__(self, states: Tensor, starts: Tensor, lengths: Tensor, count: int, span: int) -> None:
        self._states, self._slots = states, lengths[:, None] + torch.arange(count, device=states.device)
        self._written = starts[:, None] + self._slots
        # Past its end a sequence repeats its last token, which the mask hides. A neighbour's are never read.
        self._read = starts[:, None] + torch.arange(span, device=states.device).minimum(self._slots[:, -1:])

    def slots(self, count: int) -> Tensor:
        return self._slots

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        stored = self._states[layer]
        stored[:, self._written] = torch.stack([keys, values]).transpose(2, 3).to(stored.dtype)
        known = stored[:, self._read].transpose(2, 3)
        return known[0], known[1]

    def advance(self, count: int) -> None:
        """The lengths are the caller's."""
