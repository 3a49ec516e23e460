"""LFM2: Qwen3's attention in some layers, and gated short convolutions in the rest."""

from collections.abc import Container
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.formats.families.llama import GGUF_LAYOUT, GGUF_STACKED, LAYOUT, MODULES, LlamaLike
from lmkiln.formats.family import Keys, read_layer_types, write_layer_types
from lmkiln.formats.layout import Layout
from lmkiln.formats.rotary_scaling import read_rotary
from lmkiln.formats.settings import Settings

_KINDS = ("attention", "conv")
LFM_MODULES = MODULES | {
    "attention_norm": "operator_norm",
    "conv.input": "conv.in_proj",
    "conv.taps": "conv.conv",
    "conv.out": "conv.out_proj",
    "mlp_norm": "ffn_norm",
    "mlp.up": ("feed_forward.w1", "feed_forward.w3"),
    "mlp.down": "feed_forward.w2",
    "norm": "model.embedding_norm",
}
LFM_GGUF_MODULES = GGUF_STACKED | {
    "conv.input": "shortconv.in_proj",
    "conv.taps": "shortconv.conv",
    "conv.out": "shortconv.out_proj",
}
_ATTENTION = {
    "attention.q_norm": "self_attn.q_layernorm",
    "attention.k_norm": "self_attn.k_layernorm",
    "attention.out": "self_attn.out_proj",
}


class Lfm2(LlamaLike):
    name, class_name, tokenizer_class = "lfm2", "Lfm2", "GPT2"
    wrappers, gguf_names = ("lfm2_vl",), ("lfm2",)
    keys: ClassVar[Keys] = {
        **LlamaLike.keys,
        "norm_eps": ("norm_eps", 1e-5),
        "conv_taps": ("conv_L_cache", 3),
        "conv_bias": ("conv_bias", False),
    }
    defaults: ClassVar[dict[str, Any]] = {"qk_norm": True, "tied": True, "kv_heads": 8}
    rotary_base = 1e6

    def biases(self, attention_bias: bool, mlp_bias: bool) -> dict[str, bool]:
        return {}

    def read_sizes(self, config: Settings, **more: Any) -> Spec:
        """The published files also have the keys of their makers' own code, which transformers passes over."""
        config.require(dict.fromkeys(("block_use_swiglu", "use_pos_enc"), (True,)))
        config.matching(r"block_(dim|norm_eps|\w+_init_scale)|\w+_use_xavier_init|conv_dim(_out)?|num_heads")
        spec = super().read_sizes(config, **more)
        return spec.replace(tied=config.get("tie_embedding", spec.tied))

    def read_config(self, config: Settings) -> Spec:
        width, multiple = (
            config.get("block_ff_dim", config.get("intermediate_size", 12288)),
            config.get("block_multiple_of", 256),
        )
        factors = config.matching("block_ffn_dim_multiplier")  # null is not the same as its default
        if config.get("block_auto_adjust_ff_dim", True):
            width = int(2 * width / 3)
            if (factor := factors.get("block_ffn_dim_multiplier", 1)) is not None:
                width = -(-int(factor * width) // multiple) * multiple
        spec = self.read_sizes(config, mlp_width=width)
        attending = config.get("full_attn_idxs", range(spec.layers))
        usual = ["attention" if layer in attending else "conv" for layer in range(spec.layers)]
        spec = spec.replace(mixers=read_layer_types(config, _KINDS, usual))
        return read_rotary(spec, self.rotary_settings(config), config.source)

    def layout(self, spec: Spec) -> Layout:
        return replace(LAYOUT, modules=LFM_MODULES | _ATTENTION)

    def write_config(self, spec: Spec) -> dict[str, Any]:
        return super().write_config(spec) | write_layer_types(spec, _KINDS) | {"block_auto_adjust_ff_dim": False}

    def gguf_sizes(self, sizes: dict[str, Any], fields: Settings) -> dict[str, Any]:
        """A convolution layer is one with no key heads."""
        counts = sizes["kv_heads"] if isinstance(sizes["kv_heads"], list) else [sizes["kv_heads"]] * sizes["layers"]
        kinds = ["attention" if count else "conv" for count in counts]
        return sizes | {
            "kv_heads": max(counts) or sizes["heads"],
            "mixers": kinds,
            "conv_taps": fields["shortconv.l_cache"],
        }

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        sizes = self.gguf_sizes(sizes, fields) | {"head_size": sizes["width"] // sizes["heads"]}
        return super().read_gguf(sizes, fields, theirs)

    def gguf_layout(self, spec: Spec, theirs: Container[str] = ()) -> Layout:
        return replace(GGUF_LAYOUT, modules=LFM_GGUF_MODULES | {"norm": "token_embd_norm"})

    def write_gguf(self, spec: Spec) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys, tensors = super().write_gguf(spec)
        counts = [0 if kind == "conv" else spec.kv_heads for kind in spec.layer_kinds]
        return keys | {"attention.head_count_kv": counts, "shortconv.l_cache": spec.conv_taps}, tensors


FAMILY = Lfm2()
