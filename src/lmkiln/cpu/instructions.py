"""The instructions that kernels run, and the memory layouts that they share with Python.

Activations are float32 rows, padded with zeros to a whole GROUP. Every instruction has `rows`, which points
to a count that is set at each step: either all tokens, or only the first ones, whose outputs are wanted.
"""

from typing import NamedTuple

import numpy as np

from lmkiln.jit.abi import F32, I64, Bytes, Real

# Weights are stored in panels of PANEL output columns. Quantised ones go by groups of GROUP inputs:
# PANEL bfloat16 scales, then for each 4 inputs a run of (PANEL, 4) bytes. In int4 a run is half as long,
# with the second half of the columns in the high nibbles, and a nibble is an index into LEVELS.
PANEL = 32
GROUP = 64
FLOAT_BITS = 0  # in place of 8 or 4: a panel is (inputs, PANEL) Real values
LEVELS = (-45, -34, -27, -21, -16, -11, -7, -3, 1, 5, 9, 14, 19, 25, 32, 41)  # spaced for a bell curve
INPUT_GROUP_BYTES = GROUP + 12  # a group of activations: int8 values, a float32 scale, two words of starting sums

# AVX2 sums products in int16, which is twice as fast as widening each pair of them. One such sum takes half of a
# group, and of each 4 values there the first two or the last two. Those 16 values of either operand are scaled to a
# length of at most SHORT_LENGTH, which rounding raises by 2 at most. Their dot product is then within 181 ** 2, so it
# fits, and so does one with any 16 LEVELS.
SHORT_LENGTH = 179

# A cache is found by three words: the address of its blocks, that of a ring of blocks for the layers that have a
# window, and how many blocks go round that ring.
BLOCKS_AT, RING_AT, RING_SIZE = range(3)
# A block is of BLOCK tokens. For each layer and key head, it holds
# keys (head_size, BLOCK), then values (BLOCK, head_size), then room for a float32 scale for each of both.
BLOCK = 64
QUERY_TILE = 24  # queries that share one pass over the cache

# The columns of the table that describes a step's rows. A row sees the cache slots FIRST to END, and
# stores its own key at FIRST + POSITION. A TOKEN below 0 means that its embedding is already in place.
# A CACHE of 0 marks a short text of an encoder, whose rows stand together and attend without a cache.
SHORT_TEXT = 64
TOKEN, POSITION, CACHE, FIRST, END = range(5)
ROW_FIELDS = 5

# The columns of the table that describes a step's sequences to recurrent layers. A sequence has the positions START
# to STOP_AT. The first UNWANTED of them are in the rows from UNWANTED_AT, and the others in those from WANTED_AT.
# STATE is an address, or 0 to keep nothing. The matrices there have seen the tokens before SETTLED, and are to see
# those before SETTLING. Later ones may be taken back, so they are kept only among the recent inputs.
STATE, START, STOP_AT, UNWANTED, UNWANTED_AT, WANTED_AT, SETTLED, SETTLING = range(8)
SEQUENCE_FIELDS = 8
STRIP = 32  # columns of a DeltaNet's matrix that lie together, and stay in a core's first cache while tokens pass
STRIP_TOKENS = 32  # that pass at a time

# The int64 words that a team shares; those that different threads write are 128 bytes apart.
DONE = 0
LIMIT, PROGRAM, BASE, CLAIM_SIZE, THREADS, YIELD, LENGTH, STOP = range(16, 24)
LANES_AT, LANE_WORDS = 32, 16
SLOTS = 4  # each thread's share of an instruction can be claimed in this many parts

INSTRUCTION_BYTES = 320  # a Header, then its fields
HEADER_BYTES = 32

Buffer = np.ndarray  # (rows, padded width) float32


class Source(NamedTuple):
    """What an instruction reads."""

    rows: Buffer
    mix: np.ndarray | None = None  # an encoded Mix, with `rows` as its base


def head_block_size(head_size: int) -> int:
    """In values, of two bytes or more each."""
    return 2 * BLOCK * (head_size + 2)


