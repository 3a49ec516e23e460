"""A linear layer in one pass: norm, quantise, multiply, then bias, activation and residual."""

from numpy import float32

from lmkiln.cpu.instructions import FLOAT_BITS, GROUP, INPUT_GROUP_BYTES, PANEL, SHORT_LENGTH, Linear
from lmkiln.cpu.row_kernels import prepared
from lmkiln.cpu.tile_kernels import TILE_ROWS, quantised_tile
from lmkiln.jit.abi import F32, GATED, GELU, GELU_TANH, IDENTITY, LANES, SILU, Bytes, Real, Vector
from lmkiln.jit.emit import TARGET
from lmkiln.jit.maths import LOWEST, activate, copy, fetch, nearest, rough_exp2
from lmkiln.jit.matmul import matmul
from lmkiln.jit.vector import (
    absolute,
    floats,
    fma,
    given,
    inlined,
    ints,
    kernel,
    lane_numbers,
    largest,
    load,
    maximum,
    minimum,
    prefetch_to_write,
    square_root,
    store,
    swap_lanes,
    total,
    view,
    where,
)

_WEIGHT_OFFSET, _SHORT_SUMS = TARGET.weight_offset, TARGET.short_sums
_MIN_SHARE_ROWS = 36  # fewer would leave a thread waiting for memory
_PREFETCH_BYTES = 8192  # two pages ahead: a CPU's own prefetcher stops at the end of each


@inlined
def _signs(distance: int) -> Vector:
    return where((lane_numbers() & distance) > 0, -1.0, 1.0)


@inlined
def _hadamard(vector: Vector) -> Vector:
    vector = fma(vector, _signs(1), swap_lanes(vector, 1))
    vector = fma(vector, _signs(2), swap_lanes(vector, 2))
    vector = fma(vector, _signs(4), swap_lanes(vector, 4))
    return fma(vector, _signs(8), swap_lanes(vector, 8))


@inlined
def _reach(first: Vector, second: Vector) -> Vector:
    """For half of a group, what must be scaled to no more than 127."""
    peaks = maximum(absolute(first), absolute(second))
    if not _SHORT_SUMS:
        return peaks
    # A pair's product with weights of up to 255 would saturate. See SHORT_LENGTH for the other bound.
    pairs = maximum(absolute(first + swap_lanes(first, 1)), absolute(second + swap_lanes(second, 1)))
    squares = fma(first, first, second * second)
    squares += swap_lanes(squares, 8)
    squares += swap_lanes(squares, 4)
    squares += swap_lanes(squares, 1)
    return maximum(maximum(peaks, pairs), square_root(squares) * (127 / SHORT_LENGTH))


@inlined
def _short_starts(sums: Vector) -> int:
    """Two int16s that take the weights' offset out of the two sums over half of a group."""
    both: int = total(sums << ((lane_numbers() & 2) << 3))
    second = both + 0x8000 >> 16
    return -_WEIGHT_OFFSET * both & 0xFFFF | -_WEIGHT_OFFSET * second << 16


