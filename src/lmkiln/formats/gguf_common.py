"""What reading and writing GGUF agree on."""

import numpy as np

from lmkiln.formats import names
from lmkiln.spec import Spec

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

POOLING_TYPES = {"mean": 1, "first": 2, "last": 3}
# What GGUF has no key for, as JSON. Other readers pass over them.
PROVENANCE_KEY, POOLING_KEY, STOPPING_KEY = "lmkiln.provenance", "lmkiln.pooling", "lmkiln.stopping"


def eps_key(architecture: str) -> str:
    return f"attention.layer_norm_{'' if architecture == 'gpt2' else 'rms_'}epsilon"


def reorder_rotary(architecture: str, spec: Spec, name: str, tensor: np.ndarray, writing: bool) -> np.ndarray:
    """Its `llama` turns neighbouring values of a head, where we turn one from each half."""
    if architecture != "llama" or name.split(".")[-2] not in ("attn_q", "attn_k"):
        return tensor
    pairs = (2, spec.head_size // 2) if writing else (spec.head_size // 2, 2)
    return tensor.reshape(-1, *pairs, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
