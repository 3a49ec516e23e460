"""Attention over the cache, a key head at a time, for the query heads and rows that share it.

With quantised weights on x86, the cache holds int16 with a scale for each key and each value, and neighbours
in depth are paired: such products run at twice the speed of float32, and are as exact as float16 storage.
The functions for the two kinds of cache are told apart by the pointer `cached`, which is to int32 for pairs.
A float16 cache has the scales too, so that nothing can overflow it.
"""

from lmkiln.cpu.instructions import (
    BLOCK,
    BLOCKS_AT,
    CACHE,
    END,
    FIRST,
    POSITION,
    QUERY_TILE,
    RING_AT,
    RING_SIZE,
    ROW_FIELDS,
    SHORT_TEXT,
    Attention,
)
from lmkiln.jit.abi import F32, I64, LANES, Real, Vector
from lmkiln.jit.maths import (
    FULL_LENGTH,
    LOWEST,
    clear,
    copy,
    exp,
    fetch,
    nearest,
    prepare_head,
    rough_exp2,
    share,
    sigmoid,
    to_full_length,
    to_shorts,
)
from lmkiln.jit.matmul import matmul
from lmkiln.jit.vector import (
    absolute,
    first_lanes,
    floats,
    given,
    holds,
    inlined,
    item_size,
    kernel,
    largest,
    load,
    maximum,
    prefetch,
    prefetch_to_write,
    store,
    total,
    transpose,
    view,
    where,
)

_FULL_VALUE = 1023.0  # so that BLOCK weights of up to FULL_LENGTH cannot overflow int32


@inlined
def _prepare(op: Attention, target: F32, row: int, head: int, gain: F32, scale: float) -> None:
    source = op.qkv + (row * op.qkv_stride + head * op.head_size)
    rotary = op.rotary + op.table[row * ROW_FIELDS + POSITION] * op.turned
    prepare_head(target, source, (op.head_size, op.true_head_size, op.turned), gain, op.eps, rotary, scale)


@inlined
def _has_scales(cached: Real) -> bool:
    return holds(cached, "i32") or holds(cached, "f16")


@inlined
def _peak(row: F32, size: int) -> float:
    peaks = floats(1e-30)
    for index in range(0, size, LANES):
        peaks = maximum(peaks, absolute(load(row, index)))
    return largest(peaks)


@inlined
def _seen(op: Attention, fields: I64) -> tuple[int, int]:
    """The first slot of the cache that a row attends to, and the one after its last."""
    if not op.window:
        return fields[FIRST], fields[END]
    own = fields[FIRST] + fields[POSITION]
    return max(fields[FIRST], own + 1 - op.window), min(fields[END], own + op.window)


@inlined
def _block(op: Attention, row: int, kv_head: int, block: int, cached: Real) -> tuple[Real, Real, F32]:
    """The keys, values and scales in one block of a row's cache."""
    size = 2 if holds(cached, "i32") else item_size(cached)
    cache = view(op.table[row * ROW_FIELDS + CACHE], "i64")
    start, block = (cache[RING_AT], block % cache[RING_SIZE]) if op.ringed else (cache[BLOCKS_AT], block)
    at = op.layer_offset + kv_head * op.head_stride + block * op.block_stride
    keys, part = start + at * size, BLOCK * op.head_size * size
    return view(keys, cached), view(keys + part, cached), view(keys + 2 * part, "f32")


@kernel
def _store(op: Attention, row: int, kv_head: int, key: F32, cached: Real) -> None:
    size, fields = op.head_size, op.table + row * ROW_FIELDS
    block, slot = divmod(fields[FIRST] + fields[POSITION], BLOCK)
    keys, values, scales = _block(op, row, kv_head, block, cached)
    value = op.qkv + (row * op.qkv_stride + (op.heads + op.kv_heads + kv_head) * size)
    _prepare(op, key, row, op.heads + kv_head, op.k_gain, 1.0)
    if not holds(cached, "i32"):
        key_factor = value_factor = 1.0
        if _has_scales(cached):
            scales[slot], scales[BLOCK + slot] = _peak(key, size), _peak(value, size)
            key_factor, value_factor = 1 / scales[slot], 1 / scales[BLOCK + slot]
        for index in range(size):
            keys[index * BLOCK + slot] = key[index] * key_factor
        for index in range(0, size, LANES):
            store(values, slot * size + index, load(value, index) * value_factor)
        return
    scales[slot] = to_full_length(key, key, size)
    for index in range(size >> 1):
        keys[index * BLOCK + slot] = view(key, cached)[index]
    peak = _peak(value, size)
    scales[BLOCK + slot] = peak / _FULL_VALUE
    to_shorts(key, value, size, _FULL_VALUE / peak)
    pairs = view(values + (slot >> 1) * size, "i16") + (slot & 1)
    for index in range(size):  # one at a time, since another thread may be writing the other halves
        pairs[2 * index] = view(key, "i16")[index]


