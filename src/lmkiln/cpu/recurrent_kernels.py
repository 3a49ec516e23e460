"""Short convolutions and gated DeltaNet, a token after the other, so that no result depends on how a text is cut."""

from math import exp, log

from lmkiln.cpu.instructions import (
    GROUP,
    SEQUENCE_FIELDS,
    SETTLED,
    SETTLING,
    START,
    STATE,
    STOP_AT,
    STRIP,
    STRIP_TOKENS,
    UNWANTED,
    UNWANTED_AT,
    WANTED_AT,
    Recurrent,
)
from lmkiln.jit.abi import F32, I64, LANES, Vector
from lmkiln.jit.maths import clear, copy, dot, share, sigmoid
from lmkiln.jit.vector import floats, fma, given, inlined, inverse_root, kernel, load, store, view

_LENGTH_EPS = 1e-6  # under the root of a query's or key's length


@inlined
def _row(sequence: I64, position: int) -> int:
    place = position - sequence[START]
    if place < sequence[UNWANTED]:
        return sequence[UNWANTED_AT] + place  # type: ignore[no-any-return]
    return sequence[WANTED_AT] + place - sequence[UNWANTED]  # type: ignore[no-any-return]


@inlined
def _kept(op: Recurrent, sequence: I64, unit: int, position: int) -> F32:
    return view(sequence[STATE], "f32") + (op.state_offset + position % op.recent * op.stride + unit * op.unit_width)


@inlined
def _input(op: Recurrent, sequence: I64, unit: int, position: int) -> F32:
    if position >= sequence[START]:
        return op.source + (_row(sequence, position) * op.stride + unit * op.unit_width)
    return _kept(op, sequence, unit, position) if position >= 0 else op.zeros


@kernel
def _convolution(op: Recurrent, sequence: I64, unit: int) -> None:
    for position in range(sequence[START], sequence[STOP_AT]):
        out = op.out + (_row(sequence, position) * op.out_stride + unit * GROUP)
        copy(out, op.bias + unit * GROUP if given(op.bias) else op.zeros, GROUP)
        for tap in range(op.taps):
            source = _input(op, sequence, unit, position + 1 - op.taps + tap)
            weights = op.weights + (tap * op.units + unit) * GROUP
            for index in range(0, GROUP, LANES):
                product = load(source, index) * load(source, 2 * GROUP + index)
                store(out, index, fma(product, load(weights, index), load(out, index)))
        gates = _input(op, sequence, unit, position) + GROUP
        for index in range(0, GROUP, LANES):
            store(out, index, load(out, index) * load(gates, index))


@inlined
def _scale(row: F32, count: int, factor: float) -> None:
    for index in range(0, count, LANES):
        store(row, index, load(row, index) * factor)


@kernel
def _prepare(op: Recurrent, sequence: I64, unit: int, position: int, row: F32) -> None:
    """A token's query, key and values; the product of the first two; and each head's step size and decay."""
    size, width = op.key_size, 2 * op.key_size + op.heads * op.value_size
    clear(row, width)
    for tap in range(op.taps):
        source = _input(op, sequence, unit, position + 1 - op.taps + tap)
        weights = op.weights + (tap * op.units + unit) * width
        for index in range(0, width, LANES):
            store(row, index, fma(load(source, index), load(weights, index), load(row, index)))
    for index in range(0, width, LANES):
        store(row, index, load(row, index) * sigmoid(load(row, index)))
    _scale(row, size, inverse_root((dot(row, row, size) + _LENGTH_EPS) * op.true_key_size))
    _scale(row + size, size, inverse_root(dot(row + size, row + size, size) + _LENGTH_EPS))
    row[width] = dot(row, row + size, size)
    raw = _input(op, sequence, unit, position) + (width + op.heads * op.value_size)
    for head in range(op.heads):
        rate = raw[op.heads + head] + op.rate_bias[unit * op.heads + head] + 0.0
        softplus = rate if rate > 20 else log(1 + exp(rate))
        row[width + 1 + 2 * head] = 1 / (1 + exp(0.0 - raw[head]))
        row[width + 2 + 2 * head] = exp(-exp(op.log_decay[unit * op.heads + head] + 0.0) * softplus)


