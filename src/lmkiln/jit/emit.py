"""LLVM instructions for the things that Python has no words for: number formats and vector shapes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from lmkiln.jit.target import current_target

Builder: TypeAlias = Any
Value: TypeAlias = Any

TARGET = current_target()
FLOAT = ir.FloatType()
INT8, INT16, INT32, INT64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
ADDRESS = INT8.as_pointer()
STORED = {"f32": FLOAT, "f16": INT16, "bf16": INT16, "i8": INT8, "i16": INT16, "i32": INT32, "i64": INT64}
BYTES = {"f32": 4, "f16": 2, "bf16": 2, "i8": 1, "i16": 2, "i32": 4, "i64": 8}
_LARGEST_HALF = 65504.0


def like(value: Value, element: Any) -> Any:
    """The type of `value` with another element."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def constant(kind: Any, number: float) -> Value:
    return kind([kind.element(number)] * kind.count) if isinstance(kind, ir.VectorType) else kind(number)


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def suffix(kind: Any) -> str:
    """How LLVM spells a type in the name of an intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)


def math(builder: Builder, name: str, *arguments: Value) -> Value:
    kind = arguments[0].type
    return call(builder, f"llvm.{name}.{suffix(kind)}", kind, *arguments)


def larger(builder: Builder, first: Value, second: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def smaller(builder: Builder, first: Value, second: Value) -> Value:
    return builder.select(builder.fcmp_ordered("<", first, second), first, second)


def shuffle(builder: Builder, first: Value, lanes: Sequence[int], second: Value = None) -> Value:
    order = ir.VectorType(INT32, len(lanes))([INT32(lane) for lane in lanes])
    return builder.shuffle_vector(first, first if second is None else second, order)


def splat(builder: Builder, scalar: Value, lanes: int) -> Value:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, INT32(0))
    return shuffle(builder, single, [0] * lanes)


def offset(builder: Builder, address: Value, count: Value | int, size: int = 1) -> Value:
    """`address` moved on by `count` things of `size` bytes."""
    distance = INT64(count * size) if isinstance(count, int) else builder.mul(count, INT64(size))
    return builder.gep(address, [distance])


def read(builder: Builder, address: Value, kind: Any) -> Value:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def write(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def prefetch(builder: Builder, address: Value, level: int = 1, write: bool = False) -> None:
    """Start loading a cache line into this level of cache. Any address is safe."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(int(write)), INT32(4 - level), INT32(1))


def widen(builder: Builder, stored: Value, kind: str) -> Value:
    """A stored number or vector as the float32 or int32 that kernels compute with."""
    floats, words = like(stored, FLOAT), like(stored, INT32)
    if kind in ("i8", "i16"):
        return builder.sext(stored, words)
    if kind == "bf16":
        return builder.bitcast(builder.shl(builder.zext(stored, words), constant(words, 16)), floats)
    if kind != "f16":
        return stored
    if TARGET.name != "generic":
        return builder.fpext(builder.bitcast(stored, like(stored, ir.HalfType())), floats)
    # With no instruction for it LLVM would call a C library. Move the fields, then fix the exponent's bias.
    moved = builder.shl(builder.sext(stored, words), constant(words, 13))
    moved = builder.and_(moved, constant(words, 0x8FFFE000))
    return builder.fmul(builder.bitcast(moved, floats), constant(floats, 2.0**112))


def narrow(builder: Builder, value: Value, kind: str) -> Value:
    """The inverse of `widen`. Floats round to nearest; float16 saturates instead of overflowing."""
    floats, words, halves = like(value, FLOAT), like(value, INT32), like(value, INT16)
    if kind in ("i8", "i16"):
        return builder.trunc(value, like(value, STORED[kind]))
    if kind == "bf16":
        bits = _round_off(builder, builder.bitcast(value, words), 16)
        return builder.trunc(bits, halves)
    if kind != "f16":
        return value
    value = smaller(builder, value, constant(floats, _LARGEST_HALF))
    value = larger(builder, value, constant(floats, -_LARGEST_HALF))
    if TARGET.name != "generic":
        return builder.bitcast(builder.fptrunc(value, like(value, ir.HalfType())), halves)
    bits = builder.bitcast(builder.fmul(value, constant(floats, 2.0**-112)), words)
    sign = builder.and_(builder.lshr(bits, constant(words, 16)), constant(words, 0x8000))
    return builder.trunc(builder.or_(_round_off(builder, bits, 13), sign), halves)


def _round_off(builder: Builder, bits: Value, count: int) -> Value:
    """Drop the lowest `count` bits, rounding to nearest and ties to even."""
    shift = constant(bits.type, count)
    odd = builder.and_(builder.lshr(bits, shift), constant(bits.type, 1))
    nudge = builder.add(odd, constant(bits.type, (1 << count - 1) - 1))
    return builder.lshr(builder.add(bits, nudge), shift)


def pair_dot(builder: Builder, sums: Value, first: Value, second: Value) -> Value:
    """Add to each int32 the dot product of its two int16s of `first` and of `second`. x86 only."""
    lanes = sums.type.count
    if TARGET.name == "avx512":
        return call(builder, "llvm.x86.avx512.vpdpwssd.512", sums.type, sums, first, second)
    halves = []
    for start in (0, lanes // 2):
        total, *factors = (shuffle(builder, value, range(start, start + lanes // 2)) for value in (sums, first, second))
        shorts = (builder.bitcast(factor, ir.VectorType(INT16, lanes)) for factor in factors)
        halves.append(builder.add(total, call(builder, "llvm.x86.avx2.pmadd.wd", total.type, *shorts)))
    return shuffle(builder, halves[0], range(lanes), halves[1])


def counted_loop(builder: Builder, count: Value, state: list[Value], body: Any) -> list[Value]:
    """Emit `for index in range(count): state = body(index, state)`, for a count of one or more."""
    before, loop = builder.block, builder.append_basic_block("loop")
    builder.branch(loop)
    builder.position_at_end(loop)
    starts = [INT64(0), *state]
    index, *current = nodes = [builder.phi(value.type) for value in starts]
    updated = body(index, current)
    following = builder.add(index, INT64(1))
    for node, start, end in zip(nodes, starts, [following, *updated], strict=True):
        node.add_incoming(start, before)
        node.add_incoming(end, builder.block)
    after = builder.append_basic_block("after")
    builder.cbranch(builder.icmp_signed("<", following, count), loop, after)
    builder.position_at_end(after)
    return list(updated)


def outlined(builder: Builder, name: str, arguments: Sequence[Value], body: Any) -> None:
    """Call a function that `body(builder, *arguments)` emits once, and that is never inlined.

    A tile needs every register, and there is no gain in compiling it at each call site.
    """
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        inner = ir.IRBuilder(function.append_basic_block())
        body(inner, *function.args)
        inner.ret_void()
    builder.call(function, arguments)
