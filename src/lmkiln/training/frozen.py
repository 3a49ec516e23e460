"""Frozen matrices in int8, for LoRA on a CPU. They take half the time of bfloat16, and no float copy is kept."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from math import prod
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.core.weights import Weights
from lmkiln.cpu.instructions import GROUP, INPUT_GROUP_BYTES, PANEL, Frozen, group_bytes
from lmkiln.cpu.quantise import quantised_panels
from lmkiln.jit.abi import round_up
from lmkiln.jit.library import Library, library
from lmkiln.jit.target import current_target
from lmkiln.nn.fused import team
from lmkiln.system import storage

log = logging.getLogger(__name__)

_TASK_ROWS = 192  # whose quantised inputs stay in a core's cache while all the weights pass
_BLOCK_VALUES = 1 << 18  # packed at a time
_WIDEST_CACHED = 4096  # inputs; a wider row means fewer to a task


def frozen_library(precision: str) -> Library:
    return library("lmkiln.cpu.frozen_kernels", "bf16" if precision == "bf16" else "f32")


def _padded(x: Tensor, width: int) -> Tensor:
    return (x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))).contiguous()


class Int8Matrix:
    """(outputs, inputs), packed once as it is and once transposed."""

    def __init__(self, shape: tuple[int, ...], panels: Sequence[np.ndarray], precision: str) -> None:
        self.shape, self._panels, self._library = shape, panels, frozen_library(precision)
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def times(
        self, x: Tensor, back: bool = False, bias: Tensor | None = None, low_rank: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """x @ matrix.T, or going `back` x @ matrix, plus the bias and the product of `low_rank`."""
        width, depth = self.shape[::-1] if back else self.shape
        inputs, outputs, threads = round_up(depth, GROUP), round_up(width, PANEL), torch.get_num_threads()
        x, out = _padded(x.to(self.dtype), inputs), torch.empty(len(x), outputs, dtype=self.dtype)
        low, up = (low_rank[0].float().contiguous(), _padded(low_rank[1], outputs)) if low_rank else (None, None)
        most = max(48, _TASK_ROWS * min(inputs, _WIDEST_CACHED) // inputs)
        tasks = round_up(max(1, -(-len(x) // most)), threads)
        room = round_up(inputs + 8 * PANEL + most * (inputs // GROUP) * INPUT_GROUP_BYTES // 4, 16)
        bias, rank = None if bias is None else _padded(bias, outputs), 0 if up is None else len(up)
        scratch = torch.empty(threads, room)
        team.run(
            self._library,
            Frozen(len(x), x, inputs, self._panels[back], outputs, bias, low, up, rank, out, scratch, room),
            tasks,
        )
        return out if outputs == width else out[:, :width].contiguous()


def _packed_size(outputs: int, inputs: int) -> int:
    return -(-outputs // PANEL) * -(-inputs // GROUP) * group_bytes(8)


def _pack(matrix: np.ndarray) -> list[bytes]:
    parts = []
    for own in (matrix, matrix.T):
        height = round_up(_BLOCK_VALUES // own.shape[1] + 1, PANEL)
        for block in (own[start : start + height] for start in range(0, len(own), height)):
            padded = np.pad(np.ascontiguousarray(block), ((0, -len(block) % PANEL), (0, -block.shape[1] % GROUP)))
            parts.append(quantised_panels(padded, 8).tobytes())
    return parts


def int8_matrices(weights: Weights, names: Sequence[str], identity: str, precision: str) -> dict[str, Int8Matrix]:
    """Packed once for the weights of this identity, and mapped from the cache."""
    code = storage.source_code("cpu", "core", "formats", "training/frozen.py")
    path = storage.cache_path("weights", f"{storage.digest(identity, names, current_target().name, code)}.frozen")
    shapes = [weights.shapes[name] for name in names]
    if not storage.is_cached(path):
        if sum(map(prod, shapes)) > 5e7:
            log.info("Packing the frozen weights as int8. This is done once.")
        with storage.caching(path) as partial, partial.open("wb") as file, ThreadPoolExecutor(2) as pool:
            for parts in pool.map(lambda name: _pack(weights[name]), names):
                file.writelines(parts)
    sizes = [_packed_size(*each) for shape in shapes for each in (shape, shape[::-1])]
    panels = np.split(np.asarray(np.memmap(path, np.uint8, "r")), list(accumulate(sizes)))
    return {name: Int8Matrix(shapes[at], panels[2 * at : 2 * at + 2], precision) for at, name in enumerate(names)}
