"""`Ops` with fused kernels. Shapes that a kernel does not take go to the plain version."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from lmkiln.core.blocks import GATE_FUNCTIONS, AttentionSpec
from lmkiln.jit.abi import ACTIVATIONS, LANES, round_up
from lmkiln.jit.library import library
from lmkiln.nn.context import Context
from lmkiln.nn.fused import arguments, team
from lmkiln.nn.ops import Ops
from lmkiln.nn.transformer import Transformer

Backward = Callable[..., tuple[Tensor | None, ...]]
Forward = Callable[..., tuple[Tensor, tuple[Tensor | None, ...], Backward]]

_ROWS_PER_TASK = 128  # fewer would take less time than handing them to another thread


class _Kernel(torch.autograd.Function):
    """`forward(*inputs)` returns the output, the tensors to keep, and `backward(gradient, *kept)`."""

    @staticmethod
    def forward(ctx: Any, forward: Forward, *inputs: Tensor | None) -> Tensor:
        output, kept, ctx.run_backward = forward(*(x if x is None else x.contiguous() for x in inputs))
        ctx.save_for_backward(*kept)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.run_backward(gradient.contiguous(), *ctx.saved_tensors)


def apply(forward: Forward, *inputs: Tensor | None) -> Tensor:
    output: Tensor = _Kernel.apply(forward, *inputs)  # type: ignore[no-untyped-call]
    return output


def _rows(x: Tensor) -> tuple[int, int]:
    """The number of rows, and of tasks to share them out in."""
    rows = x.numel() // x.shape[-1]
    return rows, max(1, min(64, rows // _ROWS_PER_TASK))


def _fuses_attention(shape: AttentionSpec) -> bool:
    return shape.head_size % LANES == 0 and shape.turned % (2 * LANES) == 0


def fully_fused(model: Transformer) -> bool:
    """Whether all of the model's dropout happens in these kernels."""
    learns_distances = bool(model.spec.distance_buckets) and model.distances.weight.requires_grad
    return (
        not learns_distances
        and model.spec.width % LANES == 0
        and all(map(_fuses_attention, model.spec.attentions.values()))
    )


def _floats(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32)