@inlined
def _weight(scores: F32, index: int, peak: float) -> Vector:
    """Exact enough for int16."""
    return rough_exp2((load(scores, index) - peak) * 1.4426950408889634)


@inlined
def _weigh_block(scores: F32, value_scales: F32, peak: float) -> Vector:
    """What `_softmax` does to a whole block, with its four vectors kept in registers. Return their weights' sum."""
    first, second = _weight(scores, 0, peak), _weight(scores, LANES, peak)
    third, fourth = _weight(scores, 2 * LANES, peak), _weight(scores, 3 * LANES, peak)
    sums = (first + second) + (third + fourth)
    first, second = first * load(value_scales, 0), second * load(value_scales, LANES)
    third, fourth = third * load(value_scales, 2 * LANES), fourth * load(value_scales, 3 * LANES)
    highest = largest(maximum(maximum(maximum(first, second), maximum(third, fourth)), 1e-30))
    shorts, factor = view(scores, "i16"), FULL_LENGTH / highest
    store(shorts, 0, nearest(first, factor))
    store(shorts, LANES, nearest(second, factor))
    store(shorts, 2 * LANES, nearest(third, factor))
    store(shorts, 3 * LANES, nearest(fourth, factor))
    scores[BLOCK >> 1] = highest * (1 / FULL_LENGTH)
    return sums


@inlined
def _softmax(scores: F32, count: int, longest: int, scales: tuple[F32, F32], cached: Real) -> float:
    """Replace the first `count` scores by weights, and the rest by zeros. Return what to scale their mix by.

    For a cache of pairs, each block of weights becomes int16 at a scale of its own. At one scale for the row, a
    dominant key would round thousands of small weights to zero, though together they count.
    """
    key_scales, value_scales = scales
    paired, last, peaks = holds(cached, "i32"), (count - 1) & -LANES, floats(LOWEST)
    for index in range(0, last, LANES):
        score = load(scores, index) * load(key_scales, index) if _has_scales(cached) else load(scores, index)
        store(scores, index, score)
        peaks = maximum(peaks, score)
    score = load(scores, last) * load(key_scales, last) if _has_scales(cached) else load(scores, last)
    store(scores, last, where(first_lanes(count - last), score, LOWEST))
    peaks = maximum(peaks, load(scores, last))
    clear(scores + (last + LANES), ((longest - 1) & -LANES) - last)
    peak, sums, whole = largest(peaks), floats(0.0), count & -BLOCK if paired else 0
    for start in range(0, whole, BLOCK):
        sums += _weigh_block(scores + start, value_scales + start, peak)
    for start in range(whole, longest, BLOCK):
        peaks = floats(1e-30)
        for index in range(start, min(count, start + BLOCK), LANES):
            weights = exp(load(scores, index) - peak)
            sums += weights
            if _has_scales(cached):
                weights *= load(value_scales, index)
                peaks = maximum(peaks, weights)
            store(scores, index, weights)
        if paired:
            size, highest = min(BLOCK, longest - start), largest(peaks)
            to_shorts(scores + start, scores + start, size, FULL_LENGTH / highest)
            scores[start + (size + 1 >> 1)] = highest * (1 / FULL_LENGTH)
    return 1 / total(sums)


