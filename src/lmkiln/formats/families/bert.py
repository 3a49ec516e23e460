"""BERT, as an encoder without its heads."""

import numpy as np

from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.errors import validated
from lmkiln.formats.family import ACTIVATIONS, CLASSIC, COMMON_KEYS, Family, read_keys
from lmkiln.formats.layout import Layout
from lmkiln.formats.settings import Settings

_TOKEN_TYPES = "embeddings.token_type_embeddings.weight"


class Bert(Family):
    name, tokenizer_class, has_head = "bert", "Bert", False

    def read_config(self, config: Settings) -> Spec:
        config.require({"is_decoder": (False,), "is_causal": (False,)})
        config.get("tie_word_embeddings")  # of a head that we leave out
        settings = read_keys(config, {**COMMON_KEYS, "norm_eps": ("layer_norm_eps", 1e-12)})
        activation = ACTIVATIONS[config.choice("hidden_act", ACTIVATIONS, "gelu")]
        return validated(
            Spec, CLASSIC | settings | {"causal": False, "residual": "post_norm", "mlp": activation}, "model"
        )

    def read_weights(self, spec: Spec, theirs: Weights, source: str) -> tuple[Spec, Weights]:
        theirs = theirs.renamed(_modern_name)
        theirs.require(_TOKEN_TYPES, None, source)
        ours = _layout(spec).to_ours(spec, theirs, source)

        def read(name: str) -> np.ndarray:
            # A single text is all of type 0, so that row folds into the positions.
            return ours[name] + theirs[_TOKEN_TYPES][0] if name == "positions.weight" else ours.read(name)

        return spec, Weights(ours.shapes, read, ours.identity)


def _modern_name(name: str) -> str:
    return name.removeprefix("bert.").replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _layout(spec: Spec) -> Layout:
    """BERT norms after each sublayer; we count the same norm as standing before the next one."""
    ours = [sublayer.norm for sublayer in spec.sublayers]
    parts = ("attention.output", "output")
    theirs = [f"encoder.layer.{layer}.{part}" for layer in range(spec.layers) for part in parts]
    pairs = zip([*ours, "norm"], ["embeddings", *theirs], strict=True)
    modules: dict[str, str | tuple[str, ...]] = {
        "embed": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "attention.qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention.out": "attention.output.dense",
        "mlp.up": "intermediate.dense",
        "mlp.down": "output.dense",
    }
    fixed = {f"{our}.{kind}": f"{their}.LayerNorm.{kind}" for our, their in pairs for kind in ("weight", "bias")}
    return Layout(modules, "encoder.layer.{}.", ignored=r"^(pooler|cls)\.|position_ids|token_type", fixed=fixed)


FAMILY = Bert()