class FusedOps(Ops):
    """For float32 weights and residual stream on a CPU, with activations in `dtype`."""

    vocabulary_multiple = LANES

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.library = library("lmkiln.nn.fused.kernels", "bf16" if dtype == torch.bfloat16 else "f32")
        self.seed_dropout(0, 0)

    def seed_dropout(self, seed: int, first_sequence: int) -> None:
        self._seed, self._first_sequence, self._additions = seed, first_sequence, 0

    def _mask_seed(self, site: int, sequence_size: int) -> int:
        """Skips the sequences before ours, so that a batch gets the same masks however it is shared out."""
        start = xxhash.xxh3_64_intdigest(str(site).encode(), self._seed)
        return (start + self._first_sequence * sequence_size * arguments.DROPOUT_STRIDE) % (1 << 32)

    def _run(self, op: tuple[Any, ...], tasks: int) -> None:
        team.run(self.library, op, tasks)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, centered: bool, eps: float) -> Tensor:
        width = x.shape[-1]
        if width % LANES:
            return super().norm(x, weight, bias, centered, eps)
        rows, tasks = _rows(x)
        settings = (rows, width, centered, eps)

        def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
            output, statistics = torch.empty_like(x, dtype=self.dtype), _floats(rows, 2)
            self._run(arguments.Norm(*settings, x, weight, bias, statistics, output), tasks)
            return output, (x, weight, statistics), backward

        def backward(gradient: Tensor, x: Tensor, weight: Tensor, statistics: Tensor) -> Any:
            inner, sums = torch.empty_like(x), _floats(tasks, 2, width)
            self._run(arguments.Norm(*settings, x, weight, None, statistics, None, gradient, inner, sums), tasks)
            weight_gradient, bias_gradient = sums.sum(0)
            return inner, weight_gradient, None if bias is None else bias_gradient

        return apply(forward, x.float(), weight, bias)

    def activate(self, x: Tensor, kind: str) -> Tensor:
        width = x.shape[-1] // (2 if kind in GATE_FUNCTIONS else 1)
        if width % LANES:
            return super().activate(x, kind)
        rows, tasks = _rows(x)

        def forward(x: Tensor) -> Any:
            output = x.new_empty(*x.shape[:-1], width)
            self._run(arguments.Activation(rows, width, ACTIVATIONS[kind], x, output), tasks)
            return output, (x,), backward

        def backward(gradient: Tensor, x: Tensor) -> Any:
            inner = torch.empty_like(x)
            self._run(arguments.Activation(rows, width, ACTIVATIONS[kind], x, inner, gradient), tasks)
            return (inner,)

        return apply(forward, x.to(self.dtype))

    def add(self, stream: Tensor | None, update: Tensor, dropout: float) -> Tensor:
        if update.shape[-1] % LANES or (stream is not None and stream.shape != update.shape):
            return super().add(stream, update, dropout)
        rows, tasks = _rows(update)
        self._additions += 1
        seed = self._mask_seed(-self._additions, update.numel() // len(update))
        settings, streamed = (rows, update.shape[-1], dropout, seed), stream is not None

        def forward(stream: Tensor | None, update: Tensor) -> Any:
            output = _floats(*update.shape)
            self._run(arguments.Add(*settings, update, stream, output), tasks)
            return output, (), backward

        def backward(gradient: Tensor) -> Any:
            inner = torch.empty_like(gradient, dtype=self.dtype)
            self._run(arguments.Add(*settings, inner, gradient=gradient), tasks)
            return gradient if streamed else None, inner

        return apply(forward, None if stream is None else stream.float(), update.to(self.dtype))

    def mix(
        self,
        sources: Sequence[Tensor],
        probe: Tensor,
        eps: float,
        base: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        shape, shared = sources[0].shape, probe.ndim == 1
        if shape[-1] % LANES:
            return super().mix(sources, probe, eps, base, gate)
        (rows, tasks), width, number = _rows(sources[0]), shape[-1], len(sources)
        scales = (1.0, 1.0) if gate is None else (1 - gate.item(), gate.item())

        def run(probe: Tensor, base: Tensor | None, sources: Sequence[Tensor], *rest: Any) -> None:
            addresses = torch.tensor([source.data_ptr() for source in sources])
            settings = (rows, width, number, eps, *scales, 0 if shared else width)
            self._run(arguments.Mix(*settings, addresses, probe, base, *rest), tasks)

        def forward(probe: Tensor, base: Tensor | None, gate: Tensor | None, *sources: Tensor) -> Any:
            output = _floats(*shape)
            run(probe, base, sources, output)
            return output, (probe, base, *sources), backward

        def backward(gradient: Tensor, probe: Tensor, base: Tensor | None, *sources: Tensor) -> Any:
            inner, gates = _floats(number, *shape), _floats(rows)
            probes = _floats(*(tasks, width) if shared else shape)
            run(probe, base, sources, None, gradient, inner, probes, gates, _floats(torch.get_num_threads(), number, 3))
            base_gradient = None if base is None else gradient * scales[0] if gated else gradient
            return (probes.sum(0) if shared else probes, base_gradient, gates.sum(0, True) if gated else None, *inner)

        gated = gate is not None
        return apply(
            forward, probe.float(), None if base is None else base.float(), gate, *(each.float() for each in sources)
        )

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
        size = shape.head_size
        distances = context.distances
        if (
            not _fuses_attention(shape)
            or context.cache
            or context.trace
            or (distances is not None and distances.requires_grad)
        ):
            return super().attend(qkv, qk_gains, rotary, shape, dropout, layer, context)
        batch, time, _ = qkv.shape
        tasks, padded = batch * shape.kv_heads, round_up(time, arguments.QUERY_BLOCK)
        visible = context.within(shape.window)
        first, end = visible if padded == time else F.pad(visible, (0, padded - time), mode="replicate")
        settings = (
            time,
            shape.heads,
            shape.kv_heads,
            size,
            0 if rotary is None else shape.turned,
            shape.scale,
            shape.norm_eps,
            dropout,
            self._mask_seed(layer, shape.heads * padded * time),
        )
        rotary_stride = 0 if rotary is None or len(rotary) == 1 else time * shape.turned
        geometry: tuple[Any, ...] = (
            rotary,
            rotary_stride,
            first,
            end,
            0 if len(first) == 1 else padded,
            context.shared,
        )
        if distances is not None:  # by a query's place less its key's, as far as any two in a row can lie apart
            reach = distances.shape[1] // 2
            distances = distances[:, reach - torch.arange(-padded, padded).clamp(-reach, reach)].float().contiguous()
        geometry += (distances,)

        def run(inputs: tuple[Any, ...], outputs: tuple[Any, ...], gradients: tuple[Any, ...] = ()) -> None:
            room = arguments.attention_scratch(time, size)
            fields: tuple[Any, ...] = (
                *settings,
                *inputs,
                *geometry,
                *outputs,
                _floats(torch.get_num_threads(), room),
                room,
                *gradients,
            )
            self._run(arguments.Attention(*fields), tasks)

        def forward(*inputs: Any) -> Any:
            outputs = inputs[0].new_empty(batch, time, shape.heads * size), _floats(batch, shape.heads, padded)
            run(inputs, outputs)
            return outputs[0], (*inputs, *outputs), backward

        def backward(gradient: Tensor, *kept: Any) -> Any:
            inner, sums = torch.empty_like(kept[0]), _floats(tasks, 2, size)
            run(kept[:3], kept[3:], (gradient, inner, sums))
            return inner, *(sums.sum(0) if qk_gains else (None, None))

        return apply(forward, qkv.to(self.dtype), *(qk_gains or (None, None)))

    def logit_gradients(self, logits: Tensor, targets: Tensor, classes: int, smoothing: float) -> Tensor:
        assert logits.dtype == self.dtype and logits.is_contiguous()
        (rows, tasks), width = _rows(logits), logits.shape[1]
        losses, scratch = _floats(2, rows), _floats(torch.get_num_threads(), width)
        targets = targets.long().contiguous()
        self._run(arguments.Loss(rows, width, classes, smoothing, logits, targets, losses, scratch), tasks)
        return losses
