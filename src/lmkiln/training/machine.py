"""What the device can do, as far as planning needs to know."""

import time
from dataclasses import dataclass
from math import log2

import torch
from pydantic import PositiveFloat, PositiveInt

from lmkiln.nn.devices import DTYPES, cpu_threads
from lmkiln.system.hardware import usable_memory
from lmkiln.training.distributed import World


@dataclass(frozen=True)
class Machine:
    device: str
    precision: str
    threads: PositiveInt
    ranks: PositiveInt  # processes
    memory: int
    peak_flops: PositiveFloat | None  # of one process; None when no setting may depend on a timing


def describe(device: torch.device, precision: str, threads: int, world: World, timed: bool) -> Machine:
    memory = usable_memory() // world.local_count
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    peak = _peak_flops(device, precision, threads) if timed else None
    return Machine(device.type, precision, threads, world.count, memory, peak)


def _peak_flops(device: torch.device, precision: str, threads: int) -> float:
    """The best of some matrix products, rounded to a half octave so that noise seldom changes a plan.

    On a CPU one thread is timed: another process may be compiling kernels on the other cores just now.
    """
    size, cores = (384, threads) if device.type == "cpu" else (4096, 1)
    matrix = torch.full((size, size), 0.01, device=device, dtype=DTYPES[precision])
    best = float("inf")
    with cpu_threads(1):
        for _ in range(20):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            best = min(best, time.perf_counter() - start)
    return float(cores * 2 ** (round(2 * log2(2 * size**3 / best)) / 2))
