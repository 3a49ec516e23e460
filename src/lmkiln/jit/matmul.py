"""Small float32 matrix products: attention in both directions, and unquantised weights.

Each sum runs over the depth in order, whatever the tile's shape. A row's result therefore does not
depend on the rows that are computed with it.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from lmkiln.jit import emit
from lmkiln.jit.abi import F32, LANES, Real
from lmkiln.jit.emit import BYTES, FLOAT, INT32, INT64, STORED, TARGET
from lmkiln.jit.vector import intrinsic, kernel

TILE_ROWS = 6  # times 4 vectors, the sums fill 24 of AVX-512's 32 registers
_ACCUMULATORS = TARGET.accumulators
_SHAPES = [
    (rows, vectors) for rows in range(1, TILE_ROWS + 1) for vectors in (1, 2, 4) if rows * vectors <= _ACCUMULATORS
]


def _emit_tile(rows: int, vectors: int, kind: str, fetches: bool, builder: Any, *arguments: Any) -> None:
    out, out_stride, left, row_stride, depth_stride, right, right_stride, depth, add, ahead = arguments
    paired = kind == "i32"
    floats, stored = ir.VectorType(FLOAT, LANES), ir.VectorType(STORED[kind], LANES)
    vector_bytes = LANES * BYTES[kind]
    targets = [
        emit.offset(builder, emit.offset(builder, out, out_stride, 4 * row), vector * LANES, 4)
        for row in range(rows)
        for vector in range(vectors)
    ]
    zeros = emit.constant(floats, 0.0)

    def before(target: Any) -> Any:
        return builder.select(add, emit.read(builder, target, floats), zeros)

    def step(index: Any, sums: list[Any]) -> list[Any]:
        line = emit.offset(builder, right, builder.mul(index, right_stride), BYTES[kind])
        column = emit.offset(builder, left, builder.mul(index, depth_stride), 4)
        for distance in range(0, vectors * vector_bytes if fetches else 0, 64):
            emit.prefetch(builder, emit.offset(builder, emit.offset(builder, line, ahead), distance), 2)
        factors = [
            emit.widen(builder, emit.read(builder, emit.offset(builder, line, at, vector_bytes), stored), kind)
            for at in range(vectors)
        ]
        updated: list[Any] = []
        for row in range(rows):
            scalar = emit.read(builder, emit.offset(builder, column, row_stride, 4 * row), INT32 if paired else FLOAT)
            spread = emit.splat(builder, scalar, LANES)
            for factor in factors:
                total = sums[len(updated)]
                updated.append(
                    emit.pair_dot(builder, total, spread, factor)
                    if paired
                    else emit.math(builder, "fmuladd", spread, factor, total)
                )
        return updated

    starts = [emit.constant(stored, 0) if paired else before(target) for target in targets]
    for number, value in enumerate(emit.counted_loop(builder, depth, starts, step)):
        if paired:
            row = emit.offset(builder, left, row_stride, 4 * (number // vectors))
            scale = emit.splat(builder, emit.read(builder, emit.offset(builder, row, depth, 4), FLOAT), LANES)
            value = emit.math(builder, "fmuladd", builder.sitofp(value, floats), scale, before(targets[number]))
        emit.write(builder, targets[number], value)


@intrinsic
def _tile(typing: Any, rows: Any, vectors: Any, operands: Any) -> Any:
    kind, fetches = operands[5].kind, operands[9] != types.none

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = [builder.extract_value(arguments[2], index) for index in range(len(operands))]
        values[9] = values[9] if fetches else INT64(0)
        shape = builder.add(builder.mul(arguments[0], INT64(8)), arguments[1])
        for height, count in _SHAPES:
            with builder.if_then(builder.icmp_signed("==", shape, INT64(8 * height + count))):
                body = partial(_emit_tile, height, count, kind, fetches)
                emit.outlined(builder, f"tile_{kind}_{height}x{count}_{fetches}", values, body)

    return types.none(types.int64, types.int64, operands), generate


@kernel
def matmul(
    out: tuple[F32, int],
    left: tuple[F32, int, int],
    right: tuple[Real, int],
    shape: tuple[int, int, int],
    add: bool,
    ahead: int | None,
) -> None:
    """out (rows, columns) = or += left (rows, depth) @ right (depth, columns).

    `out` and `right` come with their row stride, `left` with both strides, so that it can be transposed
    for free. `shape` is (rows, columns, depth), with columns in whole vectors and depth at least 1.
    If `right` points to int32, each element of both operands is a pair of int16s, one after the other in depth,
    and each row of `left` is followed by a float32 that scales it.
    If `ahead` is given, the memory that many bytes past `right` is prefetched on the way.
    """
    rows, columns, depth = shape
    for row in range(0, rows, TILE_ROWS):
        height = min(TILE_ROWS, rows - row)
        column = 0
        while column < columns:
            vectors = 4
            while vectors > 1 and (vectors * height > _ACCUMULATORS or column + vectors * LANES > columns):
                vectors >>= 1
            target, source = out[0] + (row * out[1] + column), left[0] + row * left[1]
            operands = (target, out[1], source, left[1], left[2], right[0] + column, right[1], depth, add, ahead)
            _tile(height, vectors, operands)
            column += vectors * LANES
