"""Pointers and vectors as Numba types, so that kernels read as Python and compile to SIMD code.

A pointer knows its element's format. `pointer + n` moves it, `pointer[i]` reads or writes one number,
and `load` and `store` move LANES of them, converting from and to float32 or int32. Vectors take the
usual operators, with a scalar on either side. Nothing here checks bounds: callers do, in Python.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import extending, types
from numba.extending import lower_builtin, models, register_model, type_callable

from lmkiln.jit import emit
from lmkiln.jit.abi import LANES, field_kinds
from lmkiln.jit.emit import ADDRESS, BYTES, FLOAT, INT32, INT64, STORED

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compile a function for other kernels to call."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A `kernel` that takes or returns vectors, which must stay in registers."""
    return cast(Function, numba.njit(forceinline=True, **_OPTIONS)(function))


def intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's `intrinsic`: given argument types, `typer` returns a signature and its code generator."""
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(typer))


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.scalar = types.float32 if "f" in kind else types.int64 if kind == "i64" else types.int32
        super().__init__(f"Pointer_{kind}")


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar
        super().__init__(f"Vector_{scalar}")


FLOATS, INTS, MASK = VectorType(types.float32), VectorType(types.int32), VectorType(types.boolean)
_MACHINE = {
    FLOATS: ir.VectorType(FLOAT, LANES),
    INTS: ir.VectorType(INT32, LANES),
    MASK: ir.VectorType(ir.IntType(1), LANES),
}
_LANE_NUMBERS = _MACHINE[INTS]([INT32(lane) for lane in range(LANES)])
register_model(PointerType)(lambda manager, kind: models.PrimitiveModel(manager, kind, ADDRESS))
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _MACHINE[kind]))


def _as_vector(context: Any, builder: Any, value: Any, given: Any, wanted: VectorType) -> Any:
    if isinstance(given, VectorType):
        return value
    return emit.splat(builder, context.cast(builder, value, given, wanted.scalar), LANES)


