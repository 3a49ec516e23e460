"""The quantised matrix product for one panel of weights and a few rows: one source for every CPU.

Only the products of bytes and `_look_up` differ between instruction sets. Integer sums are exact and groups are added
in order, so a row's result does not depend on the rows that share its tile.
"""

from functools import partial
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types

from lmkiln.cpu.instructions import GROUP, INPUT_GROUP_BYTES, LEVELS, PANEL, group_bytes
from lmkiln.jit import emit
from lmkiln.jit.emit import FLOAT, INT8, INT16, INT32, INT64, TARGET, Builder, Value
from lmkiln.jit.vector import intrinsic

# Bytes in a register; rows in a tile; registers for its integer sums; runs of 4 inputs to unroll.
_WIDTH, TILE_ROWS, _SUMS, _UNROLL = {
    "avx512": (64, 6, 12, 16),
    "avxvnni": (32, 6, 12, 4),
    "avx2": (32, 4, 8, 8),
    "i8mm": (16, 4, 16, 4),
    "neon": (16, 4, 16, 4),
    "generic": (16, 2, 8, 2),
}[TARGET.name]
_SHORT_TILE = 3  # rows. It waits for memory, and spreads its prefetches evenly. A taller one issues as few as it can
_COLUMNS = _WIDTH // 4  # in a register
_PIECES = PANEL // _COLUMNS
_BYTES, _INTS = ir.VectorType(INT8, _WIDTH), ir.VectorType(INT32, _COLUMNS)
_SHORTS, _FLOATS = ir.VectorType(INT16, _WIDTH // 2), ir.VectorType(FLOAT, _COLUMNS)


def _opaque(builder: Builder, value: Value) -> Value:
    """Keeps LLVM from putting off a chain of additions to its end, for which there are too few registers."""
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=x,0", [value], side_effect=True)


def _dot(builder: Builder, sums: Value, weights: Value, inputs: Value) -> Value:
    """Add to each sum the dot product of its bytes of `weights` and of `inputs`: two for int16, four for int32."""
    if TARGET.short_sums:
        return _opaque(
            builder, builder.add(sums, emit.call(builder, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, weights, inputs))
        )
    if TARGET.weight_offset:
        operands = (builder.bitcast(value, _INTS) for value in (weights, inputs))
        return emit.call(builder, f"llvm.x86.avx512.vpdpbusd.{8 * _WIDTH}", _INTS, sums, *operands)
    if "neon" in TARGET.features:
        return emit.call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", _INTS, sums, weights, inputs)

    def halves(value: Value, wide: Any) -> tuple[Value, Value]:
        packed, bits = builder.bitcast(value, wide), emit.constant(wide, wide.element.width // 2)
        return builder.ashr(builder.shl(packed, bits), bits), builder.ashr(packed, bits)

    pairs = builder.add(*map(builder.mul, halves(weights, _SHORTS), halves(inputs, _SHORTS)))
    return builder.add(sums, builder.add(*halves(pairs, _INTS)))


def _zipped(builder: Builder, first: Value, second: Value, lane: Any) -> list[Value]:
    """The lanes of two registers in turn: those of their lower halves, and those of their upper halves."""
    count = 8 * _WIDTH // lane.width
    both = [builder.bitcast(each, ir.VectorType(lane, count)) for each in (first, second)]
    order = [INT32(at // 2 + at % 2 * count) for at in range(2 * count)]
    masks = (ir.VectorType(INT32, count)(order[start : start + count]) for start in (0, count))
    return [builder.bitcast(builder.shuffle_vector(*both, mask), first.type) for mask in masks]


def _look_up(builder: Builder, nibbles: Value) -> Value:
    levels = [(level + TARGET.weight_offset + 128) % 256 - 128 for level in LEVELS]
    table = _BYTES([INT8(level) for level in levels * (_WIDTH // 16)])
    if TARGET.name != "generic":
        names = {64: "x86.avx512.pshuf.b.512", 32: "x86.avx2.pshuf.b", 16: "aarch64.neon.tbl1.v16i8"}
        return emit.call(builder, f"llvm.{names[_WIDTH]}", _BYTES, table, nibbles)
    result = emit.constant(_BYTES, 0)
    for index, level in enumerate(levels):
        found = builder.icmp_unsigned("==", nibbles, emit.constant(_BYTES, index))
        result = builder.select(found, emit.constant(_BYTES, level), result)
    return result


def _weights(builder: Builder, run: Value, piece: int, bits: int) -> Value:
    if bits == 8:
        return emit.read(builder, emit.offset(builder, run, piece * _WIDTH), _BYTES)
    high, place = divmod(piece, _PIECES // 2)
    packed = emit.read(builder, emit.offset(builder, run, place * _WIDTH), _BYTES)
    shifted = builder.lshr(packed, emit.constant(_BYTES, 4 * high))
    return _look_up(builder, builder.and_(shifted, emit.constant(_BYTES, 15)))


def _emit_columns(rows: int, bits: int, pieces: range, builder: Builder, *arguments: Value) -> None:
    out, panel, inputs, input_stride, groups, ahead, ahead_step = arguments
    run_bytes = PANEL * bits // 2
    cells = [(row, piece) for row in range(rows) for piece in pieces]

    def add_group(group: Value, totals: list[Value]) -> list[Value]:
        weights = emit.offset(builder, panel, group, group_bytes(bits))
        first_row = emit.offset(builder, inputs, group, INPUT_GROUP_BYTES)
        starts = [emit.offset(builder, first_row, input_stride, row) for row in range(rows)]

        def spread(row: int, at: Value | int, kind: Any) -> Value:
            return emit.splat(builder, emit.read(builder, emit.offset(builder, starts[row], at), kind), _COLUMNS)

        lines = group_bytes(bits) // 64
        upcoming = emit.offset(builder, ahead, builder.mul(group, ahead_step), lines)

        def fetch(line: Value) -> None:
            if pieces.start == 0 and rows <= _SHORT_TILE:
                emit.prefetch(builder, emit.offset(builder, upcoming, builder.mul(line, ahead_step)))

        def fetch_share(line: Value, _: list[Value]) -> list[Value]:
            emit.prefetch(builder, emit.offset(builder, upcoming, line, 64), 2)
            return []

        def add_runs(block: Value, sums: list[Value]) -> list[Value]:
            for step in range(_UNROLL):
                number = builder.add(builder.mul(block, INT64(_UNROLL)), INT64(step))
                run = emit.offset(builder, emit.offset(builder, weights, 2 * PANEL), number, run_bytes)
                for line in range(run_bytes // 64):
                    fetch(builder.add(builder.mul(number, INT64(run_bytes // 64)), INT64(1 + line)))
                factors = {piece: _weights(builder, run, piece, bits) for piece in pieces}
                at = builder.mul(number, INT64(4))
                fours = [builder.bitcast(spread(row, at, INT32), _BYTES) for row in range(rows)]
                sums = [
                    _dot(builder, total, factors[piece], fours[row])
                    for total, (row, piece) in zip(sums, cells, strict=True)
                ]
            return sums

        def add_half(half: int) -> list[Value]:
            """The sums may wrap around on the way, but end within int16."""
            shorts = [builder.bitcast(spread(row, GROUP + 4 + 4 * half, INT32), _SHORTS) for row, _ in cells]
            return [
                emit.call(builder, "llvm.x86.avx2.pmadd.wd", _INTS, each, emit.constant(_SHORTS, 1))
                for each in add_runs(INT64(half), shorts)
            ]

        def add_squares(block: Value, sums: list[Value]) -> list[Value]:
            """Sixteen inputs, by Arm's product of two rows with two columns. Each sum holds such a square."""
            at = builder.mul(block, INT64(16))
            loaded = [emit.read(builder, emit.offset(builder, start, at), _BYTES) for start in starts]
            eights = [_zipped(builder, *pair, INT64) for pair in zip(loaded[::2], loaded[1::2], strict=True)]
            first = emit.offset(builder, emit.offset(builder, weights, 2 * PANEL), block, 4 * run_bytes)
            for half, (place, piece) in product((0, 1), enumerate(pieces)):
                runs = (emit.offset(builder, first, (2 * half + step) * run_bytes) for step in (0, 1))
                one, other = (_weights(builder, run, piece, bits) for run in runs)
                for (side, columns), pair in product(enumerate(_zipped(builder, one, other, INT32)), range(rows // 2)):
                    cell = (2 * pair + side) * len(pieces) + place
                    name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
                    sums[cell] = emit.call(builder, name, _INTS, sums[cell], eights[pair][half], columns)
            return sums

        fetch(INT64(0))
        if pieces.start == 0 and rows > _SHORT_TILE:
            share = builder.lshr(builder.add(builder.mul(ahead_step, INT64(lines)), INT64(63)), INT64(6))
            emit.counted_loop(builder, share, [], fetch_share)
        if TARGET.short_sums:
            sums = list(map(builder.add, add_half(0), add_half(1)))
        elif TARGET.name == "i8mm" and rows > _SHORT_TILE and rows % 2 == 0:
            zeros = [emit.constant(_INTS, 0)] * len(cells)
            sums = emit.counted_loop(builder, INT64(GROUP // 16), zeros, lambda at, sums: add_squares(at, list(sums)))
            for cell in (cell for cell, (row, _) in enumerate(cells) if row % 2 == 0):
                below = cell + len(pieces)
                sums[cell], sums[below] = _zipped(builder, sums[cell], sums[below], INT64)
        else:
            sums = [spread(row, GROUP + 4, INT32) for row, _ in cells]
            sums = emit.counted_loop(builder, INT64(GROUP // 4 // _UNROLL), sums, add_runs)
        updated = []
        for total, whole, (row, piece) in zip(totals, sums, cells, strict=True):
            stored = emit.read(builder, emit.offset(builder, weights, 2 * piece * _COLUMNS), emit.like(whole, INT16))
            scaled = builder.fmul(builder.sitofp(whole, _FLOATS), emit.widen(builder, stored, "bf16"))
            updated.append(emit.math(builder, "fmuladd", scaled, spread(row, GROUP, FLOAT), total))
        return updated

    totals = emit.counted_loop(builder, groups, [emit.constant(_FLOATS, 0.0)] * len(cells), add_group)
    for total, (row, piece) in zip(totals, cells, strict=True):
        emit.write(builder, emit.offset(builder, out, row * PANEL + piece * _COLUMNS, 4), total)


def _emit_tile(rows: int, bits: int, builder: Builder, *arguments: Value) -> None:
    together = max(count for count in (1, 2, 4, 8) if count <= _PIECES and count * rows <= _SUMS)
    for start in range(0, _PIECES, together):
        _emit_columns(rows, bits, range(start, start + together), builder, *arguments)


@intrinsic
def quantised_tile(typing: Any, rows: Any, bits: Any, operands: Any) -> Any:
    """out (rows, PANEL) = inputs @ panel, for `operands`: out, panel, inputs, their stride, the number of
    groups, and an address to prefetch from, which moves on by a given step for each cache line read."""

    # Only what a constant argument allows is compiled.
    heights = [rows.literal_value] if isinstance(rows, types.IntegerLiteral) else range(1, TILE_ROWS + 1)
    sizes = [bits.literal_value] if isinstance(bits, types.IntegerLiteral) else (8, 4)

    def generate(context: Any, builder: Builder, signature: Any, arguments: Any) -> None:
        values = [builder.extract_value(arguments[2], index) for index in range(len(operands))]
        shape = builder.add(builder.mul(arguments[0], INT64(16)), arguments[1])
        for height, size in product(heights, sizes):
            with builder.if_then(builder.icmp_signed("==", shape, INT64(16 * height + size))):
                emit.outlined(builder, f"tile_int{size}_{height}", values, partial(_emit_tile, height, size))

    return types.none(types.int64, types.int64, operands), generate
