"""The stock architectures: their transformers settings as a `Spec`, and back."""

from collections.abc import Mapping
from math import log, pi
from typing import Any

import numpy as np

from lmkiln.errors import UserError, validated
from lmkiln.formats.settings import Settings
from lmkiln.spec import Spec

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
    "auto_map": (),  # the model's own code, which may compute anything
}
# These concern training, other heads, a runtime's memory and speed, or what the tensors' shapes say anyway.
_HARMLESS = r"""
    architectures (torch_)?dtype .*dropout.* .*_pdrop initializer_range gradient_checkpointing use_cache return_dict
    output_(attentions|hidden_states|past) torchscript use_bfloat16 tf_legacy_loss chunk_size_feed_forward
    attn_implementation use_flash_attention(_2)? pretraining_tp reorder_and_upcast_attn tie_encoder_decoder
    id2label label2id num_labels problem_type finetuning_task task_specific_params summary_.* pooler_.* prefix
    n_ctx n_special predict_special_tokens directionality type_vocab_size is_llama_config transformers\.js_config
    (pad|sep|cls|unk|mask|decoder_start)_token_id tokenizer_class max_window_layers
"""
FAMILIES = ("gpt2", "llama", "qwen2", "qwen3", "bert")


def _read_keys(config: Settings, keys: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    values = {ours: config.get(theirs, default) for ours, (theirs, default) in keys.items()}
    return {name: value for name, value in values.items() if value is not None}


def spec_from_config(config: Settings) -> Spec:
    """It refuses every key that neither it nor the caller before it has read."""
    family = config.get("model_type")
    if family not in FAMILIES:
        raise UserError(f"{config.source} has model_type {family!r}. lmkiln runs these: {', '.join(FAMILIES)}.")
    config.require(_FIXED)
    spec = _classic_spec(config, family) if family in ("gpt2", "bert") else _llama_spec(config, family)
    config.finish(_HARMLESS)
    return spec


def _classic_spec(config: Settings, family: str) -> Spec:
    if family == "bert":
        config.require({"is_decoder": (False,), "is_causal": (False,)})
        config.get("tie_word_embeddings")  # of a head that we leave out
        settings = _read_keys(config, _BERT_KEYS) | {"causal": False, "residual": "post_norm"}
        activation = config.choice("hidden_act", _ACTIVATIONS, "gelu")
    else:
        config.get("is_decoder")  # it always is one
        # transformers also takes the common names for GPT-2's sizes, and lets them win.
        aliases = {ours: _COMMON_KEYS[ours] for ours in ("context", "layers", "width", "heads")}
        settings = _read_keys(config, _GPT2_KEYS) | _read_keys(config, aliases)
        settings["causal"] = config.get("is_causal", True)
        activation = config.choice("activation_function", _ACTIVATIONS, "gelu_new")
    return validated(Spec, _CLASSIC | settings | {"mlp": _ACTIVATIONS[activation]}, "model")


def _llama_spec(config: Settings, family: str) -> Spec:
    config.require({"hidden_act": ("silu", "swish"), "use_mrope": (False,)})
    config.get("is_decoder")
    # transformers' Qwen2 has its own biases, and its Qwen3 none in the MLP, whatever these two say.
    biased, mlp_biased = bool(config.get("attention_bias")) and family != "qwen2", bool(config.get("mlp_bias"))
    settings = {"head_size": 128} if family == "qwen3" else {}
    settings |= _read_keys(config, _LLAMA_KEYS) | {
        "causal": config.get("is_causal", True),
        "qk_norm": family == "qwen3",
        "qkv_bias": biased or family == "qwen2",
        "out_bias": biased,
        "mlp_bias": mlp_biased and family == "llama",
    }
    scaling, parameters = config.get("rope_scaling"), config.get("rope_parameters")
    original = config.get("original_max_position_embeddings")
    rotary = Settings(
        {"rope_theta": config.get("rope_theta", 10_000.0)}
        | (scaling or parameters or {})
        | ({"original_max_position_embeddings": original} if original else {}),
        f"The rotary scaling in {config.source}",
    )
    spec = validated(Spec, settings | {"rotary_base": rotary["rope_theta"]}, "model")
    config.choice("layer_types", [["full_attention"] * len(config.get("layer_types", ()))])
    if config.get("sliding_window", spec.context) < spec.context and family == "llama":  # Qwen's needs its switch
        config.choice("sliding_window", ())
    return scale_rotary(spec, rotary)


def scale_rotary(spec: Spec, scaling: Settings) -> Spec:
    """Every supported kind of scaling comes down to a divisor for each frequency, and a gain."""
    kinds = ("default", "linear", "llama3", "yarn", "longrope")
    kind = scaling.choice("rope_type", kinds, scaling.choice("type", kinds, "default"))
    scaling.require({"partial_rotary_factor": (1,)})
    index = np.arange(spec.head_size // 2)
    original = scaling.get("original_max_position_embeddings") or spec.context
    factor, gain = scaling.get("factor") or spec.context / original, 1.0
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
        gain = scaling.get("attention_factor", 1 + 0.1 * log(max(factor, 1)))
    divisors = 1 / (1 - slowed + slowed / factor)
    if kind == "longrope":  # only the form that does not change with the length of the text
        divisors = np.array(scaling.choice("long_factor", [scaling["short_factor"]], scaling["short_factor"]))
        gain = scaling.get("attention_factor", (1 + log(max(factor, 1)) / log(original)) ** 0.5)
    scaling.finish("finetuned")
    if kind == "default":
        return spec
    return spec.replace(rotary_divisors=list(divisors * (spec.rotary_divisors or 1)), rotary_gain=gain)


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
