"""The parts of one layer, and their tensors. `Spec.blocks` lists a model's layers in these terms.

Both executors and every file format take a layer's shape from its block, so layers need not be alike.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

Shape = tuple[int, ...]
# What a tensor is for. A bias has the role of its matrix.
Role = Literal[
    "embedding",
    "positions",
    "distances",
    "head",
    "classifier",
    "norm",
    "qkv",
    "qk_norm",
    "attention_out",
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
    part: "AttentionSpec | MlpSpec | None" = None  # that it belongs to


def module_tensors(name: str, weight: TensorSpec, bias: bool = False) -> dict[str, TensorSpec]:
    tensors = {f"{name}.weight": weight}
    if bias:
        tensors[f"{name}.bias"] = weight._replace(shape=weight.shape[:1])
    return tensors


@dataclass(frozen=True)
class Rotary:
    """Rotary positions. Layers with equal ones share a table."""

    head_size: int
    base: float
    divisors: tuple[float, ...] = ()
    gain: float = 1.0

    def table(self, context: int) -> np.ndarray:
        """(context, head_size): cosines, then sines. The angles are rounded as float32 models round them."""
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / np.float32(self.head_size)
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
    heads: int
    kv_heads: int
    head_size: int
    rotary: Rotary | None
    qk_norm: bool
    norm_eps: float  # of that norm
    qkv_bias: bool
    out_bias: bool

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """The rows of the joint projection that give queries, keys and values."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    def tensors(self, name: str, width: int) -> dict[str, TensorSpec]:
        tensors = module_tensors(f"{name}.qkv", TensorSpec((sum(self.qkv_widths), width), "qkv", self), self.qkv_bias)
        if self.qk_norm:
            for norm in ("q_norm", "k_norm"):
                tensors |= module_tensors(f"{name}.{norm}", TensorSpec((self.head_size,), "qk_norm", self))
        out = TensorSpec((width, self.qkv_widths[0]), "attention_out", self)
        return tensors | module_tensors(f"{name}.out", out, self.out_bias)


@dataclass(frozen=True)
class MlpSpec:
    activation: str
    width: int
    bias: bool

    @property
    def up_width(self) -> int:
        """The rows of the first projection. SwiGLU's holds the gates, then the values."""
        return self.width * (2 if self.activation == "swiglu" else 1)

    def tensors(self, name: str, width: int) -> dict[str, TensorSpec]:
        up = module_tensors(f"{name}.up", TensorSpec((self.up_width, width), "mlp_up", self), self.bias)
        return up | module_tensors(f"{name}.down", TensorSpec((width, self.width), "mlp_down", self), self.bias)


class SublayerSpec(NamedTuple):
    """A mixer or an MLP, with the norm before it. The residual joins a model's sublayers."""

    layer: int
    name: str  # what its tensors' names start with
    norm: str  # likewise for its norm
    part: AttentionSpec | MlpSpec


@dataclass(frozen=True)
class Block:
    """One layer. Its mixer is what passes information between tokens."""

    mixer: AttentionSpec
    mlp: MlpSpec

    def sublayers(self, layer: int) -> tuple[SublayerSpec, SublayerSpec]:
        prefix = f"layers.{layer}"
        return (
            SublayerSpec(layer, f"{prefix}.attention", f"{prefix}.attention_norm", self.mixer),
            SublayerSpec(layer, f"{prefix}.mlp", f"{prefix}.mlp_norm", self.mlp),
        )
