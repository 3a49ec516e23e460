"""LFM3: LFM2 with windows, a gate on each head, and norms on both sides of each sublayer."""

from collections.abc import Container
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.formats.families.lfm2 import LFM_GGUF_MODULES, LFM_MODULES, Lfm2
from lmkiln.formats.families.llama import GGUF_LAYOUT, LAYOUT, LlamaLike
from lmkiln.formats.family import Keys, read_layer_types, write_layer_types, write_window_keys
from lmkiln.formats.layout import Layout, Modules
from lmkiln.formats.rotary_scaling import read_two_rotaries, write_two_rotaries
from lmkiln.formats.settings import Settings

_KINDS = ("attention", "window", "conv")
_OWN: Modules = {
    "attention.qkv": tuple(f"self_attn.{part}_proj" for part in "qkvg"),
    "attention_output_norm": "post_operator_norm",
    "mlp_output_norm": "post_ffn_norm",
}


class Lfm3(Lfm2):
    name, class_name, wrappers, gguf_names = "lfm3", "Lfm3", ("lfm3_vl",), ("lfm3",)
    keys: ClassVar[Keys] = {
        **Lfm2.keys,
        "conv_taps": ("conv_L_cache", 7),
        "window": ("sliding_window", 256),
        "output_norms": ("use_sandwich_norm", True),
    }
    defaults: ClassVar[dict[str, Any]] = Lfm2.defaults | {"kv_heads": 4, "head_size": 128}
    gguf_has_divisors = True

    def biases(self, attention_bias: bool, mlp_bias: bool) -> dict[str, bool]:
        return LlamaLike.biases(self, attention_bias, mlp_bias)

    def read_config(self, config: Settings) -> Spec:
        spec = self.read_sizes(config, attention_gate="head" if config.get("use_attention_gate", True) else "none")
        usual = [
            ("window", "conv", "attention", "conv")[layer % 4] if layer else "conv" for layer in range(spec.layers)
        ]
        spec = spec.replace(
            mixers=read_layer_types(config, _KINDS, usual), norm_eps=config.get("rms_norm_eps", spec.norm_eps)
        )
        full: dict[str, Any] = {"rope_theta": config.get("rope_theta", self.rotary_base)}
        if "rope_parameters" in config:
            return read_two_rotaries(spec, config, full, full)
        partial = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": self.rotary_base}
        return read_two_rotaries(spec, config, partial, {"rope_theta": 1e4})

    def own_name(self, name: str) -> str:
        return super().own_name(name).replace("self_attn.gate_proj", "self_attn.g_proj")

    def layout(self, spec: Spec) -> Layout:
        return replace(LAYOUT, modules=LFM_MODULES | _OWN)

    def write_config(self, spec: Spec) -> dict[str, Any]:
        config = self.write_sizes(spec) | write_layer_types(spec, _KINDS) | write_two_rotaries(spec)
        return config | {"use_attention_gate": spec.attention_gate != "none"}

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        sizes, sliding = self.gguf_sizes(sizes, fields), fields["attention.sliding_window_pattern"]
        fields.require({"attention.causal": (True,)})
        if not any(sliding):
            fields.choice("attention.sliding_window_pattern", ())
        own = {
            "mixers": ["window" if slides else kind for kind, slides in zip(sizes["mixers"], sliding, strict=True)],
            "window": fields["attention.sliding_window"],
            "window_rotary_base": fields["rope.freq_base_swa"],
            "attention_gate": "head",
            "output_norms": "blk.0.post_ffw_norm.weight" in theirs,
        }
        return LlamaLike.read_gguf(self, sizes | own, fields, theirs)

    def gguf_layout(self, spec: Spec, theirs: Container[str] = ()) -> Layout:
        stacked = {"attention.qkv": ("attn_q", "attn_k", "attn_v", "attn_gate")}
        return replace(GGUF_LAYOUT, modules=LFM_GGUF_MODULES | stacked)

    def write_gguf(self, spec: Spec) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys, tensors = super().write_gguf(
            spec.replace(rotary_divisors=spec.rotary_divisors or [1] * (spec.turned // 2))
        )
        return keys | write_window_keys(spec, spec.window), tensors


FAMILY = Lfm3()
