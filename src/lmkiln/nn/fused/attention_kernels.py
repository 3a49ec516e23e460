"""Attention for training, with QK-norm, rotary positions, masks and dropout in one pass.

Scores are held as (keys, QUERY_BLOCK), a query to a lane, so the softmax needs no sums across lanes.
The backward pass computes them again from the saved log of each query's sum.
"""

from math import log

from lmkiln.jit.abi import F32, LANES, Real
from lmkiln.jit.maths import LOWEST, clear, copy, dot, exp, prepare_head, turn
from lmkiln.jit.matmul import matmul
from lmkiln.jit.vector import floats, fma, given, inverse_root, kernel, load, maximum, store, total, transpose, where
from lmkiln.nn.fused.arguments import QUERY_BLOCK as BLOCK
from lmkiln.nn.fused.arguments import Attention
from lmkiln.nn.fused.row_kernels import dropout_factors

# Two runs of keys, the shared ones and a segment's own: each its first row among the scores, first key, and length.
Seen = tuple[tuple[int, int, int], tuple[int, int, int]]


@kernel
def _prepare(op: Attention, target: F32, raw: Real, gain: F32, rotary: F32, rows: int, scale: float) -> None:
    """Queries or keys of one head, as the scores use them: normed, turned and scaled."""
    size, stride = op.head_size, (op.heads + 2 * op.kv_heads) * op.head_size
    for row in range(rows):
        angles = rotary + row * op.turned
        prepare_head(target + row * size, raw + row * stride, (size, size, op.turned), gain, op.eps, angles, scale)


@kernel
def _unprepare(
    op: Attention, target: Real, outer: F32, raw: Real, gains: tuple[F32, F32], rotary: F32, rows: int, scale: float
) -> None:
    """The backward pass of `_prepare`. `gains` is the gain and the sum of its gradient."""
    size, stride = op.head_size, (op.heads + 2 * op.kv_heads) * op.head_size
    gain, gain_gradient = gains
    for row in range(rows):
        source, gradient = raw + row * stride, outer + row * size
        if given(op.rotary):
            turn(gradient, rotary + row * op.turned, op.turned, -1.0)
        factor, along = 1.0, floats(0.0)
        if given(gain):
            factor = inverse_root(dot(source, source, size) / size + op.eps)
            for index in range(0, size, LANES):
                product = load(gradient, index) * load(source, index)
                store(gain_gradient, index, fma(product, factor * scale, load(gain_gradient, index)))
                along = fma(product, load(gain, index), along)
                store(gradient, index, load(gradient, index) * load(gain, index))
        pull = -total(along) * factor * factor / size
        for index in range(0, size, LANES):
            inner = fma(load(source, index), pull, load(gradient, index))
            store(target, row * stride + index, inner * (factor * scale))


@kernel
def _against_keys(scores: F32, keys: F32, seen: Seen, block: F32, rows: int, flipped: F32, size: int) -> None:
    """scores (count, BLOCK) = the keys that are seen @ block (rows, size) transposed, and zeros past its rows."""
    clear(block + rows * size, (BLOCK - rows) * size)
    for row in range(0, BLOCK, LANES):
        for column in range(0, size, LANES):
            transpose(flipped + (column * BLOCK + row), BLOCK, block + (row * size + column), size)
    for at, low, count in seen:
        matmul(
            (scores + at * BLOCK, BLOCK),
            (keys + low * size, size, 1),
            (flipped, BLOCK),
            (count, BLOCK, size),
            False,
            None,
        )


@kernel
def _mix(mixed: F32, weights: F32, values: F32, seen: Seen, rows: int, size: int) -> None:
    """mixed (rows, size) = weights (count, rows) transposed @ the values that are seen."""
    for at, low, count in seen:
        if count:
            left = (weights + at * BLOCK, 1, BLOCK)
            matmul((mixed, size), left, (values + low * size, size), (rows, size, count), at > 0, None)


@kernel
def _spread(sums: F32, weights: F32, block: F32, seen: Seen, rows: int, size: int) -> None:
    """The sums of the keys that are seen += weights (count, rows) @ block (rows, size)."""
    for at, low, count in seen:
        matmul(
            (sums + low * size, size), (weights + at * BLOCK, BLOCK, 1), (block, size), (count, size, rows), True, None
        )


