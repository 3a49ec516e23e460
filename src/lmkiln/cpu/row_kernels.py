"""Kernels that treat each row on its own. Each does share `part` of `parts`."""

from lmkiln.cpu.instructions import POSITION, ROW_FIELDS, TOKEN, Embed, Linear, Mix, Norm
from lmkiln.jit.abi import F32, LANES
from lmkiln.jit.maths import mix_sources, row_statistics, share
from lmkiln.jit.vector import decoder, fma, given, inlined, kernel, load, store, view

_as_mix = decoder(Mix)


@kernel
def embed(op: Embed, part: int, parts: int) -> None:
    for row in share(op.rows[0], part, parts):
        token, position = op.table[row * ROW_FIELDS + TOKEN], op.table[row * ROW_FIELDS + POSITION]
        out, second = op.out + row * op.stride, token >= op.vocabulary
        token -= op.vocabulary if second else 0
        for index in range(0, op.stride, LANES):
            value = (load(op.tokens, token * op.stride + index) if token >= 0 else load(out, index)) * op.scale
            if second:
                value += load(op.second_text, index)
            if given(op.positions):
                value += load(op.positions, position * op.stride + index)
            store(out, index, value)


@kernel
def _mixed(op: Mix, base: F32, row: int, widths: tuple[int, int], out: F32) -> None:
    at, probe = row * widths[0], op.probe + row * op.probe_stride
    mass = mix_sources(out, (op.sources, op.number, at), probe, widths, op.probe_scale, op.eps)[1]
    for index in range(0, widths[0], LANES):
        value = fma(load(base, index), op.base_scale, load(out, index) * (op.mix_scale / mass))
        for number in range(op.number if op.sum_scale else 0):
            value = fma(load(view(op.sources[number], "f32"), at + index), op.sum_scale, value)
        store(out, index, value)


@inlined
def prepared(op: Norm | Linear, row: int, out: F32) -> F32:
    """A row of the source after any mix and norm. If there is one, it is in `out`."""
    source = op.source + row * op.stride
    if given(op.mix):
        _mixed(_as_mix(op.mix), source, row, (op.stride, op.width), out)
        source = out
    if not given(op.gain):
        return source
    mean, scale = row_statistics(source, op.width, op.centered, op.eps)
    for index in range(0, op.stride, LANES):
        store(out, index, fma((load(source, index) - mean) * scale, load(op.gain, index), load(op.shift, index)))
    return out


@kernel
def norm(op: Norm, part: int, parts: int) -> None:
    for row in share(op.rows[0], part, parts):
        at = row * op.stride
        normed = prepared(op, row, (op.source if given(op.onto) else op.out) + at)
        for index in range(0, op.stride if given(op.onto) else 0, LANES):
            store(op.out, at + index, load(normed, index) + load(op.onto, at + index))
