"""What the machine can do at best: each limit is the higher of what torch and a loop of our own reach."""

import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch

from lmkiln.cpu.instructions import GROUP, INPUT_GROUP_BYTES, PANEL, group_bytes
from lmkiln.cpu.tile_kernels import TILE_ROWS, quantised_tile
from lmkiln.jit.abi import LANES, aligned_zeros
from lmkiln.jit.vector import floats, load, prefetch, total, view

_GROUPS = 8


@numba.njit(nogil=True)
def _read(address, count, rounds):
    values, sums = view(address, "f32"), floats(0.0)
    for _ in range(rounds):
        for index in range(0, count, 2 * LANES):
            prefetch(values, index + 1024)
            prefetch(values, index + 1024 + LANES)
            sums += load(values, index) + load(values, index + LANES)
    return total(sums)


@numba.njit(nogil=True)
def _multiply(address, rounds):
    out = view(address, "i8")
    panel = out + 4 * TILE_ROWS * PANEL
    for _ in range(rounds):
        quantised_tile(TILE_ROWS, 8, (out, panel, panel + 20_480, _GROUPS * INPUT_GROUP_BYTES, _GROUPS, panel, 0))


def _best_seconds(work):
    work()
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def bandwidth(size, threads):
    """Bytes a second, reading `size` bytes over and over as decoding does."""
    torch.set_num_threads(threads)
    parts, rounds = aligned_zeros((threads, size // threads // 128 * 32)), max(4, 1_000_000_000 // size)
    parts += 1
    with ThreadPoolExecutor(threads) as pool:
        ours = _best_seconds(lambda: list(pool.map(lambda part: _read(part.ctypes.data, len(part), rounds), parts)))
    tensor = torch.from_numpy(parts)
    return parts.nbytes * rounds / min(ours, _best_seconds(lambda: [tensor.sum() for _ in range(rounds)]))


def int8_peak(threads):
    """Operations a second."""
    torch.set_num_threads(threads)
    assert _GROUPS * group_bytes(8) < 20_480
    parts, rounds = aligned_zeros((threads, 32_768), np.uint8), 50_000
    with ThreadPoolExecutor(threads) as pool:
        seconds = _best_seconds(lambda: list(pool.map(lambda part: _multiply(part.ctypes.data, rounds), parts)))
    matrix = torch.ones(2048, 2048, dtype=torch.int8)
    theirs = 2 * 2048**3 / _best_seconds(lambda: torch._int_mm(matrix, matrix))
    return max(theirs, threads * rounds * 2 * TILE_ROWS * PANEL * _GROUPS * GROUP / seconds)
