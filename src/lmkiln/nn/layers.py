"""The parts of a layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmkiln.core.spec import Spec
from lmkiln.nn import ops
from lmkiln.nn.context import Context

Parts = Mapping[str, Callable[..., nn.Module]]  # a plug-in's classes for "attention", "mlp", "norm" and "residual"


class Gain(nn.Module):
    """The learned scale of a norm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))


class Norm(Gain):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec.width)
        self.spec = spec
        self.bias = nn.Parameter(torch.zeros(spec.width)) if spec.norm_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.current().norm(x, self.weight, self.bias, self.spec.norm == "layer", self.spec.norm_eps)


class Attention(nn.Module):
    def __init__(self, spec: Spec, layer: int) -> None:
        super().__init__()
        self.spec, self.layer = spec, layer
        self.shape = shape = spec.blocks[layer].mixer
        self._rotary = None if shape.rotary is None else spec.rotaries.index(shape.rotary)
        self.qkv = nn.Linear(spec.width, sum(shape.qkv_widths), bias=shape.qkv_bias)
        if shape.qk_norm:
            self.q_norm, self.k_norm = Gain(shape.head_size), Gain(shape.head_size)
        self.out = nn.Linear(shape.qkv_widths[0], spec.width, bias=shape.out_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        gains = (self.q_norm.weight, self.k_norm.weight) if self.shape.qk_norm else None
        rotary = None if self._rotary is None else context.rotaries[self._rotary]
        dropout = self.spec.dropout if self.training else 0.0
        mixed = ops.current().attend(self.qkv(x), gains, rotary, self.shape, dropout, self.layer, context)
        output: Tensor = self.out(mixed)
        return output


class MLP(nn.Module):
    def __init__(self, spec: Spec, layer: int = 0) -> None:
        super().__init__()
        shape = spec.blocks[layer].mlp
        self.kind = shape.activation
        self.up = nn.Linear(spec.width, shape.up_width, bias=shape.bias)
        self.down = nn.Linear(shape.width, spec.width, bias=shape.bias)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(ops.current().activate(self.up(x), self.kind))
        return output


class Layer(nn.Module):
    """The weights of one block. It has no `forward`, since the residual decides how sublayers are joined."""

    def __init__(self, spec: Spec, index: int, plugin: Parts) -> None:
        super().__init__()
        norm = plugin.get("norm", Norm)
        self.attention_norm, self.attention = norm(spec), plugin.get("attention", Attention)(spec, index)
        self.mlp_norm, self.mlp = norm(spec), plugin["mlp"](spec) if "mlp" in plugin else MLP(spec, index)

    def sublayers(self, context: Context, dropout: float, recompute: bool) -> list["Sublayer"]:
        inputs = context.trace.hidden if context.trace else None
        return [
            Sublayer(self.attention_norm, partial(self.attention, context=context), dropout, recompute, inputs),
            Sublayer(self.mlp_norm, self.mlp, dropout, recompute, None),
        ]


@dataclass
class Sublayer:
    """One attention or MLP with its norm, ready to call in this forward pass."""

    norm: Callable[[Tensor], Tensor]
    body: Callable[[Tensor], Tensor]
    dropout: float
    recompute: bool  # in the backward pass, instead of keeping what is inside
    inputs: list[Tensor] | None  # where a trace collects them

    def __call__(self, x: Tensor, onto: Tensor | None = None, normed: bool = False) -> Tensor:
        """The sublayer's output for `x`, added to `onto` if given. `normed` says that `x` is past the norm."""
        if self.inputs is not None:
            self.inputs.append(x)

        def run(x: Tensor) -> Tensor:
            return self.body(x if normed else self.norm(x))

        output = checkpoint(run, x, use_reentrant=False) if self.recompute else run(x)
        return ops.current().add(onto, output, self.dropout)
