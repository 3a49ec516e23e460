"""Llama, and what the families that grew out of it have in common with it."""

from collections.abc import Container
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from lmkiln.core.blocks import AttentionSpec, TensorSpec
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.errors import validated
from lmkiln.formats.family import COMMON_KEYS, GGUF_MODULES, Family, Keys, read_keys, write_keys
from lmkiln.formats.layout import Layout, Modules, reordered
from lmkiln.formats.rotary_scaling import read_rotary, scale_rotary, write_scaling
from lmkiln.formats.settings import Settings

MODULES: Modules = {
    "embed": "model.embed_tokens",
    "attention_norm": "input_layernorm",
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "attention.out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down": "mlp.down_proj",
    "norm": "model.norm",
    "head": "lm_head",
    "scorer.0": "score",
}
LAYOUT = Layout(MODULES, "model.layers.{}.", ignored=r"rotary_emb\.inv_freq$")
GGUF_STACKED = GGUF_MODULES | {"attention.qkv": ("attn_q", "attn_k", "attn_v"), "mlp.up": ("ffn_gate", "ffn_up")}
GGUF_LAYOUT = Layout(GGUF_STACKED, "blk.{}.", ignored=r"^rope_freqs\.weight$", flat_taps=True)
_GGUF_BIASES = {"qkv_bias": "attn_q", "out_bias": "attn_output", "mlp_bias": "ffn_up"}


def _neighbours_turn(name: str, described: TensorSpec, tensor: np.ndarray, writing: bool) -> np.ndarray:
    """In some architectures llama.cpp turns neighbouring values of a head, where we turn one from each half."""
    if described.role != "qkv" or not isinstance(part := described.part, AttentionSpec):
        return tensor
    turning, values = np.split(np.arange(len(tensor)), [sum(part.qkv_widths[:2])])
    return reordered(tensor, np.r_[turning.reshape(-1, 2, part.head_size // 2).swapaxes(1, 2).ravel(), values], writing)


class LlamaLike(Family):
    """RMSNorm, rotary positions and a gated MLP."""

    prefix = "model."
    keys: ClassVar[Keys] = {
        **COMMON_KEYS,
        "kv_heads": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "tied": ("tie_word_embeddings", False),
    }
    defaults: ClassVar[dict[str, Any]] = {}  # settings of ours that the family has unless its files say otherwise
    rotary_base = 10_000.0
    # What llama.cpp takes for it.
    gguf_biases: tuple[str, ...] = ("qkv_bias",)
    gguf_has_divisors = gguf_turns_neighbours = False

    def biases(self, attention_bias: bool, mlp_bias: bool) -> dict[str, bool]:
        """Our settings, from what transformers makes of these two keys."""
        return {"qkv_bias": attention_bias, "out_bias": attention_bias}

    def read_sizes(self, config: Settings, **more: Any) -> Spec:
        """With no rotary settings yet, and layers that are all alike."""
        config.require({"hidden_act": ("silu", "swish"), "use_mrope": (False,)})
        config.get("is_decoder")
        given = {name: key for name, key in self.keys.items() if key[0] in config or name not in self.defaults}
        settings = self.defaults | read_keys(config, given) | {"causal": config.get("is_causal", True)}
        settings |= self.biases(bool(config.get("attention_bias")), bool(config.get("mlp_bias")))
        return validated(Spec, settings | more, "model")

    def rotary_settings(self, config: Settings) -> dict[str, Any]:
        scaling, parameters = config.get("rope_scaling"), config.get("rope_parameters")
        values: dict[str, Any] = {"rope_theta": config.get("rope_theta", self.rotary_base)} | (
            scaling or parameters or {}
        )
        if original := config.get("original_max_position_embeddings"):
            values["original_max_position_embeddings"] = original
        return values

    def read_config(self, config: Settings) -> Spec:
        config.choice("layer_types", [["full_attention"] * len(config.get("layer_types", ()))])
        config.get("sliding_window")  # it needs `use_sliding_window`, which is refused
        return read_rotary(self.read_sizes(config), self.rotary_settings(config), config.source)

    def layout(self, spec: Spec) -> Layout:
        return LAYOUT

    def write_sizes(self, spec: Spec) -> dict[str, Any]:
        return write_keys(spec, self.keys) | {"attention_bias": spec.qkv_bias or spec.out_bias}

    def write_config(self, spec: Spec) -> dict[str, Any]:
        config = self.write_sizes(spec) | {
            "hidden_act": "silu",
            "rope_theta": spec.rotary_base,
            "mlp_bias": spec.mlp_bias,
        }
        scaling = write_scaling(spec)
        return config if scaling["rope_type"] == "default" else config | {"rope_scaling": scaling}

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        present = {name.split(".", 2)[-1] for name in theirs}
        settings = sizes | {name: f"{_GGUF_BIASES[name]}.bias" in present for name in self.gguf_biases}
        settings |= {"qk_norm": self.defaults.get("qk_norm", False), "rotary_base": fields.get("rope.freq_base", 1e4)}
        if "rope_freqs.weight" in theirs:
            settings["rotary_divisors"] = theirs["rope_freqs.weight"].tolist()
        factor = fields.get("rope.scaling.factor", fields.get("rope.scale_linear"))
        kind = fields.get("rope.scaling.type", "linear")
        scaling = {
            "rope_type": kind if factor and kind != "none" else "default",
            "factor": factor,
            "original_max_position_embeddings": fields.get("rope.scaling.original_context_length"),
        }
        return scale_rotary(validated(Spec, settings, "model"), Settings(scaling, fields.source))

    def gguf_layout(self, spec: Spec, theirs: Container[str] = ()) -> Layout:
        return replace(GGUF_LAYOUT, convert=_neighbours_turn) if self.gguf_turns_neighbours else GGUF_LAYOUT

    def write_gguf(self, spec: Spec) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        if spec.rotary_divisors and self.gguf_has_divisors:
            return {}, {"rope_freqs.weight": np.array(spec.rotary_divisors, np.float32)}
        if (scaling := write_scaling(spec))["rope_type"] == "linear":
            return {"rope.scaling.type": "linear", "rope.scaling.factor": float(scaling["factor"])}, {}
        return {}, {}


class Llama(LlamaLike):
    name, class_name, tokenizer_class = "llama", "Llama", "Llama"
    gguf_names: tuple[str, ...] = ("llama",)
    gguf_biases, gguf_has_divisors, gguf_turns_neighbours = tuple(_GGUF_BIASES), True, True

    def biases(self, attention_bias: bool, mlp_bias: bool) -> dict[str, bool]:
        return super().biases(attention_bias, mlp_bias) | {"mlp_bias": mlp_bias}

    def read_config(self, config: Settings) -> Spec:
        spec = super().read_config(config)
        if config.get("sliding_window", spec.context) < spec.context:  # it has no switch for that
            config.choice("sliding_window", ())
        return spec


FAMILY = Llama()
