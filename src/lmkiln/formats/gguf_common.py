"""What reading and writing GGUF agree on."""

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
