from typing import NamedTuple

from lmkiln.jit.abi import F32, I32

BUCKETS = 128  # the logits are dealt into this many, whose maxima bound the top k from below


class Draw(NamedTuple):
    logits: F32
    size: int
    noise: int  # 53 random bits
    seen_count: int
    allowed: I32  # a bit for each token that may be drawn, or null for all
    seen: I32  # the distinct tokens so far
    penalties: F32  # for each of those, what its presence and frequency in the reply take from its logit
    biased: I32  # tokens with a logit bias
    biases: F32
    biased_count: int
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
