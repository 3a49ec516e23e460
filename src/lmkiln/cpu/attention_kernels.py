"""Attention over the cache, a key head at a time, for the query heads and rows that share it."""

from lmkiln.cpu.instructions import BLOCK, CACHE, END, FIRST, POSITION, QUERY_TILE, ROW_FIELDS, Attention
from lmkiln.jit.abi import F32, LANES, Real
from lmkiln.jit.maths import LOWEST, clear, copy, exp, prepare_head
from lmkiln.jit.matmul import matmul
from lmkiln.jit.vector import (
    first_lanes,
    floats,
    given,
    inlined,
    inverse_root,
    item_size,
    kernel,
    largest,
    load,
    maximum,
    store,
    total,
    view,
    where,
)


@inlined
def _prepare(op: Attention, target: F32, row: int, head: int, gain: F32, scale: float) -> None:
    source = op.qkv + (row * op.qkv_stride + head * op.head_size)
    rotary = op.rotary + op.table[row * ROW_FIELDS + POSITION] * op.head_size if given(op.rotary) else op.rotary
    prepare_head(target, source, (op.head_size, op.true_head_size), gain, op.eps, rotary, scale)


@inlined
def _keys_of(op: Attention, row: int, kv_head: int, real: Real) -> Real:
    """In the first block of the row's cache."""
    return view(op.table[row * ROW_FIELDS + CACHE], real) + (op.layer_offset + kv_head * 2 * BLOCK * op.head_size)


@kernel
def _store(op: Attention, row: int, kv_head: int, scratch: F32, real: Real) -> None:
    size, fields = op.head_size, op.table + row * ROW_FIELDS
    block, slot = divmod(fields[FIRST] + fields[POSITION], BLOCK)
    keys = _keys_of(op, row, kv_head, real) + block * op.block_stride
    _prepare(op, scratch, row, op.heads + kv_head, op.k_gain, 1.0)
    converted = view(scratch + size, real)
    copy(converted, scratch, size)
    for index in range(size):
        if item_size(real) == 2:
            view(keys, "i16")[index * BLOCK + slot] = view(converted, "i16")[index]
        else:
            keys[index * BLOCK + slot] = converted[index]
    values = op.qkv + (row * op.qkv_stride + (op.heads + op.kv_heads + kv_head) * size)
    copy(keys + (BLOCK + slot) * size, values, size)


@inlined
def _softmax(scores: F32, count: int, padded: int) -> float:
    """Replace the first `count` scores by weights and the rest by zeros. Return the weights' sum."""
    last = (count - 1) & -LANES
    peaks = where(first_lanes(count - last), load(scores, last), LOWEST)
    store(scores, last, peaks)
    for index in range(0, last, LANES):
        peaks = maximum(peaks, load(scores, index))
    peak, sums = largest(peaks), floats(0.0)
    for index in range(0, last + LANES, LANES):
        weights = exp(load(scores, index) - peak)
        store(scores, index, weights)
        sums += weights
    clear(scores + (last + LANES), padded - last - LANES)
    return total(sums)


@kernel
def _attend(op: Attention, row: int, rows: int, kv_head: int, queries: F32, real: Real) -> None:
    size, group, fields = op.head_size, op.heads // op.kv_heads, op.table + row * ROW_FIELDS
    count, first, end = rows * group, fields[FIRST], fields[(rows - 1) * ROW_FIELDS + END]
    padded = (end - first + LANES - 1) & -LANES
    stride = padded | LANES  # an odd number of cache lines, so that rows do not evict each other
    mixed, sums = queries + count * size, queries + 2 * count * size
    scores = sums + ((count + LANES - 1) & -LANES)
    keys, ahead = _keys_of(op, row, kv_head, real), op.block_stride * item_size(real)
    values_at = BLOCK * size

    for token in range(rows):
        for head in range(group):
            target = queries + (token * group + head) * size
            _prepare(op, target, row + token, kv_head * group + head, op.q_gain, inverse_root(op.true_head_size))
    for block in range(first // BLOCK, (end + BLOCK - 1) // BLOCK):
        low, high = max(first, block * BLOCK), min(first + padded, (block + 1) * BLOCK)
        right = (keys + (block * op.block_stride + low % BLOCK), BLOCK)
        # After the last block of keys come the first block's values.
        fetch = ahead if high < end else values_at * item_size(real) - (block - first // BLOCK) * ahead
        matmul((scores + (low - first), stride), (queries, size, 1), right, (count, high - low, size), False, fetch)
    for token in range(rows):
        for query in range(token * group, (token + 1) * group):
            sums[query] = _softmax(scores + query * stride, fields[token * ROW_FIELDS + END] - first, padded)
    for block in range(first // BLOCK, (end + BLOCK - 1) // BLOCK):
        low, high = max(first, block * BLOCK), min(end, (block + 1) * BLOCK)
        right = (keys + (block * op.block_stride + values_at + low % BLOCK * size), size)
        fetch = ahead if high < end else values_at * item_size(real) - (block - first // BLOCK) * ahead
        matmul((mixed, size), (scores + (low - first), stride, 1), right, (count, size, high - low), low > first, fetch)
    for token in range(rows):
        out = op.out + ((row + token) * op.out_stride + kv_head * group * size)
        for head in range(group):
            query = token * group + head
            for index in range(0, size, LANES):
                store(out, head * size + index, load(mixed, query * size + index) * (1 / sums[query]))


@kernel
def attention(op: Attention, part: int, parts: int, thread: int, real: Real) -> None:
    all_rows, scratch = op.rows[0], op.scratch + thread * op.scratch_stride
    unit, stop = all_rows * op.kv_heads * part // parts, all_rows * op.kv_heads * (part + 1) // parts
    most = QUERY_TILE * op.kv_heads // op.heads
    while unit < stop:
        kv_head, row = divmod(unit, all_rows)
        if op.stores:
            _store(op, row, kv_head, scratch, real)
        rows, fields = 1, op.table + row * ROW_FIELDS
        if op.attends:
            while rows < min(most, stop - unit, all_rows - row):
                following = fields + rows * ROW_FIELDS
                same = following[CACHE] == fields[CACHE] and following[FIRST] == fields[FIRST]
                if not same or following[POSITION] != fields[POSITION] + rows:
                    break
                rows += 1
            _attend(op, row, rows, kv_head, scratch, real)
        unit += rows