@kernel
def attention(op: Attention, task: int, tasks: int, thread: int) -> None:
    time, size, group = op.time, op.head_size, op.heads // op.kv_heads
    sequence, kv_head = divmod(task, op.kv_heads)
    padded = (time + BLOCK - 1) // BLOCK * BLOCK
    stride, out_stride = (op.heads + 2 * op.kv_heads) * size, op.heads * size
    key_at = sequence * time * stride + (op.heads + kv_head) * size
    value_at = key_at + op.kv_heads * size
    rotary = op.rotary + sequence * op.rotary_stride
    backward, scale = given(op.gradient), op.scale

    keys = op.scratch + thread * op.scratch_stride
    values, key_gradients, value_gradients = (keys + time * size, keys + 2 * time * size, keys + 3 * time * size)
    scores, score_gradients = keys + 4 * time * size, keys + time * (4 * size + BLOCK)
    queries = score_gradients + time * BLOCK
    flipped, mixed, outer = queries + BLOCK * size, queries + 2 * BLOCK * size, queries + 3 * BLOCK * size
    per_query = queries + 4 * BLOCK * size
    gain_gradients = op.gain_gradients + task * 2 * size

    _prepare(op, keys, op.qkv + key_at, op.k_gain, rotary, time, 1.0)
    for row in range(time):
        copy(values + row * size, op.qkv + (value_at + row * stride), size)
    if backward:
        clear(key_gradients, 2 * time * size)
        clear(gain_gradients, 2 * size)

    for step in range(group * padded // BLOCK):
        head, start = kv_head * group + step * BLOCK // padded, step * BLOCK % padded
        rows = min(BLOCK, time - start)
        first = op.first + (sequence * op.visible_stride + start)
        end = op.end + (sequence * op.visible_stride + start)
        low = first[0] + 0  # both bounds only grow along a sequence
        ahead = min(op.shared, low)
        seen, count = ((0 * low, 0 * low, ahead), (ahead, low, end[rows - 1] - low)), ahead + end[rows - 1] - low
        low -= ahead  # from here on, what turns a score's row into its key
        query_at = (sequence * time + start) * stride + head * size
        out_at = (sequence * time + start) * out_stride + head * size
        place = (sequence * op.heads + head) * padded + start

        _prepare(op, queries, op.qkv + query_at, op.q_gain, rotary + start * op.turned, rows, scale)
        _against_keys(scores, keys, seen, queries, rows, flipped, size)
        for key in range(count if given(op.distances) else 0):
            biases = op.distances + ((2 * head + 1) * padded + start - low - key)
            for lane in range(0, BLOCK, LANES):
                store(scores, key * BLOCK + lane, load(scores, key * BLOCK + lane) + load(biases, lane))
        for lane in range(0, BLOCK, LANES):
            for key in range(ahead, count):
                if low + key < first[rows - 1] or low + key >= end[0]:
                    score = where(load(end, lane) > low + key, load(scores, key * BLOCK + lane), LOWEST)
                    if low + key >= op.shared:
                        score = where(load(first, lane) > low + key, LOWEST, score)
                    store(scores, key * BLOCK + lane, score)

        if not backward:
            _softmax(op, scores, count, per_query, place, low)
            _mix(mixed, scores, values, seen, rows, size)
            for row in range(rows):
                op.log_sums[place + row] += log(per_query[row])
                for index in range(0, size, LANES):
                    value = load(mixed, row * size + index) * (1 / per_query[row])
                    store(op.output, out_at + row * out_stride + index, value)
            continue

        clear(per_query, BLOCK)
        for row in range(rows):
            at = out_at + row * out_stride
            copy(outer + row * size, op.gradient + at, size)
            per_query[row] = dot(op.gradient + at, op.output + at, size)
        _against_keys(score_gradients, values, seen, outer, rows, flipped, size)
        _softmax_backward(op, scores, score_gradients, count, per_query, place, low)
        _spread(value_gradients, scores, outer, seen, rows, size)
        _spread(key_gradients, score_gradients, queries, seen, rows, size)
        _mix(mixed, score_gradients, keys, seen, rows, size)
        target, gains = op.qkv_gradient + query_at, (op.q_gain, gain_gradients)
        _unprepare(op, target, mixed, op.qkv + query_at, gains, rotary + start * op.turned, rows, scale)

    if backward:
        gains = (op.k_gain, gain_gradients + size)
        _unprepare(op, op.qkv_gradient + key_at, key_gradients, op.qkv + key_at, gains, rotary, time, 1.0)
        for row in range(time):
            copy(op.qkv_gradient + (value_at + row * stride), value_gradients + row * size, size)


@kernel
def _softmax(op: Attention, scores: F32, count: int, sums: F32, place: int, low: int) -> None:
    """Turn scores into weights that are still to be divided by `sums`, and leave their peaks in `log_sums`."""
    for lane in range(0, BLOCK, LANES):
        peak, mass = floats(LOWEST), floats(0.0)
        for key in range(count):
            peak = maximum(peak, load(scores, key * BLOCK + lane))
        for key in range(count):
            weight = exp(load(scores, key * BLOCK + lane) - peak)
            mass += weight
            if op.dropout:
                weight *= dropout_factors(place * op.time + (low + key) * BLOCK + lane, op.seed, op.dropout)
            store(scores, key * BLOCK + lane, weight)
        store(sums, lane, mass)
        store(op.log_sums, place + lane, peak)


@kernel
def _softmax_backward(
    op: Attention, scores: F32, gradients: F32, count: int, baselines: F32, place: int, low: int
) -> None:
    """Turn scores into the weights that were used, and those weights' gradients into the scores'."""
    for lane in range(0, BLOCK, LANES):
        log_sum, baseline = load(op.log_sums, place + lane), load(baselines, lane)
        for key in range(count):
            at = key * BLOCK + lane
            weight = used = exp(load(scores, at) - log_sum)
            if op.dropout:
                used = weight * dropout_factors(place * op.time + low * BLOCK + at, op.seed, op.dropout)
            store(scores, at, used)
            store(gradients, at, load(gradients, at) * used - weight * baseline)