def group_bytes(bits: int) -> int:
    return PANEL * (2 + GROUP * bits // 8)


class Header(NamedTuple):
    kind: int  # its number in KINDS
    weights: Bytes  # of the next Linear, for threads to prefetch while they wait
    panels: int
    panel_bytes: int


class Embed(NamedTuple):
    rows: I64
    table: I64
    tokens: Real
    scale: float
    positions: Real
    vocabulary: int  # a TOKEN is so much above its id if it is in a pair's second text
    second_text: F32
    out: F32
    stride: int


class Norm(NamedTuple):
    rows: I64
    source: F32
    mix: Bytes  # an encoded Mix, or None
    stride: int
    width: int
    gain: F32  # None for no norm
    shift: F32
    centered: int
    eps: float
    onto: F32  # if given, it is added, and the source is overwritten
    out: F32


class Linear(NamedTuple):
    """out = onto + activation(norm(source) @ weights + bias). The fields up to `eps` are those of Norm."""

    rows: I64
    source: F32
    mix: Bytes  # an encoded Mix, or None
    stride: int
    width: int
    gain: F32  # None for no norm
    shift: F32
    centered: int
    eps: float
    weights: Bytes
    bits: int
    panels: int
    panel_bytes: int
    bias: F32
    activation: int  # for a gated one, a panel holds PANEL / 2 gates, then their values
    onto: F32
    out: F32
    out_stride: int
    scratch: F32  # for each thread: a row, a panel's results, then the inputs as the tiles read them
    scratch_stride: int
    # For a draft of the head, the results go to `drafts`, and `out` gets the lowest number.
    drafts: F32 = None
    peaks: F32 = None  # (rows, panels): each panel's largest result


class Rescore(NamedTuple):
    """After a 4-bit draft of the head, give the true logit to each token that may be among a row's `top`."""

    rows: I64
    draft: Bytes  # an encoded Linear
    head: Bytes  # another
    weights: Bytes  # for each token, the int8 values that its panel has, then their scales
    tokens: int
    top: I64  # how many; the kernel writes after it about how many tokens it scored
    errors: F32  # (groups, error_stride): the largest mean square of a token's rounding in the draft, by panel
    error_stride: int


class Attention(NamedTuple):
    rows: I64
    stores: int  # put the rows' keys and values into their caches
    attends: int  # both at once is right only if no two rows share a cache
    table: I64
    qkv: F32
    qkv_stride: int
    heads: int
    kv_heads: int
    head_size: int  # with padding
    true_head_size: int
    scale: float
    window: int
    ringed: int  # whether its keys are in the cache's ring
    gate_size: int  # for each head, after the values: 0, 1 or head_size
    q_gain: F32
    k_gain: F32
    eps: float
    rotary: F32
    turned: int  # with padding
    distances: F32  # the middle of the first of (2, heads) rows of biases: by key less query, then by query less key
    distance_stride: int
    head_stride: int
    layer_offset: int  # within a block of the cache, in values
    block_stride: int
    out: F32
    out_stride: int
    scratch: F32  # for each thread: queries, their results, their sums, their scores
    scratch_stride: int


class Recurrent(NamedTuple):
    """A short convolution, or with `heads` a DeltaNet. A row of its source is a run of units, which are independent.

    A convolution's unit is GROUP channels each of b, c and x. A DeltaNet's is a query and a key; the values of the
    heads that share them; those heads' gates; then their step sizes and their rates of decay.
    """

    rows: I64
    sequences: I64  # their number, then their table
    source: F32
    stride: int
    units: int
    unit_width: int
    taps: int
    weights: F32  # (taps, the units' convolved channels)
    bias: F32
    zeros: F32  # what stands before a text
    recent: int  # rows of the source that a state keeps, in a ring
    state_offset: int  # of that ring, in floats. The matrices follow it
    heads: int  # in a unit
    key_size: int  # with padding, as is the next
    value_size: int
    true_key_size: int
    true_value_size: int
    log_decay: F32
    rate_bias: F32
    gain: F32
    eps: float
    out: F32
    out_stride: int
    scratch: F32  # for each thread: a unit's matrices, then STRIP_TOKENS convolved rows
    scratch_stride: int


class Mix(NamedTuple):
    """What a Norm or Linear can read in place of its source, which is then called the base:

    base_scale * base + sum_scale * (the sources' sum) + mix_scale * (their mean under a softmax of probe . source)
    """

    sources: I64  # addresses
    number: int
    probe: F32
    probe_stride: int  # 0 if all rows share one
    probe_scale: float
    eps: float  # above 0, each source is scored after an RMS norm
    base_scale: float
    sum_scale: float
    mix_scale: float


KINDS = (Embed, Norm, Linear, Attention, Recurrent, Rescore)


class Frozen(NamedTuple):
    """No instruction, but the kernel that trains adapters: out = x @ int8 weights + bias + low @ up."""

    rows: int
    x: Real
    inputs: int  # a multiple of GROUP
    weights: Bytes
    outputs: int  # a multiple of PANEL
    bias: F32
    low: F32  # (rows, rank)
    up: F32  # (rank, outputs)
    rank: int
    out: Real
    scratch: F32  # for each thread: a row, a tile of results, then the quantised inputs
    scratch_stride: int
