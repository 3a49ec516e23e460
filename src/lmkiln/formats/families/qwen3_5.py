"""Qwen3.5: gated DeltaNet in most layers, and gated attention in the rest."""

from collections.abc import Container
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from lmkiln.core.blocks import AttentionSpec, DeltaNetSpec, TensorSpec
from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.formats.families.llama import GGUF_LAYOUT, GGUF_STACKED, LAYOUT, MODULES, LlamaLike
from lmkiln.formats.family import Keys, read_layer_types, write_layer_types
from lmkiln.formats.layout import Layout, gains_from_zero, reordered
from lmkiln.formats.rotary_scaling import read_rotary, write_scaling
from lmkiln.formats.settings import Settings

_KINDS = ("attention", "deltanet")
_PERIOD = 4  # the last layer of so many attends
_OWN = {
    "attention.qkv": tuple(f"self_attn.{part}_proj" for part in "qkvq"),
    "deltanet.input": tuple(f"linear_attn.in_proj_{part}" for part in ("qkv", "qkv", "qkv", "z", "b", "a")),
    "deltanet.taps": "linear_attn.conv1d",
    "deltanet.log_decay": "linear_attn.A_log",
    "deltanet.rate_bias": "linear_attn.dt_bias",
    "deltanet.norm": "linear_attn.norm",
    "deltanet.out": "linear_attn.out_proj",
}
_GGUF_OWN = {
    "attention.qkv": ("attn_q", "attn_k", "attn_v", "attn_q"),
    "deltanet.taps": "ssm_conv1d",
    "deltanet.log_decay": "ssm_a",
    "deltanet.rate_bias": "ssm_dt.bias",
    "deltanet.norm": "ssm_norm",
    "deltanet.out": "ssm_out",
    "mlp_norm": "post_attention_norm",
}
_GGUF_KEYS = {
    "conv_taps": "ssm.conv_kernel",
    "deltanet_key_size": "ssm.state_size",
    "deltanet_key_heads": "ssm.group_count",
    "deltanet_heads": "ssm.time_step_rank",
}


def _gates_with_queries(described: TensorSpec, tensor: np.ndarray, writing: bool) -> np.ndarray:
    """In their files, each head's gates follow its query."""
    if described.role != "qkv" or not isinstance(part := described.part, AttentionSpec):
        return tensor
    queries, keys, values, gates = np.split(np.arange(len(tensor)), np.cumsum(part.qkv_widths[:3]))
    paired = np.hstack([queries.reshape(part.heads, -1), gates.reshape(part.heads, -1)])
    return reordered(tensor, np.r_[paired.ravel(), keys, values], writing)


def _convert(name: str, described: TensorSpec, tensor: np.ndarray, writing: bool) -> np.ndarray:
    return gains_from_zero(name, described, _gates_with_queries(described, tensor, writing), writing)


