"""BERT, as an encoder or a sequence classifier, and what the families that grew out of it have in common with it."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from lmkiln.core.blocks import Shape
from lmkiln.core.dense import Dense
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.errors import UserError, validated
from lmkiln.formats.family import (
    ACTIVATIONS,
    CLASSIC,
    COMMON_KEYS,
    GGUF_MODULES,
    Family,
    Keys,
    activation_name,
    read_keys,
    write_keys,
)
from lmkiln.formats.gguf_common import read_scorer
from lmkiln.formats.layout import Layout, Modules
from lmkiln.formats.settings import Settings

_SETTINGS = CLASSIC | {"causal": False, "residual": "post_norm"}
_POSITIONS = "positions.weight"


@dataclass(frozen=True)
class BertLayout(Layout):
    """A single text is all of the first token type, so that type's vector folds into the positions."""

    token_types: str | None = None  # the name of their table
    first_position: int = 0  # the row of their table of positions that a text's first token takes

    def _stored(self, spec: Spec) -> Spec:
        return spec.replace(context=spec.context + self.first_position, second_text=False)

    def to_ours(self, spec: Spec, theirs: Weights, source: object) -> Weights:
        if self.token_types:
            theirs.require(self.token_types, None, source)
        ours = super().to_ours(self._stored(spec), theirs, source)

        def read(name: str) -> np.ndarray:
            if name not in (_POSITIONS, "second_text"):
                return ours.read(name)
            types = theirs[self.token_types] if self.token_types else np.zeros((2, 1), np.float32)
            return np.asarray(
                ours[name][self.first_position :] + types[0] if name == _POSITIONS else types[1] - types[0]
            )

        return Weights(spec.tensors(), read, ours.identity)

    def their_shapes(self, spec: Spec) -> dict[str, Shape]:
        return super().their_shapes(self._stored(spec))

    def to_theirs(self, spec: Spec, ours: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        def read(name: str) -> np.ndarray:
            return np.pad(ours[name], ((self.first_position, 0), (0, 0))) if name == _POSITIONS else ours[name]

        yield from super().to_theirs(stored := self._stored(spec), Weights(stored.tensors(), read))
        if self.token_types:
            first = np.zeros(spec.width, np.float32)
            yield self.token_types, np.stack([first, ours["second_text"] if spec.second_text else first])


def _norm_names(spec: Spec, first: str, layer: str, norms: tuple[str, str]) -> dict[str, str]:
    """BERT norms after each sublayer; we count the same norm as standing before the next one."""
    theirs = [layer.format(number) + norm for number in range(spec.layers) for norm in norms]
    pairs = zip([*(sublayer.norm for sublayer in spec.sublayers), "norm"], [first, *theirs], strict=True)
    return {f"{our}.{kind}": f"{their}.{kind}" for our, their in pairs for kind in ("weight", "bias")}


class Bert(Family):
    name, class_name, tokenizer_class, has_head, prefix = "bert", "Bert", "Bert", False, "bert."
    gguf_names: tuple[str, ...] = ("bert",)
    gguf_eps_key = "attention.layer_norm_epsilon"
    keys: ClassVar[Keys] = {**COMMON_KEYS, "norm_eps": ("layer_norm_eps", 1e-12)}
    activation_key = "hidden_act"
    # Their names for a layer, and within it.
    layer = "encoder.layer.{}."
    modules: ClassVar[Modules] = {
        "attention.qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention.out": "attention.output.dense",
        "mlp.up": "intermediate.dense",
        "mlp.down": "output.dense",
        "scorer.0": "bert.pooler.dense",
        "scorer.1": "classifier",
    }
    norms = ("attention.output.LayerNorm", "output.LayerNorm")
    first_position, has_token_types = 0, True
    marks_second_text, scorer_activation = True, "tanh"

    def read_config(self, config: Settings) -> Spec:
        config.require({"is_decoder": (False,), "is_causal": (False,)})
        config.get("tie_word_embeddings")  # of a head that we leave out
        activation = ACTIVATIONS[config.choice(self.activation_key, ACTIVATIONS, "gelu")]
        spec = validated(
            Spec, _SETTINGS | {"norm_eps": 1e-12} | read_keys(config, self.keys) | {"mlp": activation}, "model"
        )
        return spec.replace(context=spec.context - self.first_position)

    def with_scorer(self, spec: Spec, config: Settings, labels: int) -> Spec:
        stages = [{"width": spec.width, "activation": self.scorer_activation}, Dense(width=labels)]
        return spec.replace(scorer=stages, second_text=self.marks_second_text and config.get("type_vocab_size", 2) > 1)

    def scorer_pooling(self, config: Settings) -> str:
        return "first"

    def own_name(self, name: str) -> str:
        return super().own_name(name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def layout(self, spec: Spec) -> Layout:
        tables = {
            "embed": "embeddings.word_embeddings",
            "positions": "embeddings.position_embeddings",
            "distances": "encoder.relative_attention_bias",
        }
        return BertLayout(
            self.modules | {ours: self.prefix + theirs for ours, theirs in tables.items()},
            self.prefix + self.layer,
            ignored=r"(^|\.)(pooler|cls|lm_head|vocab_\w+)\.|position_ids|token_type",
            fixed=_norm_names(spec, f"{self.prefix}embeddings.LayerNorm", self.prefix + self.layer, self.norms),
            token_types=f"{self.prefix}embeddings.token_type_embeddings.weight" if self.has_token_types else None,
            first_position=self.first_position,
        )

    def write_config(self, spec: Spec) -> dict[str, Any]:
        config = write_keys(spec.replace(context=spec.context + self.first_position), self.keys)
        return config | {self.activation_key: activation_name(spec, ACTIVATIONS)}

    def gguf_name(self, spec: Spec) -> str | None:
        return "bert"

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        """llama.cpp gives every token the first type, also in a pair."""
        fields.require({"hidden_activation": ("gelu",)})
        if "cls.output.weight" in theirs and "cls.weight" not in theirs:
            raise UserError(f"{fields.source} was converted without its classifier's pooler. Load the original model.")
        # Only DistilBERT has no token types.
        scorer = read_scorer(fields, theirs, "tanh" if "token_types.weight" in theirs else "relu")
        return validated(Spec, sizes | _SETTINGS | {"mlp": "gelu", "scorer": scorer}, "model")

    def gguf_layout(self, spec: Spec, theirs: Container[str] = ()) -> Layout:
        modules = GGUF_MODULES | {"attention.qkv": ("attn_q", "attn_k", "attn_v"), "mlp.up": "ffn_up"}
        return BertLayout(
            modules,
            "blk.{}.",
            ignored="token_types",
            fixed=_norm_names(spec, "token_embd_norm", "blk.{}.", ("attn_output_norm", "layer_output_norm")),
            token_types="token_types.weight" if "token_types.weight" in theirs else None,
        )


FAMILY = Bert()
