"""The head and its cross-entropy together, a few rows at a time, so that all the logits never exist at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.nn import ops

# On a CPU a chunk should stay in the caches; a GPU wants fewer, larger launches.
_CPU_CHUNK_LOGITS = 1 << 22
_GPU_CHUNK_LOGITS = 1 << 27
_MIN_CHUNK_ROWS = 512  # below this, summing the head's gradient costs more than making it


def head_loss(hidden: Tensor, head: Tensor, targets: Tensor, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """Summed over the targets that count: the loss to train on, and the loss without smoothing."""
    learning = torch.is_grad_enabled() and (hidden.requires_grad or head.requires_grad)
    objective, plain = _HeadLoss.apply(  # type: ignore[no-untyped-call]
        hidden.flatten(0, -2), head, targets.flatten(), smoothing, learning
    )
    return objective, plain


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, smoothing: float, learning: bool
    ) -> tuple[Tensor, Tensor]:
        backend, classes, dtype = ops.current(), len(head), ops.compute_dtype(hidden)
        weight = head.to(dtype)
        if padding := -classes % backend.vocabulary_multiple:
            weight = F.pad(weight, (0, 0, 0, padding))
        budget = _CPU_CHUNK_LOGITS if hidden.is_cpu else _GPU_CHUNK_LOGITS
        chunks = -(-len(hidden) // max(_MIN_CHUNK_ROWS, budget // classes)) or 1
        losses, hidden_gradients = [], []
        head_gradient = torch.zeros_like(head) if learning and head.requires_grad else None
        for rows, wanted in zip(hidden.to(dtype).chunk(chunks), targets.chunk(chunks), strict=True):
            logits = rows @ weight.T
            losses.append(backend.logit_gradients(logits, wanted, classes, smoothing))
            if learning:
                hidden_gradients.append(logits @ weight)
            if head_gradient is not None:
                head_gradient += (logits.T @ rows)[:classes]
        ctx.save_for_backward(torch.cat(hidden_gradients) if learning else None, head_gradient)
        objective, plain = (row.sum() for row in torch.cat(losses, dim=1))
        ctx.mark_non_differentiable(plain)
        return objective, plain

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (None if gradient is None else gradient * scale for gradient in ctx.saved_tensors)
        return *scaled, None, None, None
