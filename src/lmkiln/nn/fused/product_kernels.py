"""Matrix products in int16, which AVX2 multiplies twice as fast as float32.

Each row of the left operand and each column of the right one is scaled to a length of FULL_LENGTH. No sum can then
overflow int32, and a value is kept to about 12 bits where bfloat16 would keep 8.
"""

from lmkiln.jit.abi import LANES
from lmkiln.jit.maths import FULL_LENGTH, nearest, share, to_full_length
from lmkiln.jit.matmul import matmul
from lmkiln.jit.vector import fma, given, kernel, load, square_root, store
from lmkiln.nn.fused.arguments import PRODUCT_ROWS, Product, Strips


@kernel
def strips(op: Strips, task: int, tasks: int, thread: int) -> None:
    own, factors = share(op.columns // LANES, task, tasks), op.scales + op.columns
    for strip in own:
        store(factors, strip * LANES, 1e-30)
    for row in range(op.depth):
        for strip in own:
            value = load(op.matrix, row * op.columns + strip * LANES)
            store(factors, strip * LANES, fma(value, value, load(factors, strip * LANES)))
    for strip in own:
        scale = square_root(load(factors, strip * LANES)) * (1 / FULL_LENGTH)
        store(op.scales, strip * LANES, scale)
        store(factors, strip * LANES, 1.0 / scale)
    for pair in range(op.depth >> 1):
        for strip in own:
            source, factor = op.matrix + (2 * pair * op.columns + strip * LANES), load(factors, strip * LANES)
            first, second = nearest(load(source, 0), factor), nearest(load(source, op.columns), factor)
            store(op.strips, strip * op.strip_size + pair * LANES, (first & 0xFFFF) + (second << 16))


@kernel
def product(op: Product, task: int, tasks: int, thread: int) -> None:
    start, pairs = task * PRODUCT_ROWS, op.depth >> 1
    rows, stride = min(PRODUCT_ROWS, op.rows - start), pairs + LANES
    left, results = op.scratch + thread * PRODUCT_ROWS * stride, op.output + start * op.columns
    for row in range(rows):
        left[row * stride + pairs] = to_full_length(left + row * stride, op.left + (start + row) * op.depth, op.depth)
    for column in range(0, op.columns, LANES):
        right = (op.strips + column // LANES * op.strip_size, LANES)
        matmul((results + column, op.columns), (left, stride, 1), right, (rows, LANES, pairs), False, None)
        scale = load(op.scales, column)
        for row in range(rows):
            value = load(results, row * op.columns + column) * scale
            store(results, row * op.columns + column, value + load(op.bias, column) if given(op.bias) else value)
