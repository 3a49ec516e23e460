"""The head and its cross-entropy together, a few rows at a time, so that all the logits never exist at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.nn import ops
from lmkiln.nn.lora import FrozenMatrix

# On a CPU a chunk should stay in the caches; a GPU wants fewer, larger launches.
_CPU_CHUNK_LOGITS = 1 << 22
_GPU_CHUNK_LOGITS = 1 << 27
_MIN_CHUNK_ROWS = 512  # below this, summing the head's gradient costs more than making it
_FROZEN_CHUNK_ROWS = 96


def head_loss(
    hidden: Tensor, head: Tensor | FrozenMatrix, targets: Tensor, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Summed over the targets that count: the loss to train on, and the loss without smoothing."""
    return _apply(hidden, head, targets, smoothing, True)


def token_losses(hidden: Tensor, head: Tensor | FrozenMatrix, targets: Tensor) -> Tensor:
    """The loss of each target. The head gets no gradient."""
    return _apply(hidden, head.detach() if isinstance(head, Tensor) else head, targets, 0.0, False)[0]


def _apply(hidden: Tensor, head: Any, targets: Tensor, smoothing: float, summed: bool) -> tuple[Tensor, Tensor]:
    learning = torch.is_grad_enabled() and (hidden.requires_grad or getattr(head, "requires_grad", False))
    objective, plain = _HeadLoss.apply(  # type: ignore[no-untyped-call]
        hidden.flatten(0, -2), head, targets.flatten(), smoothing, learning, summed
    )
    return objective, plain


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Any, targets: Tensor, smoothing: float, learning: bool, summed: bool
    ) -> tuple[Tensor, Tensor]:
        backend, classes, dtype = ops.current(), head.shape[0], ops.compute_dtype(hidden)
        padding, frozen = -classes % backend.vocabulary_multiple, not isinstance(head, Tensor)
        if not frozen:
            weight = F.pad(head.to(dtype), (0, 0, 0, padding)) if padding else head.to(dtype)
        head_gradient = torch.zeros_like(head) if learning and not frozen and head.requires_grad else None
        budget = _CPU_CHUNK_LOGITS if hidden.is_cpu else _GPU_CHUNK_LOGITS
        chunks = -(-len(hidden) // max(_FROZEN_CHUNK_ROWS if frozen else _MIN_CHUNK_ROWS, budget // classes)) or 1
        losses, hidden_gradients = [], []
        for rows, wanted in zip(hidden.to(dtype).chunk(chunks), targets.chunk(chunks), strict=True):
            logits = head.times(rows).to(dtype) if frozen else backend.product(rows, weight.T)
            logits = F.pad(logits, (0, padding)) if frozen and padding else logits
            losses.append(backend.logit_gradients(logits, wanted, classes, smoothing))
            if learning:
                hidden_gradients.append(
                    head.times(logits[:, :classes], True) if frozen else backend.product(logits, weight)
                )
            if head_gradient is not None:
                head_gradient += backend.product(logits.T, rows)[:classes]
        ctx.save_for_backward(torch.cat(hidden_gradients) if learning else None, head_gradient)
        objective, plain = (row.sum() if summed else row.clone() for row in torch.cat(losses, dim=1))
        ctx.mark_non_differentiable(plain)
        return objective, plain

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        scale = scale[:, None] if scale.ndim else scale
        scaled = (None if gradient is None else gradient * scale for gradient in ctx.saved_tensors)
        return *scaled, None, None, None, None
