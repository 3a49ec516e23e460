"""Training kernels that treat each row on its own."""

from math import log

from lmkiln.jit.abi import GATED, LANES, Vector
from lmkiln.jit.maths import LOWEST, activate, clear, dot, exp, mix_sources, row_statistics, share, source_score
from lmkiln.jit.vector import (
    first_lanes,
    floats,
    fma,
    given,
    inlined,
    kernel,
    lane_numbers,
    largest,
    load,
    maximum,
    store,
    total,
    view,
    where,
)
from lmkiln.nn.fused.arguments import DROPOUT_STRIDE, Activation, Add, Loss, Mix, Norm


@inlined
def dropout_factors(index: int, seed: int, dropout: float) -> Vector:
    """0 or 1 / (1 - dropout), from a hash of each element's number: the backward pass needs no stored mask."""
    bits = (lane_numbers() + index) * DROPOUT_STRIDE + seed
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return where((bits >> 8) < int(dropout * (1 << 24)), 0.0, 1 / (1 - dropout))


@kernel
def norm(op: Norm, task: int, tasks: int, thread: int) -> None:
    width = op.width
    if not given(op.gradient):
        for row in share(op.rows, task, tasks):
            x = op.x + row * width
            mean, scale = row_statistics(x, width, op.centered, op.eps)
            op.statistics[2 * row], op.statistics[2 * row + 1] = mean, scale
            for index in range(0, width, LANES):
                value = (load(x, index) - mean) * scale * load(op.weight, index)
                store(op.output, row * width + index, value + load(op.bias, index) if given(op.bias) else value)
        return
    sums = op.weight_gradients + task * 2 * width
    clear(sums, 2 * width)
    for row in share(op.rows, task, tasks):
        x, gradient = op.x + row * width, op.gradient + row * width
        mean, scale = op.statistics[2 * row], op.statistics[2 * row + 1]
        along, level = floats(0.0), floats(0.0)
        for index in range(0, width, LANES):
            unit, outer = (load(x, index) - mean) * scale, load(gradient, index)
            store(sums, index, fma(outer, unit, load(sums, index)))
            store(sums, width + index, outer + load(sums, width + index))
            inner = outer * load(op.weight, index)
            along = fma(inner, unit, along)
            level += inner
        # The norm undoes any change along its own output, and if centered any change of level.
        along_mean = total(along) / width
        level_mean = total(level) / width if op.centered else 0.0
        for index in range(0, width, LANES):
            unit = (load(x, index) - mean) * scale
            inner = load(gradient, index) * load(op.weight, index)
            store(op.x_gradient, row * width + index, (inner - level_mean - unit * along_mean) * scale)


@kernel
def activation(op: Activation, task: int, tasks: int, thread: int) -> None:
    width, gated = op.width, op.kind >= GATED
    stride = 2 * width if gated else width
    for row in share(op.rows, task, tasks):
        x = op.x + row * stride
        for index in range(0, width, LANES):
            value, slope = activate(op.kind % GATED, load(x, index))
            factor = load(x, width + index) if gated else floats(1.0)
            if given(op.gradient):
                outer = load(op.gradient, row * width + index)
                store(op.output, row * stride + index, outer * factor * slope)
                if gated:
                    store(op.output, row * stride + width + index, outer * value)
            else:
                store(op.output, row * width + index, value * factor)


@kernel
def add(op: Add, task: int, tasks: int, thread: int) -> None:
    for row in share(op.rows, task, tasks):
        for index in range(row * op.width, (row + 1) * op.width, LANES):
            factors = dropout_factors(index, op.seed, op.dropout) if op.dropout else floats(1.0)
            if given(op.gradient):
                store(op.update, index, load(op.gradient, index) * factors)
            else:
                stream = load(op.stream, index) if given(op.stream) else floats(0.0)
                store(op.output, index, fma(load(op.update, index), factors, stream))


@kernel
def mix(op: Mix, task: int, tasks: int, thread: int) -> None:
    width, found = op.width, op.scratch + thread * 3 * op.number
    if given(op.gradient) and not op.probe_stride:
        clear(op.probe_gradients + task * width, width)
    for row in share(op.rows, task, tasks):
        at, probe = row * width, op.probe + row * op.probe_stride
        if not given(op.gradient):
            mass = mix_sources(op.output + at, (op.sources, op.number, at), probe, (width, width), 1.0, op.eps)[1]

            for index in range(at, at + width, LANES):
                value = load(op.output, index) * (op.mix_scale / mass)
                store(op.output, index, fma(load(op.base, index), op.base_scale, value) if given(op.base) else value)
            continue
        # A source's pull is how much the loss rises along it.
        outer, peak, mass, mean_pull = op.gradient + at, LOWEST, 0.0, 0.0
        for number in range(op.number):
            source = view(op.sources[number], "f32") + at
            score, factor = source_score(source, probe, (width, width), op.eps)
            found[3 * number], found[3 * number + 1], found[3 * number + 2] = (score, factor, dot(outer, source, width))
            peak = max(peak, found[3 * number])
        # The weights must sum to 1 exactly, however large the scores: a saved log of their sum would round.
        for number in range(op.number):
            weight = largest(exp(floats(found[3 * number] - peak)))
            mass, mean_pull = mass + weight, mean_pull + weight * found[3 * number + 2]
        mean_pull /= mass
        op.gate_gradients[row] = mean_pull - dot(outer, op.base + at, width) if given(op.base) else 0.0
        probe_gradient = op.probe_gradients + (at if op.probe_stride else task * width)
        if op.probe_stride:
            clear(probe_gradient, width)
        for number in range(op.number):
            source = view(op.sources[number], "f32") + at
            inner = op.source_gradients + (number * op.rows * width + at)
            score, factor = found[3 * number], found[3 * number + 1]
            weight = op.mix_scale * largest(exp(floats(score - peak))) / mass
            along_probe = weight * (found[3 * number + 2] - mean_pull) * factor
            along_source = -along_probe * score * factor / width if op.eps else 0.0
            for index in range(0, width, LANES):
                value = load(source, index)
                store(
                    inner,
                    index,
                    fma(load(outer, index), weight, fma(load(probe, index), along_probe, value * along_source)),
                )
                store(probe_gradient, index, fma(value, along_probe, load(probe_gradient, index)))


@kernel
def loss(op: Loss, task: int, tasks: int, thread: int) -> None:
    weights = op.scratch + thread * op.width
    last = op.width - LANES
    for row in share(op.rows, task, tasks):
        logits, target = op.logits + row * op.width, op.targets[row]
        if not 0 <= target < op.classes:
            op.losses[row] = op.losses[op.rows + row] = 0.0
            clear(logits, op.width)
            continue
        sums = load(logits, last)  # its padding is zero
        peaks = where(first_lanes(op.classes - last), sums, LOWEST)
        store(logits, last, maximum(peaks, -1e30))
        for index in range(0, last, LANES):
            values = load(logits, index)
            peaks = maximum(peaks, values)
            sums += values
        peak, mean = largest(peaks), total(sums) / op.classes
        sums = floats(0.0)
        for index in range(0, op.width, LANES):
            values = exp(load(logits, index) - peak)
            store(weights, index, values)
            sums += values
        mass = total(sums)
        plain = peak + log(mass) - logits[target]
        op.losses[row] = plain + op.smoothing * (logits[target] - mean)
        op.losses[op.rows + row] = plain
        weights[target] -= (1 - op.smoothing) * mass
        for index in range(0, op.width, LANES):
            store(logits, index, fma(load(weights, index), 1 / mass, -op.smoothing / op.classes))