@kernel
def _attend(op: Attention, row: int, rows: int, kv_head: int, queries: F32, cached: Real) -> None:
    size, group, fields = op.head_size, op.heads // op.kv_heads, op.table + row * ROW_FIELDS
    # A window is read from the start of a block, so that a row's sums are cut alike whatever rows are with it.
    first, end = max(fields[FIRST], _seen(op, fields)[0] & -BLOCK), _seen(op, fields + (rows - 1) * ROW_FIELDS)[1]
    count, scaled = rows * group, _has_scales(cached)
    halving = 1 if holds(cached, "i32") else 0  # of depths
    padded = (end - first + LANES - 1) & -LANES
    stride = padded | LANES  # an odd number of cache lines, so that rows do not evict each other
    mixed, factors = queries + count * size, queries + 2 * count * size
    key_scales = factors + ((count + LANES - 1) & -LANES)
    value_scales, scores = key_scales + stride, key_scales + 2 * stride
    # Each product prefetches the next one's operand, in bytes: the next block, then the first one's other half.
    blocks = range(first // BLOCK, (end + BLOCK - 1) // BLOCK)
    next_block = op.block_stride * item_size(cached) >> halving
    next_half = (BLOCK * size * item_size(cached) >> halving) - (len(blocks) - 1) * next_block

    for token in range(rows):
        fetch(op.qkv + ((row + token) * op.qkv_stride + kv_head * group * size), group * size)
    for token in range(rows):
        for head in range(group):
            query = queries + (token * group + head) * size
            _prepare(op, query, row + token, kv_head * group + head, op.q_gain, op.scale)
            if halving:
                query[size >> 1] = to_full_length(query, query, size)
    for block in blocks:
        low, high = max(first, block * BLOCK), min(first + padded, (block + 1) * BLOCK)
        keys, _, scales = _block(op, row, kv_head, block, cached)
        out, left, shape = ((scores + (low - first), stride), (queries, size, 1), (count, high - low, size >> halving))
        matmul(out, left, (keys + low % BLOCK, BLOCK), shape, False, next_block if high < end else next_half)
        if scaled:
            copy(key_scales + (low - first), scales + low % BLOCK, high - low)
            copy(value_scales + (low - first), scales + (BLOCK + low % BLOCK), high - low)
    if scaled:  # what an earlier sequence left past the end could be anything
        last = padded - LANES
        store(value_scales, last, where(first_lanes(end - first - last), load(value_scales, last), 0.0))
    for token in range(rows):
        low, high = _seen(op, fields + token * ROW_FIELDS)
        seen, skipped = high - first, (low - first) & -BLOCK
        for index in range(0, group * size, LANES):
            prefetch_to_write(op.out, (row + token) * op.out_stride + kv_head * group * size + index)
        for number in range(token * group, (token + 1) * group):
            if given(op.distances):
                head, position = kv_head * group + number % group, fields[token * ROW_FIELDS + POSITION]
                biases, own = op.distances + (head * op.distance_stride - position), scores + number * stride
                for index in range(0, seen, LANES):  # the softmax is yet to multiply by the keys' scales
                    bias = load(biases, index) / load(key_scales, index) if scaled else load(biases, index)
                    store(own, index, load(own, index) + bias)
            clear(scores + number * stride, skipped)
            own, hidden = scores + (number * stride + skipped), low - first - skipped
            for index in range(0, hidden, LANES):
                store(own, index, where(first_lanes(hidden - index), LOWEST, load(own, index)))
            own_scales = (key_scales + skipped, value_scales + skipped)
            factors[number] = _softmax(own, seen - skipped, end - first - skipped, own_scales, cached)
    for block in blocks:
        low, high = max(first, block * BLOCK), min(end, (block + 1) * BLOCK)
        values = _block(op, row, kv_head, block, cached)[1] + (low % BLOCK >> halving) * size
        left, shape = ((scores + (low - first), stride, 1), (count, size, high - low + halving >> halving))
        matmul((mixed, size), left, (values, size), shape, low > first, next_block if high < end else next_half)
    for token in range(rows):
        out = op.out + ((row + token) * op.out_stride + kv_head * group * size)
        gates = op.qkv + ((row + token) * op.qkv_stride + (op.heads + 2 * op.kv_heads) * size)
        for head in range(group):
            number, gate = token * group + head, gates + (kv_head * group + head) * op.gate_size
            for index in range(0, size, LANES):
                value = load(mixed, number * size + index) * factors[number]
                if op.gate_size:
                    value *= sigmoid(load(gate, index) if op.gate_size > 1 else floats(gate[0]))
                store(out, head * size + index, value)


@kernel
def _attend_short(op: Attention, row: int, count: int, keys: F32) -> None:
    """A query to a lane, so that the softmax needs no sums across lanes, which would dwarf so few products."""
    size, group = op.head_size, op.heads // op.kv_heads
    queries, flipped = keys + SHORT_TEXT * size, keys + (SHORT_TEXT + LANES) * size
    scores = flipped + LANES * size
    for head in range(op.heads):
        for token in range(count if head % group == 0 else 0):
            _prepare(op, keys + token * size, row + token, op.heads + head // group, op.k_gain, 1.0)
        values = op.qkv + (row * op.qkv_stride + (op.heads + op.kv_heads + head // group) * size)
        for start in range(0, count, LANES):
            rows = min(LANES, count - start)
            for token in range(rows):
                _prepare(op, queries + token * size, row + start + token, head, op.q_gain, op.scale)
            clear(queries + rows * size, (LANES - rows) * size)
            for column in range(0, size, LANES):
                transpose(flipped + column * LANES, LANES, queries + column, size)
            matmul((scores, LANES), (keys, size, 1), (flipped, LANES), (count, LANES, size), False, None)
            for key in range(count if given(op.distances) else 0):
                biases = op.distances + ((op.heads + head) * op.distance_stride + start - key)
                store(scores, key * LANES, load(scores, key * LANES) + load(biases, 0))
            peaks, sums = floats(LOWEST), floats(0.0)
            for at in range(0, count * LANES, LANES):
                peaks = maximum(peaks, load(scores, at))
            for at in range(0, count * LANES, LANES):
                store(scores, at, exp(load(scores, at) - peaks))
                sums += load(scores, at)
            for at in range(0, count * LANES, LANES):
                store(scores, at, load(scores, at) * (1.0 / sums))
            out = op.out + ((row + start) * op.out_stride + head * size)
            matmul((out, op.out_stride), (scores, 1, LANES), (values, op.qkv_stride), (rows, size, count), False, None)


@inlined
def _fetch_unit(op: Attention, unit: int, cached: Real) -> None:
    """What a row and key head will store. Unless rows share caches, also the block that it goes to."""
    (kv_head, row), size = divmod(unit, op.rows[0]), op.head_size
    fetch(op.qkv + (row * op.qkv_stride + (op.heads + kv_head) * size), size)
    fetch(op.qkv + (row * op.qkv_stride + (op.heads + op.kv_heads + kv_head) * size), size)
    fields = op.table + row * ROW_FIELDS
    if op.attends and fields[CACHE]:
        block, slot = divmod(fields[FIRST] + fields[POSITION], BLOCK)
        keys, values, _ = _block(op, row, kv_head, block, cached)
        depth = size >> 1 if holds(cached, "i32") else size
        for index in range(depth):
            for start in range(0, slot + 1, LANES):
                prefetch(keys, index * BLOCK + start)
        for index in range(0, (slot + 2) * depth, LANES):
            prefetch(values, index)


@kernel
def attention(op: Attention, part: int, parts: int, thread: int, cached: Real) -> None:
    all_rows, scratch = op.rows[0], op.scratch + thread * op.scratch_stride
    unit, stop = all_rows * op.kv_heads * part // parts, all_rows * op.kv_heads * (part + 1) // parts
    most = QUERY_TILE * op.kv_heads // op.heads
    for row in share(all_rows * op.attends, part, parts):
        fields = op.table + row * ROW_FIELDS
        if fields[CACHE] == 0 and fields[POSITION] == 0:
            _attend_short(op, row, fields[END], scratch)
    while unit < stop:
        kv_head, row = divmod(unit, all_rows)
        if op.table[row * ROW_FIELDS + CACHE] == 0:
            unit += 1
            continue
        if op.stores:
            if unit + 1 < stop:
                _fetch_unit(op, unit + 1, cached)
            _store(op, row, kv_head, scratch, cached)
        rows, fields = 1, op.table + row * ROW_FIELDS
        if op.attends:
            while rows < min(most, stop - unit, all_rows - row):
                following = fields + rows * ROW_FIELDS
                same = following[CACHE] == fields[CACHE] and following[FIRST] == fields[FIRST]
                if not same or following[POSITION] != fields[POSITION] + rows:
                    break
                rows += 1
            _attend(op, row, rows, kv_head, scratch, cached)
        unit += rows
