"""The parts of a layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmkiln.nn import ops
from lmkiln.nn.context import Context
from lmkiln.spec import Spec

Parts = Mapping[str, Callable[..., nn.Module]]  # classes for "attention", "mlp", "norm" and "residual"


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
        self.qkv = nn.Linear(spec.width, sum(spec.qkv_widths), bias=spec.qkv_bias)
        if spec.qk_norm:
            self.q_norm, self.k_norm = Gain(spec.head_size), Gain(spec.head_size)
        self.out = nn.Linear(spec.qkv_widths[0], spec.width, bias=spec.out_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        gains = (self.q_norm.weight, self.k_norm.weight) if self.spec.qk_norm else None
        dropout = self.spec.dropout if self.training else 0.0
        mixed = ops.current().attend(self.qkv(x), gains, self.spec, dropout, self.layer, context)
        output: Tensor = self.out(mixed)
        return output


class MLP(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.kind = spec.mlp
        self.up = nn.Linear(spec.width, spec.up_width, bias=spec.mlp_bias)
        self.down = nn.Linear(spec.mlp_width, spec.width, bias=spec.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(ops.current().activate(self.up(x), self.kind))
        return output


class Layer(nn.Module):
    """The weights of two sublayers. The residual decides how they are joined."""

    def __init__(self, spec: Spec, index: int, parts: Parts) -> None:
        super().__init__()
        self.attention_norm, self.attention = parts["norm"](spec), parts["attention"](spec, index)
        self.mlp_norm, self.mlp = parts["norm"](spec), parts["mlp"](spec)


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
