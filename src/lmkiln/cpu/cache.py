"""A sequence's memory, as the kernels lay it out."""

import weakref
from math import prod
from typing import Any

import numpy as np

from lmkiln.core.blocks import AttentionSpec, ConvSpec, DeltaNetSpec
from lmkiln.core.cache import KVCache
from lmkiln.core.executor import MOST_UNSURE
from lmkiln.core.spec import Spec
from lmkiln.cpu.instructions import BLOCK, GROUP, STRIP, head_block_size
from lmkiln.cpu.places import head_places, unit_places
from lmkiln.jit.abi import LANES, aligned_zeros, round_up

_SPARE_BYTES = 96 << 20


def recent_rows(part: ConvSpec | DeltaNetSpec) -> int:
    return part.taps - 1 + MOST_UNSURE


def matrix_size(part: DeltaNetSpec) -> int:
    return round_up(part.key_size, LANES) * round_up(part.value_size, STRIP)


class SpareBlocks:
    """Memory of caches that are gone. Fresh pages would cost a batch of short replies up to a tenth of its time.

    Any thread may keep some at any moment, as the garbage collector does, so there is no lock.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[int, ...], list[np.ndarray]] = {}

    def take(self, shape: tuple[int, int]) -> np.ndarray:
        """With whatever it held: no kernel uses what lies past a sequence's end."""
        try:
            return self._kept[shape].pop()
        except LookupError:
            self._kept = {}  # other sizes are wanted now
            return aligned_zeros(shape, np.uint8)

    def keep(self, blocks: np.ndarray) -> None:
        held = sum(prod(shape) * len(each) for shape, each in self._kept.copy().items())
        if 0 < blocks.nbytes <= _SPARE_BYTES - held:
            self._kept.setdefault(blocks.shape, []).append(blocks)


class CacheLayout:
    """A cache has three parts: blocks for full attention, a ring of blocks for windows, and recurrent states."""

    def __init__(self, spec: Spec, value_bytes: int, max_rows: int) -> None:
        self.offsets: list[int] = []  # of each layer within its part, in values
        self.block_size = self.ring_block_size = self.state_size = self.window = 0
        for mixer in (block.mixer for block in spec.blocks):
            if not isinstance(mixer, AttentionSpec):
                self.offsets.append(self.state_size)
                self.state_size += recent_rows(mixer) * round_up(unit_places(mixer).size, GROUP)
                self.state_size += mixer.heads * matrix_size(mixer) if isinstance(mixer, DeltaNetSpec) else 0
                continue
            size = mixer.kv_heads * head_block_size(len(head_places(mixer)))
            if not spec.causal:  # a text is read at once, so each layer can use the room of the one before
                self.offsets.append(0)
                self.block_size = max(self.block_size, size)
            elif mixer.window:
                self.offsets.append(self.ring_block_size)
                self.ring_block_size, self.window = self.ring_block_size + size, max(self.window, mixer.window)
            else:
                self.offsets.append(self.block_size)
                self.block_size += size
        self._value_bytes, self.spare = value_bytes, SpareBlocks()
        # A step stores all of its rows before the first of them attends.
        self.ring_blocks = 1 - (1 - self.window - max_rows) // BLOCK

    def shapes(self, capacity: int, shared: bool = False) -> list[tuple[int, int]]:
        """Of the three parts, in bytes. A cache that is `shared` by whole sequences has no need to forget."""
        blocks = -(-capacity // BLOCK)
        return [
            (blocks, self.block_size * self._value_bytes),
            (blocks if shared else min(blocks, self.ring_blocks), self.ring_block_size * self._value_bytes),
            (not shared, 4 * self.state_size),
        ]

    def earliest(self, length: int, unsure: int) -> int:
        """How far a cache can go back, once a step has taken it to `length`."""
        if self.state_size:
            return length - unsure
        lost = -(-length // BLOCK) - self.ring_blocks
        return lost * BLOCK + self.window - 1 if self.window and lost > 0 else 0


class CpuKVCache(KVCache):
    def __init__(self, layout: CacheLayout, capacity: int, shared: bool = False) -> None:
        first, *others = layout.shapes(capacity, shared)
        parts = [layout.spare.take(first), *(aligned_zeros((int(count), size), np.uint8) for count, size in others)]
        weakref.finalize(self, layout.spare.keep, parts[0])
        self.layout, (self._blocks, self._ring, self._recurrent) = layout, parts
        wraps = bool(layout.window) and len(self._ring) < len(self._blocks)
        super().__init__(capacity, sum(part.nbytes for part in parts), wraps or bool(layout.state_size))
        ring_blocks = max(layout.ring_blocks, len(self._ring))
        self._words = np.array([self._blocks.ctypes.data, self._ring.ctypes.data, ring_blocks], np.int64)
        self.address, self.state_address = self._words.ctypes.data, self._recurrent.ctypes.data

    def _copy_keys(self, other: "CpuKVCache", length: int) -> None:
        count = -(-length // BLOCK)
        self._blocks[:count] = other._blocks[:count]

    def _state(self, copied: bool) -> tuple[Any, int]:
        parts = self._ring[: -(-self.length // BLOCK)], self._recurrent
        return [part.copy() if copied else part for part in parts], sum(part.nbytes for part in parts)

    def _restore(self, state: Any) -> None:
        for own, kept in zip((self._ring, self._recurrent), state, strict=True):
            own[: len(kept)] = kept[: len(own)]
