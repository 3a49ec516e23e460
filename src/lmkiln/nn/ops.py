"""The model's arithmetic, in plain PyTorch.

This is the definition. For training on a CPU, `using` swaps in a subclass with fused kernels.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lmkiln.core.blocks import GATE_FUNCTIONS, AttentionSpec
from lmkiln.core.spec import IGNORED
from lmkiln.nn.context import Context

# All but cuDNN's, which makes a new plan for each length, and so at every token of a reply.
_ANY_LENGTH_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Ops:
    vocabulary_multiple = 1  # what `logit_gradients` needs the number of columns to be a multiple of

    def seed_dropout(self, seed: int, first_sequence: int) -> None:
        """Fix the next pass's dropout, for the rows of a batch from this one on. Here torch's generator does."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def product(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        """Of two matrices, where no gradient is needed."""
        return left @ right if bias is None else torch.addmm(bias, left, right)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, centered: bool, eps: float) -> Tensor:
        if centered:
            return F.layer_norm(x, weight.shape, weight, bias, eps)
        return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)

    def activate(self, x: Tensor, kind: str) -> Tensor:
        if kind in GATE_FUNCTIONS:
            gate, value = x.chunk(2, dim=-1)
            return Ops.activate(self, gate, GATE_FUNCTIONS[kind]) * value
        if kind == "silu":
            return F.silu(x)
        if kind == "relu2":
            return F.relu(x).square()
        return F.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")

    def add(self, stream: Tensor | None, update: Tensor, dropout: float) -> Tensor:
        """`update` after dropout, added to `stream` if there is one."""
        update = F.dropout(update, dropout) if dropout else update
        return update if stream is None else stream + update

    def depth_weights(self, sources: Sequence[Tensor], probe: Tensor, eps: float) -> Tensor:
        """(batch, time, sources): a softmax of probe . source, each source RMS-normed if `eps` is above 0."""
        scores = [((F.rms_norm(each, each.shape[-1:], eps=eps) if eps else each) * probe).sum(-1) for each in sources]
        return torch.stack(scores, dim=-1).softmax(-1)

    def mix(
        self,
        sources: Sequence[Tensor],
        probe: Tensor,
        eps: float,
        base: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """The sources' mean under `depth_weights`: added to `base`, or a `gate` of the way from `base` to it."""
        weights = self.depth_weights(sources, probe, eps)
        mixed = (torch.stack(list(sources), dim=-1) * weights[..., None, :]).sum(-1)
        return mixed if base is None else base + (mixed if gate is None else gate * (mixed - base))

    def attend(
        self,
        qkv: Tensor,
        qk_gains: tuple[Tensor, Tensor] | None,
        rotary: Tensor | None,
        shape: AttentionSpec,
        dropout: float,
        layer: int,
        context: Context,
    ) -> Tensor:
        """From joint queries, keys and values (batch, time, all heads) to the heads' outputs, side by side."""
        parts = qkv.split(list(shape.qkv_widths[:3]), dim=-1)
        query, key, value = (part.unflatten(-1, (-1, shape.head_size)).transpose(1, 2) for part in parts)
        if qk_gains is not None:
            query = Ops.norm(self, query, qk_gains[0], None, False, shape.norm_eps)
            key = Ops.norm(self, key, qk_gains[1], None, False, shape.norm_eps)
        if rotary is not None:
            query, key = _rotate(query, rotary), _rotate(key, rotary)
        if shape.scale != shape.head_size**-0.5:
            query = query * (shape.scale * shape.head_size**0.5)
        if context.cache is not None and shape.window and context.causal:
            key, value = _slide(key, value, shape.window - 1, layer, context)
        elif context.cache is not None:
            key, value = context.cache.extend(layer, key, value)
        unmasked = context.segments is None and context.cache is None and context.distances is None
        unmasked = unmasked and not 0 < shape.window < key.shape[2]
        if context.trace is not None:
            scores = query @ key.repeat_interleave(shape.heads // shape.kv_heads, dim=1).mT
            scores = scores.float() * shape.head_size**-0.5 + context.bias(key.shape[2], torch.float32, shape.window)
            context.trace.attention.append(scores.softmax(-1))
        group = shape.heads // shape.kv_heads
        if unmasked and (query.dtype != torch.float32 or query.is_cpu):
            mixed = F.scaled_dot_product_attention(
                query, key, value, dropout_p=dropout, is_causal=context.causal, enable_gqa=group > 1
            )
        else:
            bias = None if unmasked else context.bias(key.shape[2], compute_dtype(query), shape.window)
            mixed = _attend_ungrouped(query, key, value, bias, dropout, unmasked and context.causal)
        return mixed.transpose(1, 2).flatten(2)

    def convolve(self, x: Tensor, taps: Tensor, before: Tensor | None, places: Tensor | None) -> Tensor:
        """x (batch, time, channels) by its `taps` (channels, 1, count), of which the last is for the token itself.

        `before` (batch, count - 1, channels) stands before x. `places` (batch, time) count from each text's start.
        """
        time, reach = x.shape[1], taps.shape[2] - 1
        longer = F.pad(x, (0, 0, reach, 0)) if before is None else torch.cat([before, x], dim=1)
        weights = taps[:, 0].T.to(x.dtype)
        total = x * weights[reach]
        for back in range(1, reach + 1):
            earlier = longer[:, reach - back : reach - back + time]
            total = total.addcmul(
                earlier if places is None else earlier * (places >= back)[..., None], weights[reach - back]
            )
        return total

    def logit_gradients(self, logits: Tensor, targets: Tensor, classes: int, smoothing: float) -> Tensor:
        """Return (2, rows): each row's loss with and without label smoothing, 0 where it is ignored.

        The logits are overwritten with the gradient of the first. Columns from `classes` on are padding.
        """
        counts = (targets != IGNORED).float()
        chosen = targets.clamp(min=0)[:, None]
        logs = logits.log_softmax(-1, dtype=torch.float32)
        plain = -logs.gather(1, chosen)[:, 0]
        smoothed = torch.lerp(plain, -logs.mean(-1), smoothing) if smoothing else plain
        gradients = logs.exp_().sub_(smoothing / classes)
        gradients.scatter_add_(1, chosen, torch.full_like(plain, smoothing - 1)[:, None])
        logits.copy_(gradients.mul_(counts[:, None]))
        return torch.stack([smoothed, plain]) * counts


def _slide(key: Tensor, value: Tensor, kept: int, layer: int, context: Context) -> tuple[Tensor, Tensor]:
    """Put the `kept` keys and values from before in front of the new ones. Zeros stand for those before the text."""
    before = context.carried(layer) or (key.new_zeros(*key.shape[:2], kept, key.shape[3]),) * 2
    key, value = torch.cat([before[0], key], dim=2), torch.cat([before[1].to(value.dtype), value], dim=2)
    context.carry(layer, key[:, :, key.shape[2] - kept :], value[:, :, key.shape[2] - kept :])
    return key, value


def _attend_ungrouped(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float, causal: bool
) -> Tensor:
    """Attention with a mask, or in float32: on CUDA, the one fused kernel for those takes no `enable_gqa`.

    With it, torch would fall back to a kernel that holds every score of every head.
    """
    batch, heads, time, size = query.shape
    if (
        time == 1 and not causal and (bias is None or bias.shape[1] == 1)
    ):  # a key head's queries pass as so many tokens, which copies no keys
        query = query.reshape(batch, key.shape[1], -1, size)
    elif (group := heads // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    with sdpa_kernel(_ANY_LENGTH_KERNELS) if query.is_cuda else nullcontext():
        mixed = F.scaled_dot_product_attention(query, key, value, attn_mask=bias, dropout_p=dropout, is_causal=causal)
    return mixed.reshape(batch, heads, time, size)


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Turn each pair (x[i], x[i + size / 2]) by its position's angle. Values past the table's size stay."""
    cos, sin = rotary[:, None].chunk(2, dim=-1)
    first, second, rest = x.tensor_split([cos.shape[-1], rotary.shape[-1]], dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).to(x.dtype)


PLAIN = Ops()
_current = ContextVar("ops", default=PLAIN)


def current() -> Ops:
    return PLAIN if torch.compiler.is_compiling() else _current.get()


@contextmanager
def using(ops: Ops) -> Iterator[None]:
    token = _current.set(ops)
    try:
        yield
    finally:
        _current.reset(token)


def compute_dtype(x: Tensor) -> Any:
    """The format that matrix products on `x` run in."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else x.dtype
