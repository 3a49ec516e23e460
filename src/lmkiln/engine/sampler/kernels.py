"""Top-k and top-p are both a threshold, found by bisection with vector compares. Ties at it are all kept."""

from collections.abc import Callable
from math import log

from lmkiln.engine.sampler.arguments import BUCKETS, Draw, Normalise
from lmkiln.jit.abi import F32, I32, LANES
from lmkiln.jit.maths import LOWEST, copy, exp, threshold
from lmkiln.jit.vector import (
    any_lane,
    decoder,
    floats,
    given,
    inlined,
    largest,
    load,
    maximum,
    store,
    total,
)

_as_draw, _as_normalise = decoder(Draw), decoder(Normalise)


@inlined
def _keep(op: Draw, source: F32, count: int, least: float, numbered: bool) -> int:
    """Move the entries from `least` up to the front, with their tokens. Return how many there are."""
    kept = 0
    for start in range(0, count, LANES):
        if any_lane(load(source, start) >= least):
            for index in range(start, min(count, start + LANES)):
                value = source[index]
                source[kept], op.tokens[kept] = value, op.tokens[index] if numbered else index
                kept += value >= least
    store(source, kept, LOWEST)
    return kept


@inlined
def _sum(weights: F32, count: int) -> float:
    sums = floats(0.0)
    for index in range(0, count, LANES):
        sums += maximum(0.0, load(weights, index))
    return total(sums)


@inlined
def _apply_mask(values: F32, count: int, allowed: I32) -> None:
    for start in range(0, count, 32):
        word = allowed[start >> 5]
        if word == 0:
            store(values, start, LOWEST)
            store(values, start + LANES, LOWEST)
        elif word != -1:
            for bit in range(32):
                values[start + bit] = values[start + bit] if word >> bit & 1 else LOWEST


def draw(address: int) -> int:
    """The chosen token, or -1 if the logits are not numbers."""
    op = _as_draw(address)
    values, count, whole = op.values, op.size, op.size & -LANES
    copy(values, op.logits, whole)
    for index in range(whole, count + BUCKETS):
        values[index] = op.logits[index] if index < count else LOWEST
    for number in range(op.biased_count):
        if op.biased[number] < count:
            values[op.biased[number]] += op.biases[number]
    for number in range(op.seen_count):
        token = op.seen[number]
        if token < count:
            values[token] *= op.penalty if values[token] < 0 else 1 / op.penalty
            values[token] -= op.penalties[number]
    if given(op.allowed):
        _apply_mask(values, count, op.allowed)

    peaks = floats(LOWEST)
    for lane in range(0, BUCKETS, LANES):
        bucket = floats(LOWEST)
        for index in range(lane, count, BUCKETS):
            bucket = maximum(load(values, index), bucket)
        store(op.weights, lane, bucket)
        peaks = maximum(peaks, bucket)
    peak = largest(peaks)
    if not LOWEST < peak < -LOWEST:
        return -1
    if op.temperature < 1e-30 or op.top_k == 1:
        _keep(op, values, count, peak, False)
        return op.tokens[0] + 0

    least = peak - 30 * op.temperature  # anything lower is too unlikely to ever be drawn
    if 0 < op.top_k <= min(BUCKETS, count):
        least = max(least, threshold(op.weights, BUCKETS, False, op.top_k))
    count = _keep(op, values, count, largest(floats(least)), False)
    if 0 < op.top_k < count:
        count = _keep(op, values, count, threshold(values, count, False, op.top_k), True)

    weights = op.weights
    for index in range(0, count, LANES):
        store(weights, index, exp((load(values, index) - peak) * (1 / op.temperature)))
    store(weights, count, LOWEST)
    least = op.min_p  # the likeliest token's weight is 1
    if op.top_p < 1:
        least = max(least, threshold(weights, count, True, op.top_p * _sum(weights, count)))
    if least > 0:
        count = _keep(op, weights, count, least, True)

    remaining, start = op.noise * 2.0**-53 * _sum(weights, count), 0
    while start + LANES < count and remaining >= total(load(weights, start)):
        remaining -= total(load(weights, start))
        start += LANES
    while start + 1 < count and remaining >= weights[start]:
        remaining -= weights[start]
        start += 1
    return op.tokens[start] + 0


def normalise(address: int) -> int:
    op = _as_normalise(address)
    whole = op.size & -LANES
    for row in range(op.rows):
        logits, peaks = op.logits + row * op.stride, floats(LOWEST)
        for index in range(0, whole, LANES):
            peaks = maximum(peaks, load(logits, index))
        for index in range(whole, op.size):
            peaks = maximum(peaks, logits[index])
        peak, mass = largest(peaks), 0.0
        for start in range(0, whole, 64 * LANES):  # float32 would round small terms away in one long sum
            sums = floats(0.0)
            for index in range(start, min(whole, start + 64 * LANES), LANES):
                sums += exp(load(logits, index) - peak)
            mass += total(sums)
        for index in range(whole, op.size):
            mass += largest(exp(floats(logits[index] - peak)))
        op.out[row] = peak + log(mass)
    return 0


def entry_points(real: str) -> dict[str, Callable[[int], int]]:
    return {"draw": draw, "normalise": normalise}
