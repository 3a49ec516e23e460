"""How arguments reach a kernel: a NamedTuple, laid out as one 8-byte slot for each field.

A field is an `int`, a `float`, or one of the pointer types below, which takes a NumPy array,
a torch tensor, an address, or None.
"""

import struct
from functools import cache
from typing import Annotated, Any, TypeAlias, get_args, get_type_hints

import numpy as np

LANES = 16  # values in a vector, on every CPU: LLVM splits it over narrower registers

F32: TypeAlias = Annotated[Any, "f32"]
I32: TypeAlias = Annotated[Any, "i32"]
I64: TypeAlias = Annotated[Any, "i64"]
Bytes: TypeAlias = Annotated[Any, "i8"]
Real: TypeAlias = Annotated[Any, "real"]  # a float format that is chosen when the library is built
Vector: TypeAlias = Any  # LANES values in registers

# Activation functions, by their number in a kernel's arguments.
GELU, GELU_TANH, SILU, RELU2, IDENTITY = range(5)
GATED = 8  # added to one of those, it is applied to gates, which then multiply values
ACTIVATIONS = {"gelu": GELU, "gelu_tanh": GELU_TANH, "relu2": RELU2}
ACTIVATIONS |= {"swiglu": GATED + SILU, "geglu": GATED + GELU, "geglu_tanh": GATED + GELU_TANH}


@cache
def field_kinds(arguments: type) -> tuple[Any, ...]:
    """For each field: `int`, `float`, or the name of a pointer's element."""
    hints = get_type_hints(arguments, include_extras=True).values()
    return tuple(hint if hint in (int, float) else get_args(hint)[1] for hint in hints)


@cache
def _layout(arguments: type) -> struct.Struct:
    return struct.Struct("".join("d" if kind is float else "q" for kind in field_kinds(arguments)))


def _slot(value: Any) -> Any:
    if value is None:
        return 0
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return value.data_ptr() if hasattr(value, "data_ptr") else value


def encode(arguments: tuple[Any, ...]) -> bytes:
    """The slots of `arguments`. The caller keeps its arrays alive while a kernel runs."""
    return _layout(type(arguments)).pack(*map(_slot, arguments))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def aligned_zeros(shape: int | tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return np.ndarray(shape, dtype, raw, start)
