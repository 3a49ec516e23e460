from typing import NamedTuple

from lmkiln.jit.abi import F32, I32

BUCKETS = 128  # the logits are dealt into this many, whose maxima bound the top k from below


class Draw(NamedTuple):
    logits: F32
    size: int
    noise: int  # 53 random bits
    seen: I32  # distinct tokens to penalise
    seen_count: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    penalty: float
    values: F32  # three scratch arrays, each longer than the logits rounded up to BUCKETS
    weights: F32
    tokens: I32


class Normalise(NamedTuple):
    logits: F32
    rows: int
    stride: int
    size: int
    out: F32  # for each row, the log of the sum of its exponentials
