"""The KV caches of many sequences, in one tensor a layer, so that every step has fixed shapes and addresses."""

from itertools import accumulate
from math import ceil
from weakref import WeakSet

import torch
from torch import Tensor

from lmkiln.core.spec import Spec

_GROWTH = 1.25  # the most that a pool allocates for each slot in use. Each growth copies the pool


class PooledCache:
    """One sequence's part of a pool. It is free again once nothing refers to it."""

    def __init__(self, pool: "Pool", start: int, capacity: int) -> None:
        self.pool, self.start, self.capacity, self.length = pool, start, capacity, 0

    def trim(self, length: int) -> None:
        self.length = min(self.length, length)

    def copy_from(self, other: "PooledCache", length: int) -> None:
        for states in self.pool.states:
            states[:, self.start : self.start + length] = states[:, other.start : other.start + length].clone()
        self.length = length


class Pool:
    """`states` has (2, slots, kv_heads, head_size) for each layer. The rows that pad a batch write to slot 0."""

    def __init__(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> None:
        shapes = [(2, 1, block.mixer.kv_heads, block.mixer.head_size) for block in spec.blocks]
        self.states = [torch.zeros(shape, device=device, dtype=dtype) for shape in shapes]
        self.bytes_per_token = ceil(_GROWTH * self.nbytes)  # with its share of the room to grow in
        self._taken: WeakSet[PooledCache] = WeakSet()

    @property
    def nbytes(self) -> int:
        return sum(states.nbytes for states in self.states)

    def _in_order(self) -> list[PooledCache]:
        return sorted(self._taken, key=lambda cache: cache.start)

    def take(self, capacity: int) -> PooledCache:
        start = 1
        for other in self._in_order():
            if other.start - start >= capacity:
                break
            start = other.start + other.capacity
        if start + capacity > self.states[0].shape[1]:
            start = self._compact(capacity)
        self._taken.add(cache := PooledCache(self, start, capacity))
        return cache

    def shrink(self) -> None:
        """Give back the memory of a burst of sequences that is over."""
        if self.states[0].shape[1] > 1 + _GROWTH * sum(cache.capacity for cache in self._taken):
            self._compact(0)

    def _compact(self, extra: int) -> int:
        """Move the sequences side by side in new tensors, and return where `extra` more slots begin."""
        caches = self._in_order()
        starts = list(accumulate((cache.capacity for cache in caches), initial=1))
        slots = 1 + int(_GROWTH * (starts[-1] - 1 + extra)) if extra else starts[-1]
        moved = [states.new_zeros(2, slots, *states.shape[2:]) for states in self.states]
        for new, old in zip(moved, self.states, strict=True):
            for cache, start in zip(caches, starts, strict=False):
                new[:, start : start + cache.length] = old[:, cache.start : cache.start + cache.length]
        self.states = moved
        for cache, start in zip(caches, starts, strict=False):
            cache.start = start
        return starts[-1]


class PoolView:
    """The model's view of a pool for one run: sequences at `starts` with `lengths` tokens, each read to `span`."""

    def __init__(self, states: list[Tensor], starts: Tensor, lengths: Tensor, count: int, span: int) -> None:
        self._states, self._slots = states, lengths[:, None] + torch.arange(count, device=starts.device)
        self._written = starts[:, None] + self._slots
        # Past its end a sequence repeats its last token, which the mask hides. A neighbour's are never read.
        self._read = starts[:, None] + torch.arange(span, device=starts.device).minimum(self._slots[:, -1:])

    def slots(self, count: int) -> Tensor:
        return self._slots

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        stored = self._states[layer]
        stored[:, self._written] = torch.stack([keys, values]).transpose(2, 3).to(stored.dtype)
        known = stored[:, self._read].transpose(2, 3)
        return known[0], known[1]

    def advance(self, count: int) -> None:
        """The lengths are the caller's."""
