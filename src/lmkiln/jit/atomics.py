"""What threads need to share work inside compiled code. Every operation is on an int64."""

from typing import Any

from llvmlite import binding, ir
from numba import types

from lmkiln.jit import emit
from lmkiln.jit.emit import INT32, INT64
from lmkiln.jit.vector import intrinsic


def _word(builder: Any, address: Any) -> Any:
    return builder.bitcast(address, INT64.as_pointer())


@intrinsic
def atomic_load(typing: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_word(builder, arguments[0]), "acquire", 8)

    return types.int64(pointer), generate


@intrinsic
def atomic_add(typing: Any, pointer: Any, amount: Any) -> Any:
    """Add, and return the value from before."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _word(builder, arguments[0]), arguments[1], "acq_rel")

    return types.int64(pointer, types.int64), generate


@intrinsic
def atomic_replace(typing: Any, pointer: Any, expected: Any, value: Any) -> Any:
    """Write `value` if the word still holds `expected`, and return whether it did."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        outcome = builder.cmpxchg(_word(builder, arguments[0]), *arguments[1:], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(pointer, types.int64, types.int64), generate


@intrinsic
def pause(typing: Any) -> Any:
    """Tell the core that this loop is only waiting."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        triple = binding.get_process_triple()
        if triple.startswith("x86"):
            emit.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif triple.startswith(("aarch64", "arm64")):
            emit.call(builder, "llvm.aarch64.isb", ir.VoidType(), INT32(15))

    return types.none(), generate


@intrinsic
def call_address(typing: Any, address: Any) -> Any:
    """Call a C function that takes nothing."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(builder.inttoptr(arguments[0], ir.FunctionType(INT32, []).as_pointer()), [])

    return types.none(types.int64), generate
