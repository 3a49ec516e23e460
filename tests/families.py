"""Tiny random models of each family, of odd shapes, as transformers saves them."""

import torch
import transformers
from helpers import tiny_tokenizer

SHAPE = {"vocab_size": 300, "hidden_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}
SHAPE |= {"intermediate_size": 72, "max_position_embeddings": 128}
DECODER = SHAPE | {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
FULL, WINDOW = "full_attention", "sliding_attention"
GEMMA = DECODER | {"head_dim": 20, "query_pre_attn_scalar": 20, "sliding_window": 10}
GEMMA |= {"layer_types": [WINDOW, WINDOW, FULL, WINDOW]}
GRANITE = DECODER | {"embedding_multiplier": 3, "residual_multiplier": 0.3, "logits_scaling": 4}
GRANITE |= {"attention_multiplier": 0.1, "tie_word_embeddings": True}
LFM2 = DECODER | {"full_attn_idxs": [2], "block_multiple_of": 5}
QWEN = DECODER | {"head_dim": 24, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
LINEAR = {FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e3}, WINDOW: {"rope_type": "default"}}
DECODERS = {
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3 stretched": ("gemma3_text", GEMMA | {"rope_parameters": LINEAR}),
    "smollm3": ("smollm3", DECODER),
    "granite": ("granite", GRANITE),
    "granite 4": (
        "granitemoehybrid",
        GRANITE
        | {"layer_types": [FULL] * 4, "num_local_experts": 0, "shared_intermediate_size": 56}
        | {"position_embedding_type": "rope", "mamba_n_heads": 2},
    ),
    "lfm2": ("lfm2", LFM2),
    "lfm3": ("lfm3", DECODER | {"head_dim": 20, "sliding_window": 9, "layer_types": ["conv", WINDOW, FULL, "conv"]}),
    "qwen3.5": ("qwen3_5_text", QWEN),
}
# These have settings that llama.cpp lacks.
ODD_DECODERS = {
    "gemma3 odd": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 7, "attention_bias": True}),
    "smollm3 windows": (
        "smollm3",
        DECODER | {"use_sliding_window": True, "sliding_window": 6, "no_rope_layer_interval": 2},
    ),
    "lfm2 biased": ("lfm2", LFM2 | {"conv_bias": True, "conv_L_cache": 5}),
    "lfm3 plain": ("lfm3", DECODERS["lfm3"][1] | {"use_sandwich_norm": False, "use_attention_gate": False}),
    # A head's output can be nearly 0 before its norm. At the usual eps, float32 then errs by 1e-4 in transformers too.
    "qwen3.5 odd": (
        "qwen3_5_text",
        QWEN | {"linear_key_head_dim": 10, "linear_value_head_dim": 37, "rms_norm_eps": 1e-4},
    ),
}
IDS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
ENCODERS = {
    "bert": ("bert", SHAPE),
    "roberta": ("roberta", SHAPE),
    "xlm-roberta": ("xlm-roberta", SHAPE),
    "mpnet": ("mpnet", SHAPE),
    "distilbert": ("distilbert", {"vocab_size": 300, "dim": 48, "n_layers": 2, "n_heads": 4, "hidden_dim": 72}),
    "modernbert": ("modernbert", SHAPE | IDS | {"local_attention": 12, "classifier_pooling": "mean"}),
    "embeddinggemma": ("gemma3_text", GEMMA | {"use_bidirectional_attention": True}),
}
CASES = DECODERS | ODD_DECODERS | ENCODERS


def disturbed(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.15
    return model.eval()


def saved(case, folder, kind=None, tokenizer=None, **more):
    """`kind` ends the name of one of transformers' AutoModel classes."""
    torch.manual_seed(0)
    family, settings = CASES.get(case) or (case, DECODER)
    kind = ("" if case in ENCODERS else "ForCausalLM") if kind is None else kind
    config = transformers.AutoConfig.for_model(family, **settings | more)
    model = disturbed(getattr(transformers, f"AutoModel{kind}").from_config(config))
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text((tokenizer or tiny_tokenizer()).to_json(), "utf-8")
    (folder / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<|im_start|>"}'
    )
    return model


def reloaded(folder, kind):
    auto = getattr(transformers, f"AutoModel{kind}")
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(name for names in report.values() for name in names if "pooler" not in name), report
    return model
