"""The stock architectures: their transformers settings as a `Spec`, and back."""

from collections.abc import Mapping
from math import log, pi
from typing import Any

import numpy as np

from lmkiln.errors import UserError, validated
from lmkiln.spec import Spec

Config = Mapping[str, Any]

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu2": "relu2",
}
# Our setting -> their key, and its value in transformers when a file leaves it out.
_GPT2_KEYS = {
    "vocab_size": ("vocab_size", 50257),
    "context": ("n_positions", 1024),
    "layers": ("n_layer", 12),
    "width": ("n_embd", 768),
    "heads": ("n_head", 12),
    "mlp_width": ("n_inner", None),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tied": ("tie_word_embeddings", True),
}
_COMMON_KEYS = {
    "vocab_size": ("vocab_size", None),
    "context": ("max_position_embeddings", None),
    "layers": ("num_hidden_layers", None),
    "width": ("hidden_size", None),
    "heads": ("num_attention_heads", None),
    "mlp_width": ("intermediate_size", None),
}
_LLAMA_KEYS = _COMMON_KEYS | {
    "kv_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tied": ("tie_word_embeddings", False),
}
_BERT_KEYS = _COMMON_KEYS | {"norm_eps": ("layer_norm_eps", 1e-12)}
_CLASSIC = {"norm": "layer", "positions": "learned", "bias": True}
# Settings that we implement only at these values.
_FIXED: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "pruned_heads": ({},),
    "add_cross_attention": (False,),
    "is_encoder_decoder": (False,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "position_embedding_type": ("absolute",),
}
FAMILIES = ("gpt2", "llama", "qwen2", "qwen3", "bert")


def refuse_settings(config: Config, fixed: Mapping[str, tuple[Any, ...]], source: object) -> None:
    for key, allowed in fixed.items():
        if config.get(key) is not None and config[key] not in allowed:
            raise UserError(f"{source} sets {key} to {str(config[key])[:80]}, which lmkiln does not implement.")


