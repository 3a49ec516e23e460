"""The description of an architecture, and the tensors that follow from it. Free of torch."""

import re
from math import prod
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from lmkiln.core.blocks import (
    GATE_FUNCTIONS,
    AttentionSpec,
    Block,
    ConvSpec,
    DeltaNetSpec,
    Mixer,
    MlpSpec,
    Rotary,
    Shape,
    SublayerSpec,
    TensorSpec,
    module_tensors,
)
from lmkiln.core.dense import Dense, dense_tensors
from lmkiln.core.residuals import RESIDUALS, Residual
from lmkiln.errors import validated

IGNORED = -1  # a target that does not count in the loss
LARGEST_VOCABULARY = 1 << 22
Size = Annotated[int, Field(ge=1, le=1 << 16)]
VocabularySize = Annotated[int, Field(ge=1, le=LARGEST_VOCABULARY)]
Scale = Annotated[float, Field(gt=0, lt=1e6)]
Taps = Annotated[int, Field(ge=2, le=64)]
MixerKind = Literal["attention", "window", "conv", "deltanet"]


def as_list(given: Any) -> Any:
    """A list may also be one text, as on a command line: conv+conv+attention."""
    return re.findall(r"[^\s,+]+", str(given)) if isinstance(given, str | int) else given


Listed = BeforeValidator(as_list)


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
    dense: tuple[Dense, ...] = ()  # what an embedding passes through after pooling
    scorer: tuple[Dense, ...] = ()  # a pretrained head, from the pooled states to a score for each label
    second_text: bool = False  # whether a vector is added to the tokens of a pair's second text
    tied: bool = True
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    qk_norm: bool = False
    output_norms: bool = False  # after each sublayer too, as in Gemma
    # Each layer's kind. A shorter list is repeated.
    mixers: Annotated[tuple[MixerKind, ...], Listed, Field(min_length=1)] = ("attention",)
    window: Annotated[int, Field(ge=1, le=1 << 20)] = 128
    attention_gate: Literal["none", "head", "value"] = "none"
    conv_taps: Taps = Field(default_factory=lambda given: 4 if "deltanet" in given.get("mixers", ()) else 3)
    conv_bias: bool = False
    deltanet_heads: Size = Field(default_factory=lambda given: given.get("heads", 1))
    deltanet_key_heads: Size = Field(default_factory=lambda given: given.get("deltanet_heads", 1))
    deltanet_key_size: Size = Field(default_factory=lambda given: given.get("head_size", 1))
    deltanet_value_size: Size = Field(default_factory=lambda given: given.get("deltanet_key_size", 1))
    # Fixed factors, as Gemma and Granite have them. That of the attention scores is by default head_size ** -0.5.
    embedding_scale: Scale = 1.0
    attention_scale: Scale | None = None
    residual_scale: Scale = 1.0
    logit_scale: Scale = 1.0
    positions: Literal["rotary", "learned"] = "rotary"
    rotary_base: Annotated[float, Field(gt=1)] = 10_000.0
    rotary_divisors: tuple[Annotated[float, Field(gt=0)], ...] = ()  # slow each frequency, for long contexts
    rotary_gain: Annotated[float, Field(gt=0)] = 1.0
    rotary_size: Annotated[int, Field(ge=2, multiple_of=2)] | None = None  # if only a head's first values turn
    window_rotary_base: Annotated[float, Field(gt=1)] | None = (
        None  # if windows have plain rotary positions of their own
    )
    unturned_layers: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Listed] = ()  # these have no positions: NoPE
    # A learned bias on each head's scores, for so many ranges of distance from query to key, as in T5 and MPNet.
    distance_buckets: Annotated[int, Field(ge=0, le=128, multiple_of=4)] = 0
    mlp: Literal["swiglu", "geglu", "geglu_tanh", "gelu", "gelu_tanh", "relu2"] = "swiglu"
    mlp_width: Annotated[int, Field(ge=1, le=1 << 18)] = Field(default_factory=lambda given: _mlp_width(given))
    norm_bias: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    causal: bool = True
    residual: Literal["standard", "post_norm", "embedding_norm", "gated", "full", "block", "delta"] = "standard"
    # Layers in a group for "gated"; sublayers in a block for "block", where about 8 blocks are advised.
    block_size: Size = Field(
        default_factory=lambda given: max(2, -(-given.get("layers", 1) // 4)) if given.get("residual") == "block" else 4
    )
    gate_start: Annotated[float, Field(gt=0, lt=1)] = 0.018  # how far the gates of "gated" are open before training
    # Set from a plug-in file: the parts that it replaces, the tensors that they have, and its settings.
    plugins: tuple[Literal["attention", "mlp", "norm", "residual", "embed"], ...] = ()
    plugin_tensors: tuple[tuple[str, Shape], ...] = ()
    plugin_settings: tuple[tuple[str, bool | int | float | str], ...] = ()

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
        if (self.rotary_size or 0) > self.head_size:
            raise ValueError(f"rotary_size {self.rotary_size} is more than head_size {self.head_size}")
        if self.positions == "rotary" and self.turned % 2:
            raise ValueError(f"rotary positions turn pairs of values, but head_size is {self.head_size}")
        if len(self.rotary_divisors) not in (0, self.turned // 2):
            raise ValueError(f"rotary_divisors needs one value for each of {self.turned // 2} frequencies")
        if len(self.mixers) > self.layers:
            raise ValueError(f"mixers lists {len(self.mixers)} layers, and there are {self.layers}")
        if max(self.unturned_layers, default=0) >= self.layers:
            raise ValueError(f"unturned_layers counts from 0, and there are {self.layers} layers")
        if not self.causal and self.recurrent:
            raise ValueError("conv and deltanet layers look only backwards, so they need causal to be true")
        if self.deltanet_heads % self.deltanet_key_heads:
            raise ValueError("deltanet_heads is not a multiple of deltanet_key_heads")
        if self.tied and self.output_vocab_size != self.vocab_size:
            raise ValueError("a tied head needs output_vocab_size equal to vocab_size; set tied to false")
        if self.distance_buckets and (self.causal or not self.all_attention):
            raise ValueError("distance_buckets is for encoders without windows; set causal to false")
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
    def turned(self) -> int:
        return self.rotary_size or self.head_size

    @property
    def layer_kinds(self) -> tuple[str, ...]:
        return tuple(self.mixers[layer % len(self.mixers)] for layer in range(self.layers))

    @property
    def all_attention(self) -> bool:
        """Whether every layer attends to all tokens, and so keeps nothing but their keys and values."""
        return set(self.mixers) == {"attention"}

    @property
    def recurrent(self) -> bool:
        return "conv" in self.mixers or "deltanet" in self.mixers

    @property
    def vector_width(self) -> int:
        """Of a text's embedding."""
        return self.dense[-1].width if self.dense else self.width

    def _mixer(self, layer: int, kind: str) -> Mixer:
        if kind == "conv":
            return ConvSpec(self.width, self.conv_taps, self.conv_bias)
        if kind == "deltanet":
            sizes = (self.deltanet_key_size, self.deltanet_value_size, self.conv_taps)
            return DeltaNetSpec(self.deltanet_key_heads, self.deltanet_heads, *sizes, self.norm_eps)
        rotary = Rotary(self.turned, self.rotary_base, self.rotary_divisors, self.rotary_gain)
        if kind == "window" and self.window_rotary_base:
            rotary = Rotary(self.turned, self.window_rotary_base)
        return AttentionSpec(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            rotary=rotary if self.positions == "rotary" and layer not in self.unturned_layers else None,
            qk_norm=self.qk_norm,
            norm_eps=self.norm_eps,
            qkv_bias=self.qkv_bias,
            out_bias=self.out_bias,
            scale=self.attention_scale or self.head_size**-0.5,
            window=self.window if kind == "window" else 0,
            gate_size={"none": 0, "head": 1, "value": self.head_size}[self.attention_gate],
        )

    @property
    def blocks(self) -> tuple[Block, ...]:
        """One for each layer. A setting that makes layers differ takes effect here."""
        mlp = MlpSpec(self.mlp, self.mlp_width, self.mlp_bias)
        return tuple(Block(self._mixer(*each), mlp, self.output_norms) for each in enumerate(self.layer_kinds))

    @property
    def attentions(self) -> dict[int, AttentionSpec]:
        """By layer, for those that attend."""
        return {at: block.mixer for at, block in enumerate(self.blocks) if isinstance(block.mixer, AttentionSpec)}

    @property
    def sublayers(self) -> list[SublayerSpec]:
        return [sublayer for layer, block in enumerate(self.blocks) for sublayer in block.sublayers(layer)]

    @property
    def rotaries(self) -> list[Rotary]:
        """The distinct ones."""
        return list(dict.fromkeys(each.rotary for each in self.attentions.values() if each.rotary))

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
            if sublayer.output_norm:
                tensors |= module_tensors(sublayer.output_norm, norm, self.norm_bias)
        tensors |= self.wiring.tensors() | module_tensors("norm", norm, self.norm_bias)
        if not self.tied:
            tensors |= module_tensors("head", TensorSpec((self.output_vocab_size, self.width), "head"))
        if self.classes:
            tensors |= module_tensors("classifier", TensorSpec((self.classes, self.vector_width), "classifier"))
        if self.second_text:
            tensors["second_text"] = TensorSpec((self.width,), "second_text")
        for name, stages in (("dense", self.dense), ("scorer", self.scorer)):
            tensors |= dense_tensors(name, stages, self.width, self.norm_bias)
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
    """Four times the width, or for a gated MLP the same number of weights, rounded up to 64."""
    width: int = given.get("width", 1)
    return -(-(width * 8 // 3) // 64) * 64 if given.get("mlp") in GATE_FUNCTIONS else 4 * width


def expand_shorthands(settings: dict[str, Any]) -> dict[str, Any]:
    if "bias" not in settings:
        return settings
    rest = {name: value for name, value in settings.items() if name != "bias"}
    biases = ["qkv_bias", "out_bias", "mlp_bias"] + (["norm_bias"] if rest.get("norm") == "layer" else [])
    return dict.fromkeys(biases, settings["bias"]) | rest