def _element(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """The address of `arguments[0][arguments[1]]`."""
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    return emit.offset(builder, arguments[0], index, BYTES[signature.args[0].kind])


def _lanes_below(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", _LANE_NUMBERS, emit.splat(builder, builder.trunc(count, INT32), LANES))


# Pointers


def _pointer_operator(function: Any, result: Callable[[PointerType], Any], *rest: Any) -> Any:
    def of_two(pointer: Any, index: Any) -> Any:
        return result(pointer) if isinstance(pointer, PointerType) else None

    def of_three(pointer: Any, index: Any, value: Any) -> Any:
        return of_two(pointer, index)

    type_callable(function)(lambda context: of_three if rest else of_two)
    return lower_builtin(function, PointerType, types.Integer, *rest)


_pointer_operator(operator.add, lambda pointer: pointer)(_element)
_pointer_operator(operator.iadd, lambda pointer: pointer)(_element)


def _get_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0].kind
    stored = emit.read(builder, _element(context, builder, signature, arguments), STORED[kind])
    return emit.widen(builder, stored, kind)


def _set_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pointer = signature.args[0]
    value = context.cast(builder, arguments[2], signature.args[2], pointer.scalar)
    address = _element(context, builder, signature, arguments)
    emit.write(builder, address, emit.narrow(builder, value, pointer.kind))
    return context.get_dummy_value()


_pointer_operator(operator.getitem, lambda pointer: pointer.scalar)(_get_item)
_pointer_operator(operator.setitem, lambda pointer: types.none, types.Number)(_set_item)


@intrinsic
def view(typing: Any, source: Any, kind: Any) -> Any:
    """An address or pointer as a pointer to the format that `kind` names, or that `kind` points to."""
    if not isinstance(kind, PointerType | types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return arguments[0] if isinstance(source, PointerType) else builder.inttoptr(arguments[0], ADDRESS)

    result = kind if isinstance(kind, PointerType) else PointerType(kind.literal_value)
    return result(source, kind), generate


@intrinsic
def given(typing: Any, pointer: Any) -> Any:
    """Whether a pointer argument is not None."""
    return types.boolean(pointer), lambda _, builder, __, values: builder.icmp_unsigned("!=", values[0], ADDRESS(None))


@intrinsic
def item_size(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda *_: INT64(BYTES[pointer.kind])


@intrinsic
def holds(typing: Any, pointer: Any, kind: Any) -> Any:
    """Whether a pointer is to the format that `kind` names. The branch not taken costs nothing."""
    if not isinstance(kind, types.StringLiteral):
        return None
    return types.boolean(pointer, kind), lambda *_: ir.IntType(1)(int(pointer.kind == kind.literal_value))


def decoder(arguments: Any, real: str = "f32") -> Callable[[Any], Any]:
    """The inverse of `abi.encode`: an intrinsic from an address to a NamedTuple of this class."""
    scalars: dict[Any, Any] = {int: types.int64, float: types.float64}
    kinds = [real if kind == "real" else kind for kind in field_kinds(arguments)]
    members = [scalars.get(kind) or PointerType(kind) for kind in kinds]
    result = types.NamedTuple(members, arguments)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = values[0] if values[0].type == ADDRESS else builder.inttoptr(values[0], ADDRESS)
        slots = [
            emit.read(builder, emit.offset(builder, start, 8 * index), context.get_value_type(member))
            for index, member in enumerate(members)
        ]
        return context.make_tuple(builder, result, slots)

    return intrinsic(lambda typing, address: (result(address), generate))


# Memory


def _vector_of(pointer: PointerType) -> VectorType:
    return FLOATS if pointer.scalar == types.float32 else INTS


@intrinsic
def load(typing: Any, pointer: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _element(context, builder, signature, arguments)
        stored = emit.read(builder, address, ir.VectorType(STORED[pointer.kind], LANES))
        return emit.widen(builder, stored, pointer.kind)

    return _vector_of(pointer)(pointer, types.int64), generate


@intrinsic
def store(typing: Any, pointer: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = _as_vector(context, builder, arguments[2], value, _vector_of(pointer))
        address = _element(context, builder, signature, arguments)
        emit.write(builder, address, emit.narrow(builder, vector, pointer.kind))

    return types.none(pointer, types.int64, value), generate


@intrinsic
def prefetch(typing: Any, pointer: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit.prefetch(builder, _element(context, builder, signature, arguments), level=2)

    return types.none(pointer, types.int64), generate


@intrinsic
def prefetch_to_write(typing: Any, pointer: Any, index: Any) -> Any:
    """Also takes the line away from another core that holds it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit.prefetch(builder, _element(context, builder, signature, arguments), write=True)

    return types.none(pointer, types.int64), generate


@intrinsic
def transpose(typing: Any, target: Any, target_stride: Any, source: Any, source_stride: Any) -> Any:
    """Copy a square of LANES by LANES floats, rows to columns."""

    def body(builder: Any, to: Any, to_stride: Any, start: Any, stride: Any) -> None:
        stored = ir.VectorType(STORED[source.kind], LANES)
        rows = [
            emit.read(builder, emit.offset(builder, start, stride, row * BYTES[source.kind]), stored)
            for row in range(LANES)
        ]
        rows = [emit.widen(builder, row, source.kind) for row in rows]
        half = LANES // 2
        low = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
        for _ in range(LANES.bit_length() - 1):  # a perfect shuffle, log2(LANES) times
            rows = [
                emit.shuffle(builder, rows[row], order, rows[row + half])
                for row in range(half)
                for order in (low, [lane + half for lane in low])
            ]
        for number, row in enumerate(rows):
            address = emit.offset(builder, to, to_stride, number * BYTES[target.kind])
            emit.write(builder, address, emit.narrow(builder, row, target.kind))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit.outlined(builder, f"transpose_{source.kind}_{target.kind}", arguments, body)

    return types.none(target, types.int64, source, types.int64), generate


# Arithmetic


def _operator(functions: tuple[Any, ...], on_floats: Any, on_ints: Any, result: Any = None) -> None:
    def operand(first: Any, second: Any) -> Any:
        return next((kind for kind in (first, second) if isinstance(kind, VectorType)), None)

    def typer(first: Any, second: Any) -> Any:
        kind = operand(first, second)
        return kind and (result or kind)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = operand(*signature.args)
        pairs = zip(arguments, signature.args, strict=True)
        vectors = [_as_vector(context, builder, value, given, kind) for value, given in pairs]
        return (on_floats if kind == FLOATS else on_ints)(builder, *vectors)

    for function in functions:
        type_callable(function)(lambda context: typer)
        for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
            lower_builtin(function, *pair)(generate)


def _comparison(function: Any, symbol: str) -> None:
    _operator(
        (function,),
        lambda builder, first, second: builder.fcmp_ordered(symbol, first, second),
        lambda builder, first, second: builder.icmp_signed(symbol, first, second),
        MASK,
    )


_IR = ir.IRBuilder
_operator((operator.add, operator.iadd), _IR.fadd, _IR.add)
_operator((operator.sub, operator.isub), _IR.fsub, _IR.sub)
_operator((operator.mul, operator.imul), _IR.fmul, _IR.mul)
_operator((operator.truediv,), _IR.fdiv, None)
_operator((operator.and_,), None, _IR.and_)
_operator((operator.xor,), None, _IR.xor)
_operator((operator.lshift,), None, _IR.shl)
_operator((operator.rshift,), None, _IR.lshr)  # shifts zeros in
_comparison(operator.lt, "<")
_comparison(operator.gt, ">")
_comparison(operator.ge, ">=")


def _lanewise(result: VectorType, operands: tuple[VectorType, ...], instruction: Any) -> Callable[..., Any]:
    """An intrinsic over vectors of these types, for which scalars may stand in."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        triples = zip(arguments, signature.args, operands, strict=True)
        return instruction(builder, *(_as_vector(context, builder, *triple) for triple in triples))

    typers: list[Callable[..., Any]] = [
        lambda typing: (result(), generate),
        lambda typing, a: (result(a), generate),
        lambda typing, a, b: (result(a, b), generate),
        lambda typing, a, b, c: (result(a, b, c), generate),
    ]
    return intrinsic(typers[len(operands)])


floats = _lanewise(FLOATS, (FLOATS,), lambda builder, value: value)
ints = _lanewise(INTS, (INTS,), lambda builder, value: value)
lane_numbers = _lanewise(INTS, (), lambda builder: _LANE_NUMBERS)
fma = _lanewise(FLOATS, (FLOATS,) * 3, lambda builder, *values: emit.math(builder, "fmuladd", *values))
absolute = _lanewise(FLOATS, (FLOATS,), lambda builder, value: emit.math(builder, "fabs", value))
square_root = _lanewise(FLOATS, (FLOATS,), lambda builder, value: emit.math(builder, "sqrt", value))
maximum = _lanewise(FLOATS, (FLOATS, FLOATS), emit.larger)  # the second, if either is NaN
minimum = _lanewise(FLOATS, (FLOATS, FLOATS), emit.smaller)
where = _lanewise(FLOATS, (MASK, FLOATS, FLOATS), _IR.select)
bits_of = _lanewise(INTS, (FLOATS,), lambda builder, value: builder.bitcast(value, _MACHINE[INTS]))
from_bits = _lanewise(FLOATS, (INTS,), lambda builder, value: builder.bitcast(value, _MACHINE[FLOATS]))


@intrinsic
def inverse_root(typing: Any, number: Any) -> Any:
    """1 / sqrt(number), for a scalar, in float32."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fdiv(FLOAT(1), emit.math(builder, "sqrt", arguments[0]))

    return types.float32(types.float32), generate


@intrinsic
def first_lanes(typing: Any, count: Any) -> Any:
    """A mask of the first `count` lanes."""
    return MASK(types.int64), lambda _, builder, __, values: _lanes_below(builder, values[0])


@intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        packed = builder.bitcast(arguments[0], ir.IntType(LANES))
        return builder.icmp_unsigned("!=", packed, packed.type(0))

    return types.boolean(MASK), generate


@intrinsic
def swap_lanes(typing: Any, vector: Any, distance: Any) -> Any:
    """Exchange lane i with lane i ^ distance, for a constant distance."""
    if not isinstance(distance, types.IntegerLiteral):
        return None
    order = [lane ^ distance.literal_value for lane in range(LANES)]
    return vector(vector, distance), lambda _, builder, __, values: emit.shuffle(builder, values[0], order)


def _reduction(on_floats: Any, on_ints: Any = None) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, combine = arguments[0], on_floats if signature.args[0] == FLOATS else on_ints
        while (half := value.type.count // 2) > 0:
            halves = (emit.shuffle(builder, value, range(start, start + half)) for start in (0, half))
            value = combine(builder, *halves)
        return builder.extract_element(value, INT64(0))

    return intrinsic(lambda typing, vector: (vector.scalar(vector), generate))


total = _reduction(_IR.fadd, _IR.add)
largest = _reduction(emit.larger)