@inlined
def _sweep(
    strip: F32, size: int, written: F32, change: tuple[Vector, Vector, Vector], row: F32
) -> tuple[Vector, Vector, Vector, Vector]:
    """Decay the strip and add a token's change under the key `written`. Read it by the next one's query and key."""
    decay, left, right = change
    query_left = query_right = key_left = key_right = floats(0.0)
    for index in range(size):
        first = fma(left, written[index], load(strip, index * STRIP) * decay)
        second = fma(right, written[index], load(strip, index * STRIP + LANES) * decay)
        store(strip, index * STRIP, first)
        store(strip, index * STRIP + LANES, second)
        query, key = row[index], row[size + index]
        query_left, query_right = fma(first, query, query_left), fma(second, query, query_right)
        key_left, key_right = fma(first, key, key_left), fma(second, key, key_right)
    return query_left, query_right, key_left, key_right


@kernel
def _delta_rule(op: Recurrent, strip: F32, column: int, rows: F32, count: int, stride: int) -> None:
    """Pass prepared rows through one strip of a matrix. Its outputs take the place of those columns' values."""
    size, width, head = op.key_size, 2 * op.key_size + op.heads * op.value_size, column // op.value_size
    written, change = rows + size, (floats(1.0), floats(0.0), floats(0.0))
    for token in range(count):
        row = rows + token * stride
        query_left, query_right, key_left, key_right = _sweep(strip, size, written, change, row)
        values, overlap = row + (2 * size + column), row[width]
        step, decay = row[width + 1 + 2 * head], floats(row[width + 2 + 2 * head])
        left, right = (load(values, 0) - key_left * decay) * step, (load(values, LANES) - key_right * decay) * step
        store(values, 0, fma(left, overlap, query_left * decay))
        store(values, LANES, fma(right, overlap, query_right * decay))
        written, change = row + size, (decay, left, right)
    _sweep(strip, size, written, change, rows)


@kernel
def _advance(op: Recurrent, sequence: I64, unit: int, matrices: F32, positions: tuple[int, int], rows: F32) -> None:
    size, values = op.value_size, op.heads * op.value_size
    stride = op.unit_width + LANES
    for first in range(positions[0], positions[1], STRIP_TOKENS):
        count = min(STRIP_TOKENS, positions[1] - first)
        for token in range(count):
            _prepare(op, sequence, unit, first + token, rows + token * stride)
        for column in range(0, values, STRIP):
            _delta_rule(op, matrices + column * op.key_size, column, rows, count, stride)
        for position in range(max(first, sequence[START]), first + count):
            mixed = rows + ((position - first) * stride + 2 * op.key_size)
            gates = _input(op, sequence, unit, position) + (2 * op.key_size + values)
            out = op.out + (_row(sequence, position) * op.out_stride + unit * values)
            for head in range(op.heads):
                start = head * size
                factor = inverse_root(dot(mixed + start, mixed + start, size) / op.true_value_size + op.eps)
                for index in range(0, size, LANES):
                    normed, gate = (
                        load(mixed, start + index) * factor * load(op.gain, index),
                        load(gates, start + index),
                    )
                    store(out, start + index, normed * gate * sigmoid(gate))


@kernel
def _deltanet(op: Recurrent, sequence: I64, unit: int, scratch: F32) -> None:
    size = op.key_size * op.heads * op.value_size
    matrices = scratch
    if sequence[STATE]:
        matrices = view(sequence[STATE], "f32") + (op.state_offset + op.recent * op.stride + unit * size)
    if sequence[SETTLED] == 0:
        clear(matrices, size)
    _advance(op, sequence, unit, matrices, (sequence[SETTLED], sequence[SETTLING]), scratch + size)
    if sequence[SETTLING] < sequence[STOP_AT]:
        copy(scratch, matrices, size)
        _advance(op, sequence, unit, scratch, (sequence[SETTLING], sequence[STOP_AT]), scratch + size)


@kernel
def recurrent(op: Recurrent, part: int, parts: int, thread: int) -> None:
    """Each part takes some units of every sequence, so that a long one among short ones is shared out too."""
    count = op.sequences[0]
    for task in share(op.units * count, part, parts):
        unit, number = divmod(task, count)
        sequence = op.sequences + (1 + number * SEQUENCE_FIELDS)
        if op.heads:
            _deltanet(op, sequence, unit, op.scratch + thread * op.scratch_stride)
        else:
            _convolution(op, sequence, unit)
        if sequence[STATE]:
            for position in range(max(sequence[START], sequence[STOP_AT] - op.recent), sequence[STOP_AT]):
                copy(_kept(op, sequence, unit, position), _input(op, sequence, unit, position), op.unit_width)