def _read_keys(config: Config, keys: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    values = {ours: config.get(theirs, default) for ours, (theirs, default) in keys.items()}
    return {name: value for name, value in values.items() if value is not None}


def spec_from_config(config: Config, source: object) -> Spec:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise UserError(f"{source} has model_type {family!r}. lmkiln runs these: {', '.join(FAMILIES)}.")
    refuse_settings(config, _FIXED, source)
    if family in ("gpt2", "bert"):
        key, default = ("activation_function", "gelu_new") if family == "gpt2" else ("hidden_act", "gelu")
        refuse_settings(config, {key: tuple(_ACTIVATIONS), "is_decoder": (False, family == "gpt2")}, source)
        settings = _CLASSIC | {"mlp": _ACTIVATIONS[config.get(key, default)]}
        settings |= _read_keys(config, _GPT2_KEYS if family == "gpt2" else _BERT_KEYS)
        if family == "bert":
            settings |= {"causal": False, "residual": "post_norm"}
        return validated(Spec, settings, "model")

    layer_types = [kind for kind in config.get("layer_types") or [] if kind != "full_attention"]
    refuse_settings({**config, "layer_types": layer_types}, {"hidden_act": ("silu",), "layer_types": ([],)}, source)
    biased = bool(config.get("attention_bias")) and family != "qwen2"
    settings = {"head_size": 128} if family == "qwen3" else {}
    settings |= _read_keys(config, _LLAMA_KEYS) | {
        "qk_norm": family == "qwen3",
        "qkv_bias": biased or family == "qwen2",
        "out_bias": biased,
        "mlp_bias": family == "llama" and bool(config.get("mlp_bias")),
    }
    rotary = {"rope_theta": config.get("rope_theta", 10_000.0)}
    rotary |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    spec = validated(Spec, settings | {"rotary_base": rotary["rope_theta"]}, "model")
    return scale_rotary(spec, rotary, source)


def scale_rotary(spec: Spec, scaling: Config, source: object) -> Spec:
    """Every supported kind of scaling comes down to a divisor for each frequency, and a gain."""
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    kinds = ("default", "linear", "llama3", "yarn", "longrope")
    fixed = {"rope_type": kinds, "partial_rotary_factor": (1,), "mscale": (), "mscale_all_dim": ()}
    refuse_settings({**scaling, "rope_type": kind}, fixed, source)
    if kind == "default":
        return spec
    index = np.arange(spec.head_size // 2)
    original = scaling.get("original_max_position_embeddings") or spec.context
    factor, gain = scaling.get("factor") or spec.context / original, scaling.get("attention_factor")
    slowed = np.ones(len(index))  # how far each frequency goes from as it was to divided by `factor`
    if kind == "llama3":
        turns = original / (2 * pi * spec.rotary_base ** (index / len(index)))
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        slowed = 1 - np.clip((turns - low) / (high - low), 0, 1)
    elif kind == "yarn":
        limits = (scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1)
        low, high = (len(index) * log(original / (2 * pi * turns)) / log(spec.rotary_base) for turns in limits)
        if scaling.get("truncate", True):
            low, high = np.floor(low), np.ceil(high)
        low, high = max(low, 0), min(high, spec.head_size - 1)
        slowed = np.clip((index - low) / max(high - low, 1e-3), 0, 1)
        gain = gain or 1 + 0.1 * log(max(factor, 1))
    divisors = list(1 / (1 - slowed + slowed / factor))
    if kind == "longrope":  # only the form that does not change with the length of the text
        refuse_settings(scaling, {"long_factor": (scaling["short_factor"],)}, source)
        divisors, gain = scaling["short_factor"], gain or (1 + log(max(factor, 1)) / log(original)) ** 0.5
    return spec.replace(rotary_divisors=divisors, rotary_gain=gain or 1.0)


def stock_family(spec: Spec) -> str:
    """The stock decoder that can express `spec`, once its missing biases are written as zeros."""
    needs: dict[str, tuple[Any, ...]] = {"plugins": ((),), "residual": ("standard",), "causal": (True,)}
    needs["output_vocab_size"] = (spec.vocab_size,)
    if spec.positions == "learned":
        family = "gpt2"
        needs |= {"norm": ("layer",), "mlp": ("gelu", "gelu_tanh", "relu2"), "qk_norm": (False,)}
        needs |= {"kv_heads": (spec.heads,), "head_size": (spec.width / spec.heads,)}
    else:
        only_qkv_bias = spec.qkv_bias and not (spec.out_bias or spec.mlp_bias)
        family = "qwen3" if spec.qk_norm else "qwen2" if only_qkv_bias else "llama"
        needs |= {"norm": ("rms",), "mlp": ("swiglu",), "mlp_bias": (False, family == "llama")}
    refuse_inexpressible(spec, needs, f"the stock {family} architecture, the nearest one,")
    return family


def refuse_inexpressible(spec: Spec, needs: Mapping[str, tuple[Any, ...]], target: str) -> None:
    for name, allowed in needs.items():
        if (value := getattr(spec, name)) not in allowed:
            shown = "set" if isinstance(value, tuple) else value
            raise UserError(f"This model cannot be exported: its {name} is {shown}, which {target} cannot express.")


def config_from_spec(spec: Spec) -> dict[str, Any]:
    family = stock_family(spec)
    keys = _GPT2_KEYS if family == "gpt2" else _LLAMA_KEYS
    config = {"model_type": family} | {theirs: getattr(spec, ours) for ours, (theirs, _) in keys.items()}
    if family == "gpt2":
        activation = next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == spec.mlp)
        dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), spec.dropout)
        return config | dropouts | {"architectures": ["GPT2LMHeadModel"], "activation_function": activation}
    config |= {"architectures": [f"{family.title()}ForCausalLM"], "hidden_act": "silu"}
    config |= {"rope_theta": spec.rotary_base, "mlp_bias": spec.mlp_bias}
    config["attention_bias"] = spec.qkv_bias or spec.out_bias
    if spec.rotary_divisors or spec.rotary_gain != 1:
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
