"""Vector functions that the inference and training kernels share, accurate to float32."""

from lmkiln.jit.abi import F32, GELU, GELU_TANH, I64, LANES, RELU2, Real, Vector
from lmkiln.jit.vector import (
    absolute,
    bits_of,
    first_lanes,
    floats,
    fma,
    from_bits,
    given,
    inlined,
    inverse_root,
    kernel,
    largest,
    load,
    maximum,
    minimum,
    prefetch,
    store,
    total,
    view,
    where,
)

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's lowest bits
FULL_LENGTH = 32_000.0  # of two vectors of int16, whose dot product then cannot overflow int32
LOWEST = -3.0e38  # stands for minus infinity, but can be subtracted from itself


@inlined
def exp(x: Vector) -> Vector:
    """e ** x as 2 ** n * e ** r, with r small. Exactly 0 below -64, where products would turn subnormal."""
    clamped = minimum(88.0, maximum(-64.0, x))
    shifted = fma(clamped, 1.4426950408889634, ROUNDER)
    n = shifted - ROUNDER
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, clamped))  # ln 2 in two parts keeps r exact
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    return where(x < -64.0, 0.0, series * from_bits((bits_of(shifted) + 127) << 23))


@inlined
def rough_exp2(x: Vector) -> Vector:
    """2 ** x for x up to 60, within 3e-6, in half the instructions of `exp`. It goes no lower than 2 ** -60."""
    clamped = maximum(-60.0, x)
    shifted = clamped + (ROUNDER + 127)  # its lowest bits are then the result's exponent
    r = clamped - (shifted - (ROUNDER + 127))
    series = fma(fma(fma(fma(r, 0.00956051, 0.05591704), r, 0.24024981), r, 0.69312197), r, 0.99999919)  # fitted
    return series * from_bits(bits_of(shifted) << 23)


@inlined
def nearest(x: Vector, factor: float) -> Vector:
    """The integers nearest to x * factor, which must be within 2 ** 22."""
    return bits_of(fma(x, factor, ROUNDER)) - bits_of(ROUNDER)


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(minimum(64.0, 0.0 - x)))


@inlined
def activate(kind: int, x: Vector) -> tuple[Vector, Vector]:
    """An activation function's value and slope."""
    if kind == RELU2:
        positive = maximum(0.0, x)
        return positive * positive, positive + positive
    if kind == GELU:
        # The normal distribution's tail, by formula 7.1.26 of Abramowitz and Stegun (error 1.5e-7).
        t = 1.0 / fma(absolute(x), 0.3275911 * 0.7071067811865476, 1.0)
        series = fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736)
        bell = exp(x * x * -0.5)
        tail = fma(series, t, 0.254829592) * t * bell * 0.5
        below = where(x < 0.0, tail, 1.0 - tail)
        return x * below, fma(x * bell, 0.3989422804014327, below)
    inner, inner_slope = x, floats(1.0)
    if kind == GELU_TANH:  # (1 + tanh(u)) / 2 is sigmoid(2u)
        inner = x * fma(x * x, 0.07135481627260025, 1.5957691216057308)
        inner_slope = fma(x * x, 3 * 0.07135481627260025, 1.5957691216057308)
    gate = sigmoid(inner)
    return x * gate, fma(x * gate * (1.0 - gate), inner_slope, gate)


@inlined
def dot(first: Real, second: Real, count: int) -> float:
    """The dot product of two rows that are padded with zeros to whole vectors."""
    sums = floats(0.0)
    for index in range(0, count, LANES):
        sums = fma(load(first, index), load(second, index), sums)
    return total(sums)


@inlined
def to_shorts(target: F32, source: F32, count: int, factor: float) -> None:
    for index in range(0, count, LANES):
        store(view(target, "i16"), index, nearest(load(source, index), factor))


@inlined
def to_full_length(target: F32, source: F32, size: int) -> float:
    """Turn a row into int16 of FULL_LENGTH, in place if need be, and return its scale."""
    factor = FULL_LENGTH * inverse_root(dot(source, source, size) + 1e-30)
    to_shorts(target, source, size, factor)
    return 1 / factor


@inlined
def row_statistics(row: F32, width: int, centered: int, eps: float) -> tuple[float, float]:
    """The mean (0 unless `centered`) and the inverse deviation that a norm applies to a row."""
    mean = 0.0
    if centered:
        sums = floats(0.0)
        for index in range(0, width, LANES):
            sums += where(first_lanes(width - index), load(row, index), 0.0)
        mean = total(sums) / width
    squares = floats(0.0)
    for index in range(0, width, LANES):
        deviation = where(first_lanes(width - index), load(row, index) - mean, 0.0)
        squares = fma(deviation, deviation, squares)
    return mean, inverse_root(total(squares) / width + eps)


