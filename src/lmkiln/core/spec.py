"""The description of an architecture, and the tensors that follow from it. Free of torch."""

from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lmkiln.core.blocks import AttentionSpec, Block, MlpSpec, Rotary, Shape, SublayerSpec, TensorSpec, module_tensors
from lmkiln.core.residuals import RESIDUALS, Residual
from lmkiln.errors import validated

IGNORED = -1  # a target that does not count in the loss
LARGEST_VOCABULARY = 1 << 22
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
    classes: Annotated[int, Field(ge=0, le=1 << 16)] = 0  # of a classifier, which has a direction for each
    tied: bool = True
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    qk_norm: bool = False
    positions: Literal["rotary", "learned"] = "rotary"
    rotary_base: Annotated[float, Field(gt=1)] = 10_000.0
    rotary_divisors: tuple[Annotated[float, Field(gt=0)], ...] = ()  # slow each frequency, for long contexts
    rotary_gain: Annotated[float, Field(gt=0)] = 1.0
    # A learned bias on each head's scores, for so many ranges of distance from query to key, as in T5 and MPNet.
    distance_buckets: Annotated[int, Field(ge=0, le=128, multiple_of=4)] = 0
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
        if self.distance_buckets and self.causal:
            raise ValueError("distance_buckets is for encoders; set causal to false")
        if self.norm_bias and self.norm == "rms":
            raise ValueError("norm_bias needs norm to be 'layer'")
        return self

    def replace(self, **changes: Any) -> "Spec":
        """A checked copy with other settings. Those that were derived are not derived again."""
        return validated(Spec, self.model_dump() | expand_shorthands({"norm": self.norm} | changes), "model")

    @property
    def head_name(self) -> str:
        return "embed.weight" if self.tied else "head.weight"

    @property
    def blocks(self) -> tuple[Block, ...]:
        """One for each layer. A setting that makes layers differ takes effect here."""
        rotary = None
        if self.positions == "rotary":
            rotary = Rotary(self.head_size, self.rotary_base, self.rotary_divisors, self.rotary_gain)
        attention = AttentionSpec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            rotary=rotary,
            qk_norm=self.qk_norm,
            norm_eps=self.norm_eps,
            qkv_bias=self.qkv_bias,
            out_bias=self.out_bias,
        )
        return (Block(attention, MlpSpec(self.mlp, self.mlp_width, self.mlp_bias)),) * self.layers

    @property
    def sublayers(self) -> list[SublayerSpec]:
        return [sublayer for layer, block in enumerate(self.blocks) for sublayer in block.sublayers(layer)]

    @property
    def rotaries(self) -> list[Rotary]:
        """The distinct ones."""
        return list(dict.fromkeys(block.mixer.rotary for block in self.blocks if block.mixer.rotary))

    @property
    def wiring(self) -> Residual:
        return RESIDUALS[self.residual](self.sublayers, self.width, self.block_size)

    def tensors(self) -> dict[str, Shape]:
        """The name and shape of every weight."""
        return {name: tensor.shape for name, tensor in self.tensor_specs().items()}

    def tensor_specs(self) -> dict[str, TensorSpec]:
        tensors = module_tensors("embed", TensorSpec((self.vocab_size, self.width), "embedding"))
        norm = TensorSpec((self.width,), "norm")
        if self.positions == "learned":
            tensors |= module_tensors("positions", TensorSpec((self.context, self.width), "positions"))
        if self.distance_buckets:
            tensors |= module_tensors("distances", TensorSpec((self.distance_buckets, self.heads), "distances"))
        for sublayer in self.sublayers:
            tensors |= module_tensors(sublayer.norm, norm, self.norm_bias)
            tensors |= sublayer.part.tensors(sublayer.name, self.width)
        tensors |= self.wiring.tensors() | module_tensors("norm", norm, self.norm_bias)
        if not self.tied:
            tensors |= module_tensors("head", TensorSpec((self.output_vocab_size, self.width), "head"))
        if self.classes:
            tensors |= module_tensors("classifier", TensorSpec((self.classes, self.width), "classifier"))
        if not self.plugins:
            return tensors
        kept = {name: tensor for name, tensor in tensors.items() if part_of(name) not in self.plugins}
        return kept | {name: TensorSpec(shape, "plugin") for name, shape in self.plugin_tensors}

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
