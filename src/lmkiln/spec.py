"""The description of an architecture, and the tensors that follow from it. Free of torch."""

from math import prod
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from lmkiln.errors import validated

IGNORED = -1  # a target that does not count in the loss
SCORE_STEPS = 1000  # the score of a pair of texts, from 0 to 1, travels as a target of up to this

LARGEST_VOCABULARY = 1 << 22
Shape = tuple[int, ...]
Size = Annotated[int, Field(ge=1, le=1 << 16)]
VocabularySize = Annotated[int, Field(ge=1, le=LARGEST_VOCABULARY)]


class Spec(BaseModel):
    """An architecture. Settings left out follow from the others; `bias` sets all four biases."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    vocab_size: VocabularySize
    context: Annotated[int, Field(ge=2, le=1 << 20)]
    layers: Annotated[int, Field(ge=1, le=512)]
    width: Size
    heads: Size
    kv_heads: Size = Field(default_factory=lambda given: given.get("heads", 1))
    head_size: Size = Field(default_factory=lambda given: given.get("width", 1) // given.get("heads", 1))
    output_vocab_size: VocabularySize = Field(default_factory=lambda given: given.get("vocab_size", 1))
    tied: bool = True
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    qk_norm: bool = False
    positions: Literal["rotary", "learned"] = "rotary"
    rotary_base: Annotated[float, Field(gt=1)] = 10_000.0
    rotary_divisors: tuple[Annotated[float, Field(gt=0)], ...] = ()  # slow each frequency, for long contexts
    rotary_gain: Annotated[float, Field(gt=0)] = 1.0
    mlp: Literal["swiglu", "gelu", "gelu_tanh", "relu2"] = "swiglu"
    mlp_width: Annotated[int, Field(ge=1, le=1 << 18)] = Field(default_factory=lambda given: _mlp_width(given))
    norm_bias: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    causal: bool = True
    residual: Literal["standard", "post_norm", "gated", "full", "block", "delta"] = "standard"
    # Layers in a group for "gated"; sublayers in a block for "block", where about 8 blocks are advised.
    block_size: Size = Field(
        default_factory=lambda given: max(2, -(-given.get("layers", 1) // 4)) if given.get("residual") == "block" else 4
    )
    # Set from a plug-in file: the parts that it replaces, and the tensors that they have.
    plugins: tuple[Literal["attention", "mlp", "norm", "residual"], ...] = ()
    plugin_tensors: tuple[tuple[str, Shape], ...] = ()

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: object) -> object:
        return expand_shorthands(given) if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if "head_size" not in self.model_fields_set and self.width % self.heads:
            raise ValueError(f"width {self.width} is not a multiple of heads {self.heads}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads {self.heads} is not a multiple of kv_heads {self.kv_heads}")
        if self.positions == "rotary" and self.head_size % 2:
            raise ValueError(f"rotary positions turn pairs of values, but head_size is {self.head_size}")
        if len(self.rotary_divisors) not in (0, self.head_size // 2):
            raise ValueError(f"rotary_divisors needs one value for each of {self.head_size // 2} frequencies")
        if self.tied and self.output_vocab_size != self.vocab_size:
            raise ValueError("a tied head needs output_vocab_size equal to vocab_size; set tied to false")
        if self.norm_bias and self.norm == "rms":
            raise ValueError("norm_bias needs norm to be 'layer'")
        return self

    def replace(self, **changes: Any) -> "Spec":
        """A checked copy with other settings. Those that were derived are not derived again."""
        return validated(Spec, self.model_dump() | expand_shorthands({"norm": self.norm} | changes), "model")

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """The rows of the joint projection that give queries, keys and values."""
        return self.heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    @property
    def up_width(self) -> int:
        """The rows of the MLP's first projection. SwiGLU's holds the gates, then the values."""
        return self.mlp_width * (2 if self.mlp == "swiglu" else 1)

    @property
    def mixer_width(self) -> int:
        return max(self.width // 8, 16)

    @property
    def head_name(self) -> str:
        return "embed.weight" if self.tied else "head.weight"

    def earlier_layers(self, sublayer: int) -> int:
        """How many layer outputs the gated residual mixes at this sublayer: those of its group so far."""
        return sublayer // 2 % self.block_size if self.residual == "gated" and sublayer < 2 * self.layers else 0

    @property
    def block_sublayers(self) -> int:
        """How many sublayers' outputs are summed into one source, for attention over depth."""
        return self.block_size if self.residual == "block" else 1

    def depth_sources(self, sublayer: int) -> int:
        """How many states attention over depth mixes for this sublayer, or after the last one for the final norm."""
        if self.residual == "delta":
            return sublayer if sublayer < 2 * self.layers else 0
        return 1 + -(-sublayer // self.block_sublayers) if self.residual in ("full", "block") else 0

    def rotary_table(self) -> np.ndarray:
        """(context, head_size): cosines, then sines. The angles are rounded as float32 models round them."""
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / np.float32(self.head_size)
        periods = (self.rotary_base ** exponents.astype(np.float64)).astype(np.float32)
        frequencies = 1 / periods / np.array(self.rotary_divisors or 1, np.float32)
        angles = np.outer(np.arange(self.context, dtype=np.float32), frequencies)
        return np.asarray(self.rotary_gain * np.hstack([np.cos(angles), np.sin(angles)]), np.float32)

    def tensors(self) -> dict[str, Shape]:
        """The name and shape of every weight. Matrices are (outputs, inputs)."""
        shapes: dict[str, Shape] = {"embed.weight": (self.vocab_size, self.width)}

        def add(name: str, shape: Shape, bias: bool = False) -> None:
            shapes[f"{name}.weight"] = shape
            if bias:
                shapes[f"{name}.bias"] = shape[:1]

        if self.positions == "learned":
            add("positions", (self.context, self.width))
        for layer in (f"layers.{index}" for index in range(self.layers)):
            add(f"{layer}.attention_norm", (self.width,), self.norm_bias)
            add(f"{layer}.attention.qkv", (sum(self.qkv_widths), self.width), self.qkv_bias)
            if self.qk_norm:
                add(f"{layer}.attention.q_norm", (self.head_size,))
                add(f"{layer}.attention.k_norm", (self.head_size,))
            add(f"{layer}.attention.out", (self.width, self.qkv_widths[0]), self.out_bias)
            add(f"{layer}.mlp_norm", (self.width,), self.norm_bias)
            add(f"{layer}.mlp.up", (self.up_width, self.width), self.mlp_bias)
            add(f"{layer}.mlp.down", (self.width, self.mlp_width), self.mlp_bias)
        for sublayer in range(2 * self.layers + 1):
            mixer = f"residual.mixers.{sublayer}"
            if self.depth_sources(sublayer) > 1:
                shapes |= {f"{mixer}.probe": (self.width,), f"{mixer}.weight": (self.width,)}
            if self.earlier_layers(sublayer) > 0:
                shapes[f"{mixer}.gate"] = (1,)
            if self.earlier_layers(sublayer) > 1:  # with one source there is nothing to choose
                add(f"{mixer}.query", (self.mixer_width, self.width))
                add(f"{mixer}.key", (self.mixer_width, self.width))
        add("norm", (self.width,), self.norm_bias)
        if not self.tied:
            add("head", (self.output_vocab_size, self.width))
        if not self.plugins:
            return shapes
        return {name: shape for name, shape in shapes.items() if part_of(name) not in self.plugins} | dict(
            self.plugin_tensors
        )

    def num_parameters(self, non_embedding: bool = False) -> int:
        """A tied matrix counts once. `non_embedding` leaves out the token and position tables."""
        tables = ("embed.weight", "positions.weight") if non_embedding else ()
        return sum(prod(shape) for name, shape in self.tensors().items() if name not in tables)


def part_of(name: str) -> str:
    """Which kind of module a tensor belongs to: "attention", "mlp", "norm", "residual", or a table's name."""
    path = name.split(".")
    return path[2 if path[0] == "layers" else 0].rpartition("_")[2]


def _mlp_width(given: dict[str, Any]) -> int:
    """Four times the width, or for SwiGLU the same number of weights, rounded up to 64."""
    width: int = given.get("width", 1)
    return -(-(width * 8 // 3) // 64) * 64 if given.get("mlp") == "swiglu" else 4 * width


def expand_shorthands(settings: dict[str, Any]) -> dict[str, Any]:
    if "bias" not in settings:
        return settings
    rest = {name: value for name, value in settings.items() if name != "bias"}
    biases = ["qkv_bias", "out_bias", "mlp_bias"] + (["norm_bias"] if rest.get("norm") == "layer" else [])
    return dict.fromkeys(biases, settings["bias"]) | rest
