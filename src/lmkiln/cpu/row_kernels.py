"""Kernels that treat each row on its own. Each does share `part` of `parts`."""

from lmkiln.cpu.instructions import POSITION, ROW_FIELDS, TOKEN, Embed, Linear, Mix, Norm
from lmkiln.jit.abi import F32, LANES
from lmkiln.jit.maths import LOWEST, dot, exp, row_statistics, share
from lmkiln.jit.vector import floats, fma, given, inlined, inverse_root, kernel, largest, load, store, view


@kernel
def embed(op: Embed, part: int, parts: int) -> None:
    for row in share(op.rows[0], part, parts):
        token, position = op.table[row * ROW_FIELDS + TOKEN], op.table[row * ROW_FIELDS + POSITION]
        out = op.out + row * op.stride
        for index in range(0, op.stride, LANES):
            value = load(op.tokens, token * op.stride + index) if token >= 0 else load(out, index)
            if given(op.positions):
                value += load(op.positions, position * op.stride + index)
            store(out, index, value)


@inlined
def normalise(op: Norm | Linear, row: int, out: F32) -> None:
    source = op.source + row * op.stride
    mean, scale = row_statistics(source, op.width, op.centered, op.eps)
    for index in range(0, op.stride, LANES):
        store(
            out, index, fma((load(source, index) - mean) * scale, load(op.gain, index), load(op.shift, index))
        )


@kernel
def norm(op: Norm, part: int, parts: int) -> None:
    for row in share(op.rows[0], part, parts):
        normalise(op, row, op.out + row * op.stride)


@kernel
def mix(op: Mix, part: int, parts: int, thread: int) -> None:
    weights = op.scratch + thread * op.scratch_stride
    for row in share(op.rows[0], part, parts):
        at, peak, mass = row * op.stride, LOWEST, 0.0
        for number in range(op.count):
            source = view(op.sources[number], "f32") + at
            weights[number] = op.probe_scale * dot(op.probe + row * op.probe_stride, source, op.stride)
            if op.eps:
                weights[number] *= inverse_root(dot(source, source, op.stride) / op.width + op.eps)
            peak = max(peak, weights[number])
        for number in range(op.count):
            weights[number] = largest(exp(floats(weights[number] - peak)))
            mass += weights[number]
        for index in range(at, at + op.stride, LANES):
            value = floats(0.0)
            for number in range(op.count):
                value = fma(load(view(op.sources[number], "f32"), index), weights[number], value)
            value *= op.mix_scale / mass
            store(op.out, index, fma(load(op.base, index), op.base_scale, value) if given(op.base) else value)