def _convert_gguf(name: str, described: TensorSpec, tensor: np.ndarray, writing: bool) -> np.ndarray:
    """llama.cpp takes the value heads in turns of one for each key head, and each decay as minus its rate."""
    part = described.part
    if not isinstance(part, DeltaNetSpec) or name.endswith("norm.weight"):
        return _gates_with_queries(described, tensor, writing)
    if name.endswith("log_decay"):
        tensor = -np.exp(tensor) if writing else np.log(-tensor)
    axis = int(described.role == "mixer_out")
    widths = {"mixer_in": part.in_widths, "mixer_taps": part.in_widths[:3]}.get(described.role, (0, 0))
    runs = np.split(np.arange(tensor.shape[axis]), np.cumsum(widths)[: max(2, len(widths) - 1)])
    turns = [run.reshape(part.key_heads, part.heads // part.key_heads, -1).swapaxes(0, 1).ravel() for run in runs[2:]]
    return reordered(tensor, np.concatenate([*runs[:2], *turns]), writing, axis)


def _usual_kinds(layers: int, period: int) -> list[str]:
    return ["deltanet" if (layer + 1) % period else "attention" for layer in range(layers)]


class Qwen35(LlamaLike):
    name, class_name, tokenizer_class = "qwen3_5_text", "Qwen3_5", "Qwen2"
    wrappers, gguf_names, implements = ("qwen3_5",), ("qwen35",), ("partial_rotary_factor",)
    keys: ClassVar[Keys] = {
        **LlamaLike.keys,
        "conv_taps": ("linear_conv_kernel_dim", 4),
        "deltanet_key_size": ("linear_key_head_dim", 128),
        "deltanet_value_size": ("linear_value_head_dim", 128),
        "deltanet_key_heads": ("linear_num_key_heads", 16),
        "deltanet_heads": ("linear_num_value_heads", 32),
    }
    defaults: ClassVar[dict[str, Any]] = {"head_size": 256, "kv_heads": 4, "qk_norm": True, "attention_gate": "value"}

    def read_config(self, config: Settings) -> Spec:
        config.require({"attn_output_gate": (True,), "mlp_only_layers": ([],), "output_gate_type": ("swish", "silu")})
        config.matching("mtp_.*|mamba_ssm_dtype")  # the first are of a head that drafts tokens, which we leave out
        spec, rotary = self.read_sizes(config), self.rotary_settings(config)
        # A picture's tokens have three positions, each for a section of the frequencies. In a text they are equal.
        rotary = {key: value for key, value in rotary.items() if not key.startswith("mrope_")}
        share = rotary.pop("partial_rotary_factor", config.get("partial_rotary_factor", 0.25))
        usual = _usual_kinds(spec.layers, config.get("full_attention_interval", _PERIOD))
        spec = spec.replace(mixers=read_layer_types(config, _KINDS, usual), rotary_size=int(spec.head_size * share))
        return read_rotary(spec, rotary, config.source)

    def own_name(self, name: str) -> str:
        return super().own_name(name).replace("model.language_model.", "model.")

    def layout(self, spec: Spec) -> Layout:
        return replace(LAYOUT, modules=MODULES | _OWN, convert=_convert, ignored=r"^model\.mtp\.")

    def write_config(self, spec: Spec) -> dict[str, Any]:
        rotary = write_scaling(spec) | {
            "rope_theta": spec.rotary_base,
            "partial_rotary_factor": spec.turned / spec.head_size,
        }
        config = self.write_sizes(spec) | write_layer_types(spec, _KINDS) | {"rope_parameters": rotary}
        return config | ({"architectures": ["Qwen3_5TextForSequenceClassification"]} if spec.scorer else {})

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        fields.get("rope.dimension_sections")
        layers = sizes["layers"] - fields.get("nextn_predict_layers", 0)
        kinds = _usual_kinds(layers, fields.get("full_attention_interval", _PERIOD))
        if flags := fields.get("attention.recurrent_layers"):
            kinds = [_KINDS[bool(recurrent)] for recurrent in flags[:layers]]
        own = {name: fields[key] for name, key in _GGUF_KEYS.items()}
        own["deltanet_value_size"] = own["deltanet_key_size"]
        fields.require({"ssm.inner_size": (own["deltanet_heads"] * own["deltanet_value_size"],)})
        own |= {
            "layers": layers,
            "mixers": kinds,
            "attention_gate": "value",
            "rotary_size": fields.get("rope.dimension_count"),
        }
        return super().read_gguf(sizes | own, fields, theirs)

    def gguf_layout(self, spec: Spec, theirs: Container[str] = ()) -> Layout:
        """Newer converters join some of the projections. Layers past the last one draft tokens."""
        first = f"blk.{spec.layer_kinds.index('deltanet') if 'deltanet' in spec.mixers else 0}"
        wide = ("attn_qkv_gate",) * 4 if f"{first}.attn_qkv_gate.weight" in theirs else (*["attn_qkv"] * 3, "attn_gate")
        narrow = ("ssm_beta_alpha",) * 2 if f"{first}.ssm_beta_alpha.weight" in theirs else ("ssm_beta", "ssm_alpha")
        drafting = rf"^blk\.{spec.layers}\." if f"blk.{spec.layers}.nextn.eh_proj.weight" in theirs else "(?!)"
        modules = GGUF_STACKED | _GGUF_OWN | {"deltanet.input": (*wide, *narrow)}
        return replace(GGUF_LAYOUT, modules=modules, convert=_convert_gguf, ignored=drafting)

    def write_gguf(self, spec: Spec) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys, tensors = super().write_gguf(spec)
        keys |= {key: getattr(spec, name) for name, key in _GGUF_KEYS.items()}
        pairs = spec.turned // 2
        return keys | {
            "ssm.inner_size": spec.deltanet_heads * spec.deltanet_key_size,
            "attention.recurrent_layers": [kind == "deltanet" for kind in spec.layer_kinds],
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        }, tensors


FAMILY = Qwen35()
