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
    name, tokenizer_class, has_head, prefix = "bert", "Bert", False, "bert."
    # Their names within a layer.
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out, attention_norm = "attention.output.dense", "attention.output.LayerNorm"
    first_position = 0  # the row of their table of positions that a text's first token takes
    has_token_types = True

    def read_config(self, config: Settings) -> Spec:
        config.require({"is_decoder": (False,), "is_causal": (False,)})
        config.get("tie_word_embeddings")  # of a head that we leave out
        settings = read_keys(config, {**COMMON_KEYS, "norm_eps": ("layer_norm_eps", 1e-12)})
        activation = ACTIVATIONS[config.choice("hidden_act", ACTIVATIONS, "gelu")]
        spec = validated(
            Spec, CLASSIC | settings | {"causal": False, "residual": "post_norm", "mlp": activation}, "model"
        )
        return spec.replace(context=spec.context - self.first_position)

    def read_weights(self, spec: Spec, theirs: Weights, source: str) -> tuple[Spec, Weights]:
        theirs = theirs.renamed(self._modern_name)
        if self.has_token_types:
            theirs.require(_TOKEN_TYPES, None, source)
        ours = self._layout(spec).to_ours(spec.replace(context=spec.context + self.first_position), theirs, source)

        def read(name: str) -> np.ndarray:
            if name != "positions.weight":
                return ours.read(name)
            # A single text is all of type 0, so that row folds into the positions.
            table = ours[name][self.first_position :]
            return np.asarray(table + theirs[_TOKEN_TYPES][0]) if self.has_token_types else table

        return spec, Weights(spec.tensors(), read, ours.identity)

    def _modern_name(self, name: str) -> str:
        return name.removeprefix(self.prefix).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def _layout(self, spec: Spec) -> Layout:
        """BERT norms after each sublayer; we count the same norm as standing before the next one."""
        ours = [sublayer.norm for sublayer in spec.sublayers]
        norms = (self.attention_norm, "output.LayerNorm")
        theirs = [f"encoder.layer.{layer}.{norm}" for layer in range(spec.layers) for norm in norms]
        pairs = zip([*ours, "norm"], ["embeddings.LayerNorm", *theirs], strict=True)
        modules: dict[str, str | tuple[str, ...]] = {
            "embed": "embeddings.word_embeddings",
            "positions": "embeddings.position_embeddings",
            "distances": "encoder.relative_attention_bias",
            "attention.qkv": self.qkv,
            "attention.out": self.attention_out,
            "mlp.up": "intermediate.dense",
            "mlp.down": "output.dense",
        }
        fixed = {f"{our}.{kind}": f"{their}.{kind}" for our, their in pairs for kind in ("weight", "bias")}
        ignored = r"^(pooler|cls|lm_head)\.|position_ids|token_type"
        return Layout(modules, "encoder.layer.{}.", ignored=ignored, fixed=fixed)


FAMILY = Bert()
