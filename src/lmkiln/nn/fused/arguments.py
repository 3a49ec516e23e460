"""The arguments of the training kernels. Arrays are contiguous, and widths are whole vectors.

A kernel does one task: a share of the rows, or for attention one key head of one sequence. Sums over
rows are left as one row for each task, so results do not depend on which thread took which task.
With `gradient` (that of the output) given, a kernel runs its backward pass.
"""

from typing import NamedTuple

from lmkiln.jit.abi import F32, I32, I64, Real

QUERY_BLOCK = 32  # queries whose scores are held at a time, so that they stay in a core's cache
PRODUCT_ROWS = 48  # in a task of a product
DROPOUT_STRIDE = 0x9E3779B1  # between the hash inputs of neighbouring elements


class Norm(NamedTuple):
    rows: int
    width: int
    centered: int
    eps: float
    x: F32
    weight: F32
    bias: F32
    statistics: F32  # (rows, 2): mean and inverse deviation
    output: Real = None
    gradient: Real = None
    x_gradient: F32 = None
    weight_gradients: F32 = None  # (tasks, 2, width): weight, then bias


class Activation(NamedTuple):
    rows: int
    width: int  # of the output
    kind: int
    x: Real
    output: Real  # or the gradient of x
    gradient: Real = None


class Add(NamedTuple):
    rows: int
    width: int
    dropout: float
    seed: int
    update: Real  # receives its gradient, going backward
    stream: F32 = None
    output: F32 = None
    gradient: F32 = None


class Mix(NamedTuple):
    rows: int
    width: int
    number: int
    eps: float
    base_scale: float
    mix_scale: float
    probe_stride: int  # 0 if all rows share one
    sources: I64  # addresses of float32 arrays
    probe: F32
    base: F32
    output: F32 = None
    gradient: F32 = None
    source_gradients: F32 = None  # (number, rows, width)
    probe_gradients: F32 = None  # (rows, width), or (tasks, width) for a shared probe
    gate_gradients: F32 = None  # (rows,)
    scratch: F32 = None  # (threads, number, 3)


class Loss(NamedTuple):
    rows: int
    width: int
    classes: int
    smoothing: float
    logits: Real
    targets: I64
    losses: F32  # (2, rows)
    scratch: F32  # (threads, width)


class Strips(NamedTuple):
    """Prepares the right operand of a Product."""

    depth: int
    columns: int
    matrix: F32
    strips: I32  # for each vector of columns, (depth / 2, LANES) pairs of int16
    strip_size: int
    scales: F32  # (2, columns): the scales, then their inverses


class Product(NamedTuple):
    rows: int
    depth: int
    columns: int
    left: F32
    strips: I32
    strip_size: int
    scales: F32
    bias: F32
    output: F32
    scratch: F32  # (threads, PRODUCT_ROWS, depth / 2 + LANES)


class Attention(NamedTuple):
    time: int
    heads: int
    kv_heads: int
    head_size: int
    turned: int
    scale: float
    eps: float
    dropout: float
    seed: int
    qkv: Real  # (batch, time, heads + 2 * kv_heads, head_size)
    q_gain: F32
    k_gain: F32
    rotary: F32  # (batch or 1, time, turned)
    rotary_stride: int  # between sequences
    first: I32  # (batch or 1, padded time): the keys that each query sees
    end: I32
    visible_stride: int
    shared: int  # the first keys, which are seen whatever `first` says
    distances: F32  # (heads, 2 * padded time): a fixed bias, by a query's place less its key's, from -padded time
    output: Real  # (batch, time, heads, head_size)
    log_sums: F32  # (batch, heads, padded time)
    scratch: F32  # (threads, scratch_stride)
    scratch_stride: int
    gradient: Real = None
    qkv_gradient: Real = None
    gain_gradients: F32 = None  # (tasks, 2, head_size)


def attention_scratch(time: int, head_size: int) -> int:
    """Keys, values and their gradients; two tables of scores; five blocks of queries' size; one row."""
    return 4 * time * head_size + 2 * time * QUERY_BLOCK + (5 * QUERY_BLOCK + 1) * head_size