@kernel
def quantise_row(target: Bytes, row: Real, groups: int, rotated: F32) -> None:
    """Each group goes through a Hadamard transform first, which packing undid in the weights.

    That spreads an outlier over the group, where it would otherwise take up the whole range of int8.
    """
    # Two short loops, so that the processor overlaps one group's work with the next's.
    for group in range(groups):
        source = row + group * GROUP
        a, b, c, d = load(source, 0), load(source, LANES), load(source, 2 * LANES), load(source, 3 * LANES)
        a, b, c, d = a + b, a - b, c + d, c - d
        a, b, c, d = _hadamard(a + c), _hadamard(b + d), _hadamard(a - c), _hadamard(b - d)
        at = group * GROUP
        store(rotated, at, a)
        store(rotated, at + LANES, b)
        store(rotated, at + 2 * LANES, c)
        store(rotated, at + 3 * LANES, d)
        peaks = maximum(_reach(a, b), _reach(c, d))
        view(target + (group * INPUT_GROUP_BYTES + GROUP), "f32")[0] = largest(maximum(1e-30, peaks) * (1 / 127))
    for group in range(groups):
        out, sums = target + group * INPUT_GROUP_BYTES, ints(0)
        factor = float32(1) / view(out + GROUP, "f32")[0]
        for index in range(0, GROUP, LANES):
            rounded = nearest(load(rotated, group * GROUP + index), factor)
            store(out, index, rounded)
            sums += rounded
            if _SHORT_SUMS and index & LANES:
                view(out + GROUP, "i32")[1 + index // (2 * LANES)], sums = _short_starts(sums), ints(0)
        if not _SHORT_SUMS:
            view(out + GROUP, "i32")[1] = -_WEIGHT_OFFSET * total(sums)


@inlined
def _coarse_gelu(x: Vector) -> Vector:
    """A fitted polynomial, within 7e-4 of both forms of GELU: well below what int8 rounds away next."""
    near = minimum(4.0, maximum(-4.0, x))
    square = near * near
    series = fma(fma(fma(square, 2.26001992e-08, -1.58943426e-06), square, 4.77757943e-05), square, -8.12301042e-4)
    series = fma(fma(fma(series, square, 8.76423068e-3), square, -0.064555569), square, 0.39787107)
    return x * fma(series, near, 0.5)


@inlined
def _coarse_silu(x: Vector) -> Vector:
    """Within 3e-6 of its value."""
    return x / (1.0 + rough_exp2(minimum(60.0, x * -1.4426950408889634)))


@inlined
def _finish(op: Linear, tile: F32, first_row: int, rows: int, panel: int) -> None:
    if op.activation == GATED + SILU and op.bits != FLOAT_BITS and not given(op.bias):  # the usual MLP
        out = op.out + (first_row * op.out_stride + panel * LANES)
        for row in range(rows):
            store(out, row * op.out_stride, _coarse_silu(load(tile, row * PANEL)) * load(tile, row * PANEL + LANES))
        return
    left_bias, right_bias = floats(0.0), floats(0.0)
    if given(op.bias):
        left_bias, right_bias = load(op.bias, panel * PANEL), load(op.bias, panel * PANEL + LANES)
    for row in range(rows):
        left, right = load(tile, row * PANEL) + left_bias, load(tile, row * PANEL + LANES) + right_bias
        at = (first_row + row) * op.out_stride
        if op.activation == GATED + SILU:
            store(op.out, at + panel * LANES, activate(SILU, left)[0] * right)
            continue
        if op.activation >= GATED:  # a large value would magnify the error of `_coarse_gelu`
            store(op.out, at + panel * LANES, activate(op.activation - GATED, left)[0] * right)
            continue
        at += panel * PANEL
        if op.bits != FLOAT_BITS and (op.activation == GELU or op.activation == GELU_TANH):
            left, right = _coarse_gelu(left), _coarse_gelu(right)
        elif op.activation != IDENTITY:
            left, right = activate(op.activation, left)[0], activate(op.activation, right)[0]
        if given(op.onto):
            left, right = left + load(op.onto, at), right + load(op.onto, at + LANES)
        if given(op.peaks):
            op.peaks[(first_row + row) * op.panels + panel] = largest(maximum(left, right))
            store(op.drafts, at, left)
            store(op.drafts, at + LANES, right)
            left = right = floats(LOWEST)
        store(op.out, at, left)
        store(op.out, at + LANES, right)


@kernel
def linear(op: Linear, part: int, parts: int, thread: int, real: Real) -> None:
    """Many rows are shared out as rows, which then stay in one core's cache; few rows, as columns."""
    all_rows, row_parts = op.rows[0], parts
    while row_parts > 1 and (all_rows < row_parts * _MIN_SHARE_ROWS or parts % row_parts):
        row_parts -= 1
    column_parts = parts // row_parts
    row_part, column_part = divmod(part, column_parts)
    start = all_rows * row_part // row_parts
    rows = all_rows * (row_part + 1) // row_parts - start
    first_panel, end_panel = (op.panels * column_part // column_parts, op.panels * (column_part + 1) // column_parts)
    if rows == 0 or first_panel == end_panel:
        return

    normed = op.scratch + thread * op.scratch_stride
    tile = normed + op.stride
    inputs = tile + rows * PANEL
    groups = op.stride // GROUP
    input_bytes = groups * INPUT_GROUP_BYTES
    for row in range(rows):
        fetch(op.source + (start + row + 1) * op.stride, op.stride if row + 1 < rows else 0)
        source = prepared(op, start + row, normed)
        if op.bits == FLOAT_BITS:
            copy(inputs + row * (op.stride + LANES), source, op.stride)
        else:
            quantise_row(view(inputs, "i8") + row * input_bytes, source, groups, normed)

    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    short, taller = divmod(rows, tiles)
    # One tile reads just ahead of itself. Several share the fetching of the next panel between them.
    distance, step = _PREFETCH_BYTES if tiles == 1 else op.panel_bytes, (64 + tiles - 1) // tiles
    portion, columns = op.panel_bytes // tiles, LANES if op.activation >= GATED else PANEL
    for panel in range(first_panel, end_panel):
        weights, row = op.weights + panel * op.panel_bytes, 0
        for number in range(tiles):
            height, results = short + (number < taller), tile + row * PANEL
            for line in range(start + row, start + row + height):
                for lane in range(0, columns, LANES):
                    prefetch_to_write(op.out, line * op.out_stride + panel * columns + lane)
            if op.bits == FLOAT_BITS:
                left = (inputs + row * (op.stride + LANES), op.stride + LANES, 1)
                matmul(
                    (results, PANEL),
                    left,
                    (view(weights, real), PANEL),
                    (height, PANEL, op.stride),
                    False,
                    distance + 0,
                )
            else:
                quantised, ahead = (view(inputs, "i8") + row * input_bytes, weights + (distance + number * portion))
                quantised_tile(height, op.bits, (results, weights, quantised, input_bytes, groups, ahead, step))
            row += height
        _finish(op, tile, start, rows, panel)
