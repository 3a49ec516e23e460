"""Low-rank adapters on the layers' matrices (Hu et al., 2021)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lmkiln.core.adapters import SCALE


class FrozenMatrix(Protocol):
    """(outputs, inputs), in whatever form multiplies fastest."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # of its results

    def times(
        self, x: Tensor, back: bool = False, bias: Tensor | None = None, low_rank: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """x @ matrix.T, or going `back` x @ matrix, plus the bias and the product of `low_rank`."""


class FloatMatrix(nn.Module):
    weight: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("weight", weight, persistent=False)
        self.shape: tuple[int, ...] = tuple(weight.shape)
        self.dtype = weight.dtype

    def times(
        self, x: Tensor, back: bool = False, bias: Tensor | None = None, low_rank: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        weight = self.weight.T if back else self.weight
        output = nn.functional.linear(x.to(self.dtype), weight, None if bias is None else bias.to(self.dtype))
        return output.addmm_(low_rank[0], low_rank[1].to(self.dtype)) if low_rank else output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: FrozenMatrix, bias: Tensor | None, x: Tensor, down: Tensor | None, up: Tensor | None
    ) -> Tensor:
        ctx.matrix, x = matrix, x.to(matrix.dtype)
        if down is None or up is None:
            return matrix.times(x, False, bias)
        low = (x @ down.to(x.dtype).T).mul_(SCALE)
        ctx.save_for_backward(x, low, down, up)
        return matrix.times(x, False, bias, (low, up.T))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not (saved := ctx.saved_tensors):
            return None, None, ctx.matrix.times(gradient, True), None, None
        x, low, down, up = saved
        inner = (gradient @ up.to(x.dtype)).mul_(SCALE)
        passed = ctx.matrix.times(gradient, True, None, (inner, down)) if ctx.needs_input_grad[2] else None
        return None, None, passed, inner.T @ x, (low.T @ gradient).T


class Adapted(nn.Module):
    """A frozen linear layer plus `up @ down`, which starts at zero. With a rank of 0 it has no adapter."""

    def __init__(self, matrix: FrozenMatrix, bias: nn.Parameter | None, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        self.matrix, self.bias, self.active = matrix, bias, rank > 0
        outputs, inputs = matrix.shape
        if rank:
            self.down = nn.Parameter(torch.randn(rank, inputs, generator=generator) * inputs**-0.5)
            self.up = nn.Parameter(torch.zeros(outputs, rank))

    def forward(self, x: Tensor) -> Tensor:
        adapter = (self.down, self.up) if self.active else (None, None)
        output: Tensor = _Product.apply(self.matrix, self.bias, x.flatten(0, -2), *adapter)  # type: ignore[no-untyped-call]
        return output.view(*x.shape[:-1], -1)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    adapted = [module for module in model.modules() if isinstance(module, Adapted) and module.active]
    for module in adapted:
        module.active = False
    try:
        yield
    finally:
        for module in adapted:
            module.active = True
