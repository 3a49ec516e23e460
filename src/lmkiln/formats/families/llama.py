"""Llama, and what the families that grew out of it have in common with it."""

from typing import Any, ClassVar

import numpy as np

from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.errors import validated
from lmkiln.formats.family import (
    COMMON_KEYS,
    GGUF_MODULES,
    Family,
    Keys,
    Needs,
    read_keys,
    refuse_inexpressible,
    write_keys,
)
from lmkiln.formats.layout import Layout
from lmkiln.formats.rotary_scaling import scale_rotary
from lmkiln.formats.settings import Settings

_KEYS: Keys = {
    **COMMON_KEYS,
    "kv_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tied": ("tie_word_embeddings", False),
}
_MODULES: dict[str, str | tuple[str, ...]] = {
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
}
_GGUF_STACKED = {"attention.qkv": ("attn_q", "attn_k", "attn_v"), "mlp.up": ("ffn_gate", "ffn_up")}


class LlamaLike(Family):
    """RMSNorm, rotary positions and SwiGLU."""

    prefix = "model."
    layout = Layout(_MODULES, "model.layers.{}.", ignored=r"rotary_emb\.inv_freq$")
    gguf_layout = Layout(GGUF_MODULES | _GGUF_STACKED, "blk.{}.", ignored=r"^rope_freqs\.weight$")
    defaults: ClassVar[dict[str, Any]] = {}  # settings of ours that the family has unless its files say otherwise

    def biases(self, attention_bias: bool, mlp_bias: bool) -> dict[str, bool]:
        """Our settings, from what transformers makes of these two keys."""
        raise NotImplementedError

    def read_config(self, config: Settings) -> Spec:
        config.require({"hidden_act": ("silu", "swish"), "use_mrope": (False,)})
        config.choice("layer_types", [["full_attention"] * len(config.get("layer_types", ()))])
        config.matching("is_decoder|sliding_window")  # a window needs `use_sliding_window`, which is refused
        settings = self.defaults | read_keys(config, _KEYS) | {"causal": config.get("is_causal", True)}
        settings |= self.biases(bool(config.get("attention_bias")), bool(config.get("mlp_bias")))
        scaling, parameters = config.get("rope_scaling"), config.get("rope_parameters")
        values = {"rope_theta": config.get("rope_theta", 10_000.0)} | (scaling or parameters or {})
        if original := config.get("original_max_position_embeddings"):
            values["original_max_position_embeddings"] = original
        rotary = Settings(values, f"The rotary scaling in {config.source}")
        return scale_rotary(validated(Spec, settings | {"rotary_base": rotary["rope_theta"]}, "model"), rotary)

    def needs(self, spec: Spec) -> Needs:
        return {"norm": ("rms",), "mlp": ("swiglu",), "mlp_bias": (False, self.biases(True, True)["mlp_bias"])}

    def write_config(self, spec: Spec) -> dict[str, Any]:
        config = write_keys(spec, _KEYS) | {"architectures": [f"{self.name.title()}ForCausalLM"], "hidden_act": "silu"}
        config |= {"rope_theta": spec.rotary_base, "mlp_bias": spec.mlp_bias}
        config["attention_bias"] = spec.qkv_bias or spec.out_bias
        if spec.rotary_divisors or spec.rotary_gain != 1:  # of transformers' kinds, this one takes any divisors
            divisors = list(spec.rotary_divisors) or [1.0] * (spec.head_size // 2)
            config["rope_scaling"] = {
                "rope_type": "longrope",
                "short_factor": divisors,
                "long_factor": divisors,
                "attention_factor": spec.rotary_gain,
                "factor": 1.0,
                "original_max_position_embeddings": spec.context,
            }
        return config

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        def rope(key: str, default: Any = None) -> Any:
            return fields.get(f"{self.name}.rope.{key}", default)

        biases = {"qkv_bias": "attn_q", "out_bias": "attn_output", "mlp_bias": "ffn_up"}
        settings = sizes | {setting: f"blk.0.{module}.bias" in theirs for setting, module in biases.items()}
        settings |= {"qk_norm": self.defaults.get("qk_norm", False), "rotary_base": rope("freq_base", 10_000.0)}
        if "rope_freqs.weight" in theirs:
            settings["rotary_divisors"] = theirs["rope_freqs.weight"].tolist()
        factor, kind = rope("scaling.factor", rope("scale_linear")), rope("scaling.type", "linear")
        scaling = {
            "rope_type": kind if factor and kind != "none" else "default",
            "factor": factor,
            "original_max_position_embeddings": rope("scaling.original_context_length"),
        }
        return scale_rotary(validated(Spec, settings, "model"), Settings(scaling, fields.source))

    def gguf_needs(self, spec: Spec) -> Needs:
        return {"rotary_gain": (1,), "out_bias": (False,), "rotary_divisors": ((),)}

    def as_gguf(self, spec: Spec) -> Spec:
        refuse_inexpressible(spec, self.gguf_needs(spec), f"llama.cpp's {self.name}")
        return spec


def has_only_qkv_bias(spec: Spec) -> bool:
    return spec.qkv_bias and not (spec.out_bias or spec.mlp_bias)


class Llama(LlamaLike):
    name, tokenizer_class = "llama", "Llama"

    def biases(self, attention_bias: bool, mlp_bias: bool) -> dict[str, bool]:
        return {"qkv_bias": attention_bias, "out_bias": attention_bias, "mlp_bias": mlp_bias}

    def read_config(self, config: Settings) -> Spec:
        spec = super().read_config(config)
        if config.get("sliding_window", spec.context) < spec.context:  # it has no switch for that
            config.choice("sliding_window", ())
        return spec

    def is_nearest(self, spec: Spec) -> bool:
        return spec.positions == "rotary" and not spec.qk_norm and not has_only_qkv_bias(spec)

    def gguf_needs(self, spec: Spec) -> Needs:
        return {"rotary_gain": (1,)}

    def reorder_gguf(self, spec: Spec, name: str, tensor: np.ndarray, writing: bool) -> np.ndarray:
        """llama.cpp turns neighbouring values of a head, where we turn one from each half."""
        if name.split(".")[-2] not in ("attn_q", "attn_k"):
            return tensor
        pairs = (2, spec.head_size // 2) if writing else (spec.head_size // 2, 2)
        return tensor.reshape(-1, *pairs, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)


FAMILY = Llama()
