"""The parts of one layer, and their tensors. `Spec.blocks` lists a model's layers in these terms.

Both executors and every file format take a layer's shape from its block, so layers need not be alike.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

Shape = tuple[int, ...]
# What a tensor is for. A bias has the role of its matrix.
Role = Literal[
    "embedding",
    "positions",
    "distances",
    "head",
    "classifier",
    "second_text",
    "dense",
    "norm",
    "qkv",
    "qk_norm",
    "attention_out",
    "mixer_in",  # these four belong to convolution and DeltaNet layers
    "mixer_taps",
    "mixer_vector",
    "mixer_out",
    "mlp_up",
    "mlp_down",
    "depth_query",  # these three belong to residuals that attend over depth
    "depth_key",
    "depth_vector",
    "plugin",
]


class TensorSpec(NamedTuple):
    shape: Shape  # a matrix is (outputs, inputs)
    role: Role
    part: "Mixer | MlpSpec | None" = None  # that it belongs to


def module_tensors(name: str, weight: TensorSpec, bias: bool = False) -> dict[str, TensorSpec]:
    tensors = {f"{name}.weight": weight}
    if bias:
        tensors[f"{name}.bias"] = weight._replace(shape=weight.shape[:1])
    return tensors


@dataclass(frozen=True)
class Rotary:
    """Rotary positions. Layers with equal ones share a table."""

    size: int  # of a head's values, how many of the first are turned
    base: float
    divisors: tuple[float, ...] = ()
    gain: float = 1.0

    def table(self, context: int) -> np.ndarray:
        """(context, size): cosines, then sines. The angles are rounded as float32 models round them."""
        exponents = np.arange(0, self.size, 2, dtype=np.float32) / np.float32(self.size)
        periods = (self.base ** exponents.astype(np.float64)).astype(np.float32)
        frequencies = 1 / periods / np.array(self.divisors or 1, np.float32)
        angles = np.outer(np.arange(context, dtype=np.float32), frequencies)
        return np.asarray(self.gain * np.hstack([np.cos(angles), np.sin(angles)]), np.float32)


def distance_buckets(buckets: int, context: int) -> np.ndarray:
    """(2 * context + 1,): the bucket of each key's position minus its query's, from -context on.

    Each direction has half of the buckets. Half of those hold one distance each, and the rest widen up to 128.
    """
    offsets, exact = np.arange(-context, context + 1), buckets // 4
    lengths = np.abs(offsets)
    widening = np.log(np.maximum(lengths, 1).astype(np.float32) / exact) / np.float32(np.log(128 / exact)) * exact
    within = np.where(lengths < exact, lengths, np.minimum(exact + widening.astype(np.int64), 2 * exact - 1))
    return np.asarray(within + (offsets > 0) * 2 * exact)


@dataclass(frozen=True)
class AttentionSpec:
    module: ClassVar[str] = "attention"

    heads: int
    kv_heads: int
    head_size: int
    rotary: Rotary | None
    qk_norm: bool
    norm_eps: float  # of that norm
    qkv_bias: bool
    out_bias: bool
    scale: float  # of the scores
    window: int = 0  # if set, a query sees only the keys that are fewer than so many tokens away
    gate_size: int = 0  # sigmoid gates on each head's output: none, one, or one for each value

    @property
    def qkv_widths(self) -> tuple[int, ...]:
        """The rows of the joint projection that give queries, keys, values and any gates."""
        widths = self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size
        return (*widths, self.heads * self.gate_size) if self.gate_size else widths

    @property
    def in_widths(self) -> tuple[int, ...]:
        return self.qkv_widths

    @property
    def turned(self) -> int:
        return self.rotary.size if self.rotary else 0

    def tensors(self, name: str, width: int) -> dict[str, TensorSpec]:
        tensors = module_tensors(f"{name}.qkv", TensorSpec((sum(self.qkv_widths), width), "qkv", self), self.qkv_bias)
        if self.qk_norm:
            for norm in ("q_norm", "k_norm"):
                tensors |= module_tensors(f"{name}.{norm}", TensorSpec((self.head_size,), "qk_norm", self))
        out = TensorSpec((width, self.qkv_widths[0]), "attention_out", self)
        return tensors | module_tensors(f"{name}.out", out, self.out_bias)


@dataclass(frozen=True)
class ConvSpec:
    """LFM2's gated short convolution: c * conv(b * x), where each channel sees its own last `taps` tokens."""

    module: ClassVar[str] = "conv"

    channels: int
    taps: int
    bias: bool

    @property
    def in_widths(self) -> tuple[int, ...]:
        """The rows of the joint projection that give b, c and x."""
        return (self.channels,) * 3

    def tensors(self, name: str, width: int) -> dict[str, TensorSpec]:
        return (
            module_tensors(f"{name}.input", TensorSpec((3 * self.channels, width), "mixer_in", self), self.bias)
            | module_tensors(f"{name}.taps", TensorSpec((self.channels, 1, self.taps), "mixer_taps", self), self.bias)
            | module_tensors(f"{name}.out", TensorSpec((width, self.channels), "mixer_out", self), self.bias)
        )


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet (Yang et al., 2024), as in Qwen3.5: each head keeps a matrix that maps keys to values.

    A token decays the matrix, moves what it holds for the token's key towards the token's value, and reads it by the
    query. Queries, keys and values first pass a short convolution and SiLU.
    """

    module: ClassVar[str] = "deltanet"

    key_heads: int
    heads: int  # of values; neighbours share a key head
    key_size: int
    value_size: int
    taps: int
    norm_eps: float

    @property
    def in_widths(self) -> tuple[int, ...]:
        """The rows of the joint projection: queries, keys, values, output gates, step sizes, and rates of decay."""
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        return keys, keys, values, values, self.heads, self.heads

    def tensors(self, name: str, width: int) -> dict[str, TensorSpec]:
        return {
            f"{name}.input.weight": TensorSpec((sum(self.in_widths), width), "mixer_in", self),
            f"{name}.taps.weight": TensorSpec((sum(self.in_widths[:3]), 1, self.taps), "mixer_taps", self),
            f"{name}.log_decay": TensorSpec((self.heads,), "mixer_vector", self),
            f"{name}.rate_bias": TensorSpec((self.heads,), "mixer_vector", self),
            f"{name}.norm.weight": TensorSpec((self.value_size,), "mixer_vector", self),
            f"{name}.out.weight": TensorSpec((width, self.in_widths[2]), "mixer_out", self),
        }


Mixer = AttentionSpec | ConvSpec | DeltaNetSpec
# A gated MLP's kind -> the function on its gates.
GATE_FUNCTIONS = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class MlpSpec:
    module: ClassVar[str] = "mlp"

    activation: str
    width: int
    bias: bool

    @property
    def gated(self) -> bool:
        return self.activation in GATE_FUNCTIONS

    @property
    def up_width(self) -> int:
        """The rows of the first projection. A gated one holds the gates, then the values."""
        return self.width * (2 if self.gated else 1)

    def tensors(self, name: str, width: int) -> dict[str, TensorSpec]:
        up = module_tensors(f"{name}.up", TensorSpec((self.up_width, width), "mlp_up", self), self.bias)
        return up | module_tensors(f"{name}.down", TensorSpec((width, self.width), "mlp_down", self), self.bias)


class SublayerSpec(NamedTuple):
    """A mixer or an MLP, with its norms. The residual joins a model's sublayers."""

    layer: int
    name: str  # what its tensors' names start with
    norm: str  # likewise for the norm before it
    part: Mixer | MlpSpec
    output_norm: str | None  # and for any after it


@dataclass(frozen=True)
class Block:
    """One layer. Its mixer is what passes information between tokens."""

    mixer: Mixer
    mlp: MlpSpec
    output_norms: bool = False

    def sublayers(self, layer: int) -> list[SublayerSpec]:
        prefix = f"layers.{layer}"
        return [
            SublayerSpec(
                layer,
                f"{prefix}.{part.module}",
                f"{prefix}.{place}_norm",
                part,
                f"{prefix}.{place}_output_norm" if self.output_norms else None,
            )
            for place, part in (("attention", self.mixer), ("mlp", self.mlp))
        ]
