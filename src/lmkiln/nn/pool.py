"""The caches of many sequences in one tensor, so that a step over any of them has fixed shapes and addresses."""

from weakref import WeakSet

import torch
from torch import Tensor

from lmkiln.spec import Spec


class Stretch:
    """One sequence's part of a pool. It is free again once nothing refers to it."""

    def __init__(self, pool: "Pool", start: int, capacity: int) -> None:
        self.pool, self.start, self.capacity, self.length = pool, start, capacity, 0

    def copy_from(self, other: "Stretch", length: int) -> None:
        states = self.pool.states
        states[:, :, self.start : self.start + length] = states[:, :, other.start : other.start + length].clone()
        self.length = length


class Pool:
    def __init__(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> None:
        # Slot 0 belongs to nobody: the rows that pad a batch write there.
        self.states = torch.zeros(spec.layers, 2, 1, spec.kv_heads, spec.head_size, device=device, dtype=dtype)
        self._taken: WeakSet[Stretch] = WeakSet()

    def take(self, capacity: int) -> Stretch:
        start = 1
        for other in sorted(self._taken, key=lambda stretch: stretch.start):
            if other.start - start >= capacity:
                break
            start = other.start + other.capacity
        if (lacking := start + capacity - self.states.shape[2]) > 0:
            self.states = torch.nn.functional.pad(self.states, (0, 0, 0, 0, 0, max(lacking, self.states.shape[2] // 2)))
        self._taken.add(stretch := Stretch(self, start, capacity))
        return stretch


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
