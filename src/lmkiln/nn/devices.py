"""Which device and number format torch should use."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch

from lmkiln.errors import UserError
from lmkiln.system.hardware import check_device, has_nvidia_driver

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
_CUDA_ADVICE = (
    "An NVIDIA driver is present, but this torch was built without CUDA. To use the GPU, run "
    "`pip uninstall torch` and install a CUDA build as pytorch.org/get-started shows."
)


def resolve_device(name: str) -> torch.device:
    lacks_cuda_build = has_nvidia_driver() and torch.version.cuda is None
    if check_device(name) == "auto":
        if lacks_cuda_build:
            log.warning(_CUDA_ADVICE)
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UserError(_CUDA_ADVICE if lacks_cuda_build else f"There is no device {name} here. Use --device cpu.")
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise UserError("There is no mps device here. Use --device cpu.")
    return device


def fast_precision(device: torch.device) -> str:
    """16 bits where the hardware multiplies them natively. Emulated, they are slower than float32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "f16"
    if device.type == "cpu":
        from lmkiln.jit.target import current_target

        return "bf16" if "avx512bf16" in current_target().features else "f32"
    return "f32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "f32" else torch.autocast(device.type, DTYPES[precision])


def compiled(function: Function, device: torch.device) -> Function:
    """Fused by torch.compile for each shape that comes, and on CUDA also captured as a graph."""
    mode = "reduce-overhead" if device.type == "cuda" else "default"
    return cast(Function, torch.compile(function, dynamic=False, mode=mode))


@contextmanager
def cpu_threads(count: int) -> Iterator[None]:
    """Run torch on this many threads, and leave it as the user's program had it."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search(
            "out of memory|can't allocate|not enough memory", str(error)
        ):
            raise
        raise UserError(f"The device ran out of memory. {advice}") from error
