"""Gemma 3 and EmbeddingGemma: mostly windows, with norms on both sides of each sublayer."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from lmkiln.core.dense import Dense
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.formats.families.llama import LAYOUT, MODULES, LlamaLike
from lmkiln.formats.family import (
    GATED_ACTIVATIONS,
    activation_name,
    read_layer_types,
    read_window_pattern,
    write_layer_types,
    write_window_keys,
)
from lmkiln.formats.layout import Layout, gains_from_zero
from lmkiln.formats.rotary_scaling import read_two_rotaries, write_two_rotaries
from lmkiln.formats.settings import Settings

_KINDS = ("attention", "window")
_PERIOD = 6  # the last layer of so many has no window
_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_LAYERS_OF_27B = 62  # by which llama.cpp knows the one size whose scores are scaled otherwise


def _our_window(given: int, causal: bool) -> int:
    """An encoder's is given from end to end."""
    return given if causal else given // 2 + 1


def _their_window(spec: Spec) -> int:
    return spec.window if spec.causal else 2 * (spec.window - 1)


class Gemma3(LlamaLike):
    name, class_name, tokenizer_class, wrappers = "gemma3_text", "Gemma3", "Gemma", ("gemma3",)
    gguf_names = ("gemma3", "gemma-embedding")
    # The larger sizes' files leave out whatever is as in transformers' defaults.
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 262_208,
        "context": 131_072,
        "layers": 26,
        "width": 2304,
        "mlp_width": 9216,
        "heads": 8,
        "kv_heads": 4,
        "head_size": 256,
        "tied": True,
        "qk_norm": True,
        "output_norms": True,
    }

    def read_config(self, config: Settings) -> Spec:
        config.require({"final_logit_softcapping": (), "attn_logit_softcapping": ()})
        spec, period = self.read_sizes(config), config.get("sliding_window_pattern", _PERIOD)
        causal = spec.causal and not config.get("use_bidirectional_attention")
        usual = ["window" if (layer + 1) % period else "attention" for layer in range(spec.layers)]
        spec = spec.replace(
            causal=causal,
            mixers=read_layer_types(config, _KINDS, usual),
            window=_our_window(config.get("sliding_window", 4096), causal),
            mlp=GATED_ACTIVATIONS[config.choice("hidden_activation", GATED_ACTIVATIONS, "gelu_pytorch_tanh")],
            embedding_scale=spec.width**0.5,
            attention_scale=config.get("query_pre_attn_scalar", 256) ** -0.5,
        )
        bases = config.get("rope_theta", 1e6), config.get("rope_local_base_freq", 1e4)
        return read_two_rotaries(spec, config, *({"rope_theta": base} for base in bases))

    def layout(self, spec: Spec) -> Layout:
        return replace(LAYOUT, modules=MODULES | _NORMS, convert=gains_from_zero)

    def write_config(self, spec: Spec) -> dict[str, Any]:
        config = self.write_sizes(spec) | write_layer_types(spec, _KINDS) | write_two_rotaries(spec)
        if spec.scorer or not spec.causal:
            config["architectures"] = ["Gemma3TextForSequenceClassification" if spec.scorer else "Gemma3TextModel"]
        return config | {
            "hidden_activation": activation_name(spec, GATED_ACTIVATIONS),
            "query_pre_attn_scalar": round(spec.attention_scale**-2) if spec.attention_scale else spec.head_size,
            "sliding_window": _their_window(spec),
            "use_bidirectional_attention": not spec.causal,
        }

    def gguf_name(self, spec: Spec) -> str:
        return self.gguf_names[not spec.causal]

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        causal, layers = sizes["causal"] and fields.prefix == "gemma3.", sizes["layers"]
        fields.require({"final_logit_softcapping": (0,)})
        fields.matching(r"dense_\d_feat_(in|out)")  # as the tensors' shapes say
        stages = [theirs.shapes[name][0] for name in ("dense_2.weight", "dense_3.weight") if name in theirs]
        own = {
            "causal": causal,
            "mixers": read_window_pattern(fields, layers, _PERIOD, -1),
            "window": _our_window(fields.get("attention.sliding_window") or 1, causal),
            "window_rotary_base": fields.get("rope.freq_base_swa", 1e4),
            "mlp": "geglu_tanh",
            "output_norms": True,
            "embedding_scale": sizes["width"] ** 0.5,
            "attention_scale": (sizes["width"] // sizes["heads"]) ** -0.5 if layers == _LAYERS_OF_27B else None,
            "dense": [Dense(width=width, bias=False) for width in stages],
        }
        spec = super().read_gguf(sizes | own, fields, theirs)
        return spec if spec.vector_width == spec.width else spec.replace(dense=())  # it takes no other

    def write_gguf(self, spec: Spec) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys, tensors = super().write_gguf(spec)
        for number, stage, inputs in zip(
            (2, 3), spec.dense, (spec.width, *(each.width for each in spec.dense)), strict=False
        ):
            keys |= {f"dense_{number}_feat_in": inputs, f"dense_{number}_feat_out": stage.width}
        return keys | write_window_keys(spec, _their_window(spec)), tensors


FAMILY = Gemma3()
