"""ModernBERT: an encoder with rotary positions, a gated MLP, and windows in two layers of three."""

from collections.abc import Container
from typing import Any

import numpy as np

from lmkiln.core.dense import Dense
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.errors import validated
from lmkiln.formats.family import (
    COMMON_KEYS,
    GATED_ACTIVATIONS,
    GGUF_MODULES,
    Family,
    activation_name,
    read_keys,
    read_layer_types,
    read_window_pattern,
    write_keys,
    write_layer_types,
    write_window_keys,
)
from lmkiln.formats.gguf_common import read_scorer
from lmkiln.formats.layout import Layout
from lmkiln.formats.rotary_scaling import read_two_rotaries, write_two_rotaries
from lmkiln.formats.settings import Settings

_KINDS = ("attention", "window")
_PERIOD = 3  # the first layer of so many has no window
_SETTINGS = {"norm": "layer", "causal": False, "residual": "embedding_norm"}
_KEYS = {
    **COMMON_KEYS,
    "norm_eps": ("norm_eps", 1e-5),
    "norm_bias": ("norm_bias", False),
    "mlp_bias": ("mlp_bias", False),
}
_MODULES = {
    "embed": "model.embeddings.tok_embeddings",
    "attention_norm": "attn_norm",
    "attention.qkv": "attn.Wqkv",
    "attention.out": "attn.Wo",
    "mlp_norm": "mlp_norm",
    "mlp.up": "mlp.Wi",
    "mlp.down": "mlp.Wo",
    "norm": "model.final_norm",
    "scorer.0": "head.dense",
    "scorer.0.norm": "head.norm",
    "scorer.1": "classifier",
}
# Of the head for masked tokens, of old versions, and of speed.
_IDLE = (
    r"decoder_bias|tie_word_embeddings|sparse_pred.*|classifier_(activation|bias|pooling)|layer_norm_eps"
    r"|position_embedding_type|initializer_cutoff_factor|deterministic_flash_attn|reference_compile|repad_logits_with_grad"
)


def _first_norm(theirs: str) -> dict[str, str]:
    return {f"layers.0.attention_norm.{kind}": f"{theirs}.{kind}" for kind in ("weight", "bias")}


class ModernBert(Family):
    name, class_name, tokenizer_class, has_head, prefix = "modernbert", "ModernBert", "ModernBert", False, "model."
    implements, gguf_names, gguf_eps_key = (
        ("position_embedding_type",),
        ("modern-bert",),
        "attention.layer_norm_epsilon",
    )

    def read_config(self, config: Settings) -> Spec:
        config.require({"is_causal": (False,), "causal_mask": (False,), "rope_scaling": ()})
        config.matching(_IDLE)
        settings = (
            _SETTINGS
            | read_keys(config, _KEYS)
            | dict.fromkeys(("qkv_bias", "out_bias"), config.get("attention_bias", False))
        )
        settings["mlp"] = GATED_ACTIVATIONS[config.choice("hidden_activation", GATED_ACTIVATIONS, "gelu")]
        spec, period = validated(Spec, settings, "model"), config.get("global_attn_every_n_layers", _PERIOD)
        usual = ["window" if layer % period else "attention" for layer in range(spec.layers)]
        spec = spec.replace(
            mixers=read_layer_types(config, _KINDS, usual), window=config.get("local_attention", 128) // 2 + 1
        )
        bases = config.get("global_rope_theta", 160_000.0), config.get("local_rope_theta", 10_000.0)
        return read_two_rotaries(spec, config, *({"rope_theta": base} for base in bases))

    def with_scorer(self, spec: Spec, config: Settings, labels: int) -> Spec:
        activation = config.choice("classifier_activation", ("gelu", "relu", "tanh"), "gelu")
        first = Dense(width=spec.width, bias=config.get("classifier_bias", False), activation=activation, normed=True)
        return spec.replace(scorer=[first, Dense(width=labels)])

    def scorer_pooling(self, config: Settings) -> str:
        return "mean" if config.choice("classifier_pooling", ("cls", "mean"), "cls") == "mean" else "first"

    def layout(self, spec: Spec) -> Layout:
        unused = r"^(head|model\.decoder)\."
        return Layout(_MODULES, "model.layers.{}.", ignored=unused, fixed=_first_norm("model.embeddings.norm"))

    def write_config(self, spec: Spec) -> dict[str, Any]:
        config = write_keys(spec, _KEYS) | write_layer_types(spec, _KINDS) | write_two_rotaries(spec)
        if spec.scorer and spec.scorer[0].normed:
            config |= {"classifier_activation": spec.scorer[0].activation, "classifier_bias": spec.scorer[0].bias}
        config |= {"attention_bias": spec.qkv_bias or spec.out_bias, "local_attention": 2 * (spec.window - 1)}
        return config | {"hidden_activation": activation_name(spec, GATED_ACTIVATIONS)}

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        fields.require({"rope.scaling.type": ("none",)})
        fields.get("attention.layer_norm_rms_epsilon")  # the converter writes the same number under both names
        own = {
            "mixers": read_window_pattern(fields, sizes["layers"], _PERIOD, 0),
            "window": fields.get("attention.sliding_window", 0) // 2 + 1,
            "rotary_base": fields.get("rope.freq_base", 1e4),
            "window_rotary_base": fields.get("rope.freq_base_swa", 1e4),
            "mlp": GATED_ACTIVATIONS[fields.choice("hidden_activation", GATED_ACTIVATIONS, "gelu")],
            "scorer": read_scorer(fields, theirs, "gelu"),
        }
        return validated(Spec, sizes | _SETTINGS | own, "model")

    def gguf_layout(self, spec: Spec, theirs: Container[str] = ()) -> Layout:
        modules = GGUF_MODULES | {"attention.qkv": "attn_qkv", "mlp.up": "ffn_up"}
        return Layout(modules, "blk.{}.", ignored=r"^cls\.", fixed=_first_norm("token_embd_norm"))

    def write_gguf(self, spec: Spec) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        activation = activation_name(spec, GATED_ACTIVATIONS)
        return write_window_keys(spec, 2 * (spec.window - 1)) | {"hidden_activation": activation}, {}


FAMILY = ModernBert()
