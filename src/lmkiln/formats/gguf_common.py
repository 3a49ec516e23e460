"""What reading and writing GGUF agree on."""

import numpy as np

from lmkiln.formats import names
from lmkiln.spec import Spec
from lmkiln.tokenizer import GPT2_PATTERN, WORD_PATTERN

ARCHITECTURES = {"gpt2": names.GGUF_GPT2} | dict.fromkeys(("llama", "qwen2", "qwen3"), names.GGUF_LLAMA)

# Our setting -> its key, after the architecture's name.
SIZE_KEYS = {
    "context": "context_length",
    "layers": "block_count",
    "width": "embedding_length",
    "mlp_width": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_size": "attention.key_length",
}

# llama.cpp has its pre-tokenizers built in, by name: the patterns that each splits by, in turn.
_QWEN2_PATTERN = WORD_PATTERN.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
PRE_TOKENIZERS = {
    "gpt-2": (GPT2_PATTERN,),
    "smollm": (r"\p{N}", GPT2_PATTERN),
    "qwen2": (_QWEN2_PATTERN,),
    "qwen35": (WORD_PATTERN,),
    "llama-bpe": (_QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),),
}


def eps_key(architecture: str) -> str:
    return f"attention.layer_norm_{'' if architecture == 'gpt2' else 'rms_'}epsilon"


def reorder_rotary(architecture: str, spec: Spec, name: str, tensor: np.ndarray, writing: bool) -> np.ndarray:
    """Its `llama` turns neighbouring values of a head, where we turn one from each half."""
    if architecture != "llama" or name.split(".")[-2] not in ("attn_q", "attn_k"):
        return tensor
    pairs = (2, spec.head_size // 2) if writing else (spec.head_size // 2, 2)
    return tensor.reshape(-1, *pairs, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
