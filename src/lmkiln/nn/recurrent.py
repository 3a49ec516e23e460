"""The mixers that keep a state of a fixed size in place of keys: short convolutions, and gated DeltaNet."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lmkiln.core.blocks import ConvSpec, DeltaNetSpec
from lmkiln.core.spec import Spec
from lmkiln.nn import ops
from lmkiln.nn.context import Context

_CHUNK = 64  # tokens whose effects on each other are solved for at once
_LENGTH_EPS = 1e-6  # under the root of a query's or key's length


class Taps(nn.Module):
    def __init__(self, channels: int, count: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, count))
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None

    def forward(self, x: Tensor, before: Tensor | None, context: Context) -> tuple[Tensor, Tensor]:
        """The convolved `x`, and what will stand before the next tokens."""
        places = None if context.segments is None else context.slots - context.visible[0]
        convolved, reach = ops.current().convolve(x, self.weight, before, places), self.weight.shape[2] - 1
        if before is None:
            before = x.new_zeros(len(x), reach, x.shape[2])
        recent = torch.cat([before, x[:, -reach:]], dim=1)[:, -reach:]
        return convolved if self.bias is None else convolved + self.bias, recent


class Conv(nn.Module):
    def __init__(self, spec: Spec, layer: int) -> None:
        super().__init__()
        self.layer, shape = layer, cast(ConvSpec, spec.blocks[layer].mixer)
        self.input = nn.Linear(spec.width, 3 * shape.channels, bias=shape.bias)
        self.taps = Taps(shape.channels, shape.taps, shape.bias)
        self.out = nn.Linear(shape.channels, spec.width, bias=shape.bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        (before,) = context.carried(self.layer) or (None,)
        first_gate, second_gate, values = self.input(x).chunk(3, dim=-1)
        convolved, recent = self.taps(first_gate * values, before, context)
        context.carry(self.layer, recent)
        output: Tensor = self.out(second_gate * convolved)
        return output


class DeltaNet(nn.Module):
    def __init__(self, spec: Spec, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.shape = shape = cast(DeltaNetSpec, spec.blocks[layer].mixer)
        self.input = nn.Linear(spec.width, sum(shape.in_widths), bias=False)
        self.taps = Taps(sum(shape.in_widths[:3]), shape.taps, False)
        # At the start, the heads remember from about 2 to 200 tokens.
        self.log_decay = nn.Parameter(torch.linspace(-0.35, -5, shape.heads))
        self.rate_bias = nn.Parameter(torch.zeros(shape.heads))
        self.norm = nn.RMSNorm(shape.value_size, shape.norm_eps)
        self.out = nn.Linear(shape.in_widths[2], spec.width, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        shape, widths = self.shape, list(self.shape.in_widths)
        before, matrices = context.carried(self.layer) or (None, None)
        qkv, gate, step, rate = self.input(x).split([sum(widths[:3]), *widths[3:]], dim=-1)
        qkv, recent = self.taps(qkv, before, context)
        with torch.autocast(x.device.type, enabled=False):
            query, key, value = F.silu(qkv.float()).split(widths[:3], dim=-1)
            query, key = (
                _unit(each.unflatten(-1, (shape.key_heads, -1))).repeat_interleave(shape.heads // shape.key_heads, 2)
                for each in (query, key)
            )
            log_decay = -self.log_decay.exp() * F.softplus(rate.float() + self.rate_bias)
            inputs = (query * shape.key_size**-0.5, key, value.unflatten(-1, (shape.heads, -1)))
            starts = None if context.segments is None else context.visible[0]
            mixed, matrices = delta_rule(*inputs, step.float().sigmoid(), log_decay, matrices, starts)
            gated = self.norm(mixed).flatten(2) * F.silu(gate.float())
        context.carry(self.layer, recent, matrices)
        output: Tensor = self.out(gated)
        return output


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _LENGTH_EPS).rsqrt()


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    log_decay: Tensor,
    state: Tensor | None,
    starts: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """For each token: state *= decay; state += key x step * (value - key @ state); output = query @ state.

    The inputs are (batch, time, heads, ...), and the state (batch, heads, key size, value size). `starts` (batch, time)
    has the first token of each one's text, before which it sees nothing. Within a chunk, what the tokens write depends
    on each other by a triangular system, so only the chunks need a loop.
    """
    time, size = query.shape[1], min(_CHUNK, query.shape[1])
    padding = -time % size  # of tokens that neither write nor decay

    def chunked(x: Tensor) -> Tensor:
        """(chunks, batch, heads, size, features)"""
        return torch.unflatten(F.pad(x, (0, 0, 0, 0, 0, padding)), 1, (-1, size)).permute(1, 0, 3, 2, 4).contiguous()

    query, key, value, step, log_decay = map(chunked, (query, key, value, step[..., None], log_decay[..., None]))
    linked = torch.ones(size, size, dtype=torch.bool, device=key.device).tril()
    from_before = log_decay.cumsum(3).exp()  # what is left at each token of the state before its chunk
    if starts is not None:
        firsts = F.pad(starts, (0, padding), mode="replicate").unflatten(1, (-1, size)).transpose(0, 1)
        firsts = (firsts - size * torch.arange(len(key), device=key.device)[:, None, None])[:, :, None, :, None]
        linked, from_before = linked & (torch.arange(size, device=key.device) >= firsts), from_before * (firsts < 0)
    # Summed for each pair, since a difference of two totals would lose its precision after a strong decay.
    between = log_decay.expand(*key.shape[:-1], size).tril(-1).cumsum(3).exp() * linked
    sides = step * torch.cat([value, from_before * key], dim=-1)
    solved = torch.linalg.solve_triangular(step * (key @ key.mT) * between, sides, upper=False, unitriangular=True)
    parts = (
        *solved.split([value.shape[-1], key.shape[-1]], dim=-1),
        from_before * query,
        (query @ key.mT) * between,
        from_before[..., -1:, :],
        key.mT * between[..., -1:, :],
    )
    outputs = []
    state = key.new_zeros(*key.shape[1:3], key.shape[-1], value.shape[-1]) if state is None else state
    for wanted, probes, reading, scores, lasting, writing in zip(*(part.unbind() for part in parts), strict=True):
        written = wanted - probes @ state
        outputs.append(reading @ state + scores @ written)
        state = lasting * state + writing @ written
    return torch.cat(outputs, dim=2).transpose(1, 2)[:, :time], state
