"""`FusedOps` whose matrix products run in int16."""

from typing import Any

import torch
from torch import Tensor

from lmkiln.jit.abi import LANES
from lmkiln.nn.fused import arguments
from lmkiln.nn.fused.ops import FusedOps, apply


class Int16Ops(FusedOps):
    def __init__(self) -> None:
        super().__init__(torch.float32)

    def product(self, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
        (rows, depth), columns = left.shape, right.shape[1]
        if not left.is_contiguous() and rows > columns and bias is None:  # the smaller operand is quicker to transpose
            return self.product(right.T, left.T).T
        if depth % LANES or columns % LANES or not rows * depth * columns:
            return super().product(left, right, bias)
        # An odd number of cache lines, so that the strips do not evict each other while they are written.
        strips, threads = torch.empty(columns // LANES, (depth // 2 + 1) * LANES), torch.get_num_threads()
        prepared = (strips, strips.shape[1], torch.empty(2, columns))
        self._run(arguments.Strips(depth, columns, right.contiguous(), *prepared), threads)
        output, scratch = torch.empty(rows, columns), torch.empty(threads, arguments.PRODUCT_ROWS, depth // 2 + LANES)
        operands = (left.contiguous(), *prepared, bias, output, scratch)
        self._run(arguments.Product(rows, depth, columns, *operands), -(-rows // arguments.PRODUCT_ROWS))
        return output

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
            return self.product(x, weight.T, bias), (x, weight), backward

        def backward(gradient: Tensor, x: Tensor, weight: Tensor) -> Any:
            return (
                self.product(gradient, weight),
                self.product(gradient.T, x),
                None if bias is None else gradient.sum(0),
            )

        return apply(forward, x.flatten(0, -2).float(), weight, bias).reshape(*x.shape[:-1], len(weight))