@inlined
def turn(head: F32, rotary: F32, size: int, direction: float) -> None:
    """Turn each pair (head[i], head[i + size / 2]) by the angles whose cosines and sines `rotary` holds."""
    half = size >> 1
    for index in range(0, half, LANES):
        cos, sin = load(rotary, index), load(rotary, half + index) * direction
        first, second = load(head, index), load(head, half + index)
        store(head, index, first * cos - second * sin)
        store(head, half + index, fma(second, cos, first * sin))


@kernel
def prepare_head(
    target: F32, source: Real, sizes: tuple[int, int, int], gain: F32, eps: float, rotary: F32, scale: float
) -> None:
    """A query or key as the scores use it: normed, scaled and turned.

    `sizes` is with and without padding, and how many values are turned.
    """
    size, true_size, turned = sizes
    factor = floats(scale) * (inverse_root(dot(source, source, size) / true_size + eps) if given(gain) else 1.0)
    for index in range(0, size, LANES):
        value = load(source, index) * factor
        store(target, index, value * load(gain, index) if given(gain) else value)
    if given(rotary):
        turn(target, rotary, turned, 1.0)


@inlined
def source_score(source: F32, probe: F32, widths: tuple[int, int], eps: float) -> tuple[float, float]:
    """probe . source, RMS-normed if `eps` is above 0, and the norm's factor. `widths`: with and without padding."""
    products, squares = floats(0.0), floats(0.0)
    for index in range(0, widths[0], LANES):
        value = load(source, index)
        products, squares = fma(value, load(probe, index), products), fma(value, value, squares)
    factor = inverse_root(total(squares) / widths[1] + eps) if eps else 1.0
    return total(products) * factor, factor


@kernel
def mix_sources(
    out: F32, sources: tuple[I64, int, int], probe: F32, widths: tuple[int, int], scale: float, eps: float
) -> tuple[float, float]:
    """Sum the sources, each weighted by exp(scale * its score - peak). Return the peak and the weights' sum.

    `sources` is their addresses, their number, and where the row starts in each.
    """
    addresses, count, at = sources
    peak, mass = LOWEST, 0.0
    for number in range(count):
        source = view(addresses[number], "f32") + at
        score = scale * source_score(source, probe, widths, eps)[0]
        lesser = largest(exp(floats(-abs(score - peak))))
        old, new = (lesser, 1.0) if score > peak else (1.0, lesser)
        peak, mass = max(peak, score), mass * old + new
        for index in range(0, widths[0], LANES):
            value = load(source, index) * new
            store(out, index, fma(load(out, index), old, value) if number else value)
    return peak, mass


@inlined
def share(count: int, part: int, parts: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


@inlined
def copy(target: Real, source: Real, count: int) -> None:
    """Copy `count` numbers, rounded up to whole vectors, converting their format."""
    for index in range(0, count, LANES):
        store(target, index, load(source, index))


@inlined
def fetch(row: F32, count: int) -> None:
    """Ask for all of a row's cache lines at once. From another core, each takes as long as from memory."""
    for index in range(0, count, LANES):
        prefetch(row, index)


@inlined
def clear(target: Real, count: int) -> None:
    for index in range(0, count, LANES):
        store(target, index, 0.0)


@kernel
def threshold(values: F32, count: int, weighted: bool, goal: float) -> float:
    """The highest value such that those from it up have a count, or a sum if `weighted`, of at least `goal`."""
    lowest, highest = floats(-LOWEST), floats(LOWEST)
    for index in range(0, count, LANES):
        vector = load(values, index)
        lowest, highest = minimum(lowest, where(vector > LOWEST, vector, -LOWEST)), maximum(highest, vector)
    # Both bounds are always among the values, so each round rules out at least one.
    low, high = -largest(0.0 - lowest), largest(highest)
    while low < high:
        middle = largest(floats(low / 2 + high / 2))
        middle = middle if middle > low else high
        sums, above, below = floats(0.0), floats(-LOWEST), floats(LOWEST)
        for index in range(0, count, LANES):
            vector = load(values, index)
            sums += where(vector >= middle, vector if weighted else floats(1.0), 0.0)
            above = minimum(above, where(vector >= middle, vector, -LOWEST))
            below = maximum(below, where(vector >= middle, LOWEST, vector))
        if total(sums) >= goal:
            low = -largest(0.0 - above)
        else:
            high = largest(below)
    return low
