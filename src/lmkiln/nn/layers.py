"""The parts of a layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import signature

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lmkiln.core.dense import Dense
from lmkiln.core.spec import Spec
from lmkiln.nn import ops
from lmkiln.nn.context import Context
from lmkiln.nn.recurrent import Conv, DeltaNet

Parts = Mapping[str, Callable[..., nn.Module]]  # a plug-in's classes, by the names in `Spec.plugins`


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return ops.current().linear(input, self.weight, self.bias)


class Embedding(nn.Embedding):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec.vocab_size, spec.width, _weight=torch.empty(spec.vocab_size, spec.width))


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
        self.shape = shape = spec.attentions[layer]
        self._rotary = None if shape.rotary is None else spec.rotaries.index(shape.rotary)
        self.qkv = Linear(spec.width, sum(shape.qkv_widths), bias=shape.qkv_bias)
        if shape.qk_norm:
            self.q_norm, self.k_norm = Gain(shape.head_size), Gain(shape.head_size)
        self.out = Linear(shape.qkv_widths[0], spec.width, bias=shape.out_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self._attend(self.qkv(x), context)

    def project(self, x: Tensor) -> list[Tensor]:
        """For a plug-in: queries, keys, values and any gates, each (batch, time, size), before norms and rotary."""
        return list(self.qkv(x).split([width for width in self.shape.qkv_widths if width], dim=-1))

    def attend(self, context: Context, *projected: Tensor) -> Tensor:
        """For a plug-in: the rest of the sublayer, on what `project` gave."""
        return self._attend(torch.cat([each.to(projected[0].dtype) for each in projected], dim=-1), context)

    def _attend(self, qkv: Tensor, context: Context) -> Tensor:
        gains = (self.q_norm.weight, self.k_norm.weight) if self.shape.qk_norm else None
        rotary = None if self._rotary is None else context.rotaries[self._rotary]
        dropout = self.spec.dropout if self.training else 0.0
        gates = None
        if self.shape.gate_size:
            qkv, gates = qkv.tensor_split([sum(self.shape.qkv_widths[:3])], dim=-1)
        mixed = ops.current().attend(qkv, gains, rotary, self.shape, dropout, self.layer, context)
        if gates is not None:
            mixed = (mixed.unflatten(-1, (gates.shape[-1], -1)) * gates.sigmoid()[..., None]).flatten(2)
        output: Tensor = self.out(mixed)
        return output


class MLP(nn.Module):
    def __init__(self, spec: Spec, layer: int = 0) -> None:
        super().__init__()
        shape = spec.blocks[layer].mlp
        self.kind = shape.activation
        self.up = Linear(spec.width, shape.up_width, bias=shape.bias)
        self.down = Linear(shape.width, spec.width, bias=shape.bias)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(ops.current().activate(self.up(x), self.kind))
        return output


class DenseStage(nn.Linear):
    def __init__(self, spec: Spec, inputs: int, stage: Dense) -> None:
        super().__init__(inputs, stage.width, stage.bias)
        self.activation = {"none": nn.Identity(), "tanh": torch.tanh, "relu": F.relu, "gelu": F.gelu}[stage.activation]
        self.norm = nn.LayerNorm(stage.width, spec.norm_eps, bias=spec.norm_bias) if stage.normed else nn.Identity()

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.norm(self.activation(super().forward(input)))  # type: ignore[operator]
        return output


def dense_stages(spec: Spec, stages: tuple[Dense, ...]) -> nn.Sequential:
    inputs = [spec.width, *(stage.width for stage in stages)]
    return nn.Sequential(*(DenseStage(spec, *each) for each in zip(inputs, stages, strict=False)))


class Layer(nn.Module):
    """The weights of one block. It has no `forward`, since the residual decides how sublayers are joined."""

    def __init__(self, spec: Spec, index: int, plugin: Parts) -> None:
        super().__init__()
        norm, block = plugin.get("norm", Norm), spec.blocks[index]
        mixers = {"attention": plugin.get("attention", Attention), "conv": Conv, "deltanet": DeltaNet}
        self._mixer, self._scale = block.mixer.module, spec.residual_scale
        self.attention_norm = norm(spec)
        self.add_module(self._mixer, mixers[self._mixer](spec, index))
        self.attention_output_norm = norm(spec) if block.output_norms else None
        self.mlp_norm, self.mlp = norm(spec), plugin["mlp"](spec) if "mlp" in plugin else MLP(spec, index)
        self.mlp_output_norm = norm(spec) if block.output_norms else None
        self._mlp_takes_context = "context" in signature(self.mlp.forward).parameters

    def sublayers(self, context: Context, dropout: float, recompute: bool) -> list["Sublayer"]:
        inputs = context.trace.hidden if context.trace else None
        mixer = partial(getattr(self, self._mixer), context=context)
        mlp = partial(self.mlp, context=context) if self._mlp_takes_context else self.mlp
        return [
            Sublayer(self.attention_norm, mixer, dropout, recompute, inputs, self.attention_output_norm, self._scale),
            Sublayer(self.mlp_norm, mlp, dropout, recompute, None, self.mlp_output_norm, self._scale),
        ]


@dataclass
class Sublayer:
    """One mixer or MLP with its norms, ready to call in this forward pass."""

    norm: Callable[[Tensor], Tensor]
    body: Callable[[Tensor], Tensor]
    dropout: float
    recompute: bool  # in the backward pass, instead of keeping what is inside
    inputs: list[Tensor] | None  # where a trace collects them
    output_norm: Callable[[Tensor], Tensor] | None = None
    scale: float = 1.0

    def __call__(self, x: Tensor, onto: Tensor | None = None, normed: bool = False) -> Tensor:
        """The sublayer's output for `x`, added to `onto` if given. `normed` says that `x` is past the norm."""
        if self.inputs is not None:
            self.inputs.append(x)

        def run(x: Tensor) -> Tensor:
            output = self.body(x if normed else self.norm(x))
            output = output if self.output_norm is None else self.output_norm(output)
            return output if self.scale == 1 else output * self.scale

        output = checkpoint(run, x, use_reentrant=False) if self.recompute else run(x)
        return ops.current().add(onto, output, self.dropout)
