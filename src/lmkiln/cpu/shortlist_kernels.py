"""The true logits of the tokens that a draft of the head leaves in doubt."""

from lmkiln.cpu.instructions import GROUP, INPUT_GROUP_BYTES, PANEL, Linear, Rescore, group_bytes
from lmkiln.cpu.linear_kernels import quantise_row
from lmkiln.cpu.row_kernels import prepared
from lmkiln.cpu.tile_kernels import quantised_tile
from lmkiln.jit.abi import F32, I32, LANES, Bytes
from lmkiln.jit.maths import LOWEST, clear, copy, dot, threshold
from lmkiln.jit.vector import decoder, fma, inlined, kernel, load, prefetch, square_root, store, transpose, view

# In standard deviations of a draft's error, which is a sum of hundreds of independent roundings. A token is left out
# only if its logit, raised by the first, is still under the last wanted one, lowered by the second.
_RAISED, _LOWERED = 6.0, 2.0
_GROUP_BYTES = group_bytes(8)

_as_linear = decoder(Linear)


@inlined
def _least_drafts(op: Rescore, draft: Linear, row: int, rotated: F32, out: F32) -> None:
    """For each panel, the draft logit below which a token is left out."""
    lowest, last = out + op.error_stride, draft.panels - 1
    clear(out, op.error_stride)
    for group in range(draft.stride // GROUP):
        energy = dot(rotated + group * GROUP, rotated + group * GROUP, GROUP)
        for at in range(0, op.error_stride, LANES):
            store(out, at, fma(load(op.errors, group * op.error_stride + at), energy, load(out, at)))
    for at in range(0, draft.panels, LANES):
        store(out, at, square_root(load(out, at)))
        store(lowest, at, fma(load(out, at), -_LOWERED, load(draft.peaks, row * draft.panels + at)))
    store(lowest, last, LOWEST)  # that panel's padding is no token
    least = threshold(lowest, last, False, op.top[0])
    for at in range(0, draft.panels, LANES):
        store(out, at, fma(load(out, at), -_RAISED, least))


@kernel
def _score(op: Rescore, draft: Linear, row: int, tokens: I32, count: int, inputs: Bytes, scratch: F32) -> None:
    """Gather the tokens into a panel, so that the same tile gives the same sums as for the whole head."""
    groups, words = draft.stride // GROUP, draft.stride >> 2
    results, gathered, panel = scratch, scratch + PANEL, view(scratch + (PANEL + PANEL * words), "i8")
    for number in range(count):
        source = op.weights + tokens[number] * groups * (GROUP + 2)
        copy(gathered + number * words, view(source, "f32"), words)
        for group in range(groups):
            view(panel + group * _GROUP_BYTES, "i16")[number] = view(source + draft.stride, "i16")[group]
    for group in range(groups):
        runs = view(panel + (group * _GROUP_BYTES + 2 * PANEL), "f32")
        for first in range(0, PANEL, LANES):
            transpose(runs + first, PANEL, gathered + (first * words + group * LANES), words)
    quantised_tile(1, 8, (results, panel, inputs, groups * INPUT_GROUP_BYTES, groups, panel, 0))
    for number in range(count):
        draft.out[row * draft.out_stride + tokens[number]] = results[number] + draft.bias[tokens[number]]


@kernel
def rescore(op: Rescore, part: int, parts: int, thread: int) -> None:
    """The parts take turns at the panels, since likely tokens lie together."""
    draft = _as_linear(op.draft)
    rotated, groups = draft.scratch + thread * draft.scratch_stride, draft.stride // GROUP
    inputs, leasts = view(rotated + draft.stride, "i8"), rotated + 2 * draft.stride
    tokens = view(leasts + 2 * (op.error_stride + LANES), "i32")  # two panels' worth: one waits for its memory
    scratch, row_bytes, scored = view(tokens + 4 * PANEL, "f32"), groups * (GROUP + 2), 0
    for row in range(op.rows[0]):
        quantise_row(inputs, prepared(draft, row, rotated), groups, rotated)
        _least_drafts(op, draft, row, rotated, leasts)
        quantise_row(inputs, prepared(_as_linear(op.head), row, rotated), groups, rotated)
        drafts, count = draft.drafts + row * draft.out_stride, 0
        for turn in range((draft.panels - part + parts - 1) // parts):
            panel = turn * parts + part
            if draft.peaks[row * draft.panels + panel] < leasts[panel]:
                continue
            known = count
            for token in range(panel * PANEL, min(op.tokens, (panel + 1) * PANEL)):
                tokens[count] = token
                count += not drafts[token] < leasts[panel]
            for number in range(known, count):
                for line in range(0, row_bytes + 63, 64):
                    prefetch(op.weights, tokens[number] * row_bytes + line)
            scored += count - known
            if count >= 2 * PANEL:
                _score(op, draft, row, tokens, PANEL, inputs, scratch)
                count -= PANEL
                copy(tokens, tokens + PANEL, count)
        for first in range(0, count, PANEL):
            _score(op, draft, row, tokens + first, min(PANEL, count - first), inputs, scratch)
    if part == 0:
        op.top[1] = scored * parts
