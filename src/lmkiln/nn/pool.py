"""The KV caches of many sequences, in one tensor a layer, so that every step has fixed shapes and addresses."""

from itertools import accumulate
from math import ceil
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from lmkiln.core.blocks import AttentionSpec, ConvSpec, Mixer
from lmkiln.core.cache import KVCache
from lmkiln.core.spec import Spec
from lmkiln.nn.cache import keeping_all_keys

_GROWTH = 1.25  # the most that a pool allocates for each slot in use. Each growth copies the pool


Carried = dict[int, tuple[Tensor, ...]]  # see `KeyValueStore`


class PooledCache(KVCache):
    """One sequence's part of a pool, and what it carries besides. The part is free again once nothing refers to it."""

    def __init__(self, pool: "Pool", start: int, capacity: int) -> None:
        super().__init__(capacity, pool.cache_bytes(capacity), pool.carried_bytes > 0)
        self.pool, self.start = pool, start
        self.carried: Carried = {}

    def _copy_keys(self, other: "PooledCache", length: int) -> None:
        for states in self.pool.states.values():
            states[:, self.start : self.start + length] = states[:, other.start : other.start + length].clone()

    def _state(self, copied: bool) -> tuple[Any, int]:
        return self.carried, self.pool.carried_bytes

    def _restore(self, state: Any) -> None:
        self.carried = state


def _carried_values(mixer: Mixer) -> int:
    if isinstance(mixer, AttentionSpec):
        return 2 * mixer.kv_heads * mixer.head_size * mixer.window
    if isinstance(mixer, ConvSpec):
        return mixer.channels * mixer.taps
    return sum(mixer.in_widths[:3]) * mixer.taps + mixer.heads * mixer.key_size * mixer.value_size


class Pool:
    """`states` has (2, slots, kv_heads, head_size) for each layer that keeps all keys. Padding rows write to slot 0."""

    def __init__(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> None:
        self.states = {
            layer: torch.zeros(2, 1, each.kv_heads, each.head_size, device=device, dtype=dtype)
            for layer, each in keeping_all_keys(spec).items()
        }
        self._slots = 1
        self._bytes_per_token = ceil(_GROWTH * self.nbytes)  # with its share of the room to grow in
        others = (block.mixer for layer, block in enumerate(spec.blocks) if layer not in self.states)
        self.carried_bytes = 4 * sum(map(_carried_values, others))
        self._taken: WeakSet[PooledCache] = WeakSet()

    def cache_bytes(self, capacity: int) -> int:
        return capacity * self._bytes_per_token + self.carried_bytes

    @property
    def nbytes(self) -> int:
        return sum(states.nbytes for states in self.states.values())

    def _in_order(self) -> list[PooledCache]:
        return sorted(self._taken, key=lambda cache: cache.start)

    def take(self, capacity: int) -> PooledCache:
        start = 1
        for other in self._in_order():
            if other.start - start >= capacity:
                break
            start = other.start + other.capacity
        if start + capacity > self._slots:
            start = self._compact(capacity)
        self._taken.add(cache := PooledCache(self, start, capacity))
        return cache

    def shrink(self) -> None:
        """Give back the memory of a burst of sequences that is over."""
        if self._slots > 1 + _GROWTH * sum(cache.capacity for cache in self._taken):
            self._compact(0)

    def _compact(self, extra: int) -> int:
        """Move the sequences side by side in new tensors, and return where `extra` more slots begin."""
        caches = self._in_order()
        starts = list(accumulate((cache.capacity for cache in caches), initial=1))
        slots = 1 + int(_GROWTH * (starts[-1] - 1 + extra)) if extra else starts[-1]
        moved = {layer: states.new_zeros(2, slots, *states.shape[2:]) for layer, states in self.states.items()}
        for new, old in zip(moved.values(), self.states.values(), strict=True):
            for cache, start in zip(caches, starts, strict=False):
                new[:, start : start + cache.length] = old[:, cache.start : cache.start + cache.length]
        self.states, self._slots = moved, slots
        for cache, start in zip(caches, starts, strict=False):
            cache.start = start
        return starts[-1]


class PoolView:
    """The model's view of a pool for one run: sequences at `starts` with `lengths` tokens, each read to `span`."""

    def __init__(
        self, states: dict[int, Tensor], starts: Tensor, lengths: Tensor, count: int, span: int, carried: Carried
    ) -> None:
        self.carried = carried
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
