"""GPT-2."""

from collections.abc import Container
from typing import Any

from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.errors import validated
from lmkiln.formats.family import (
    ACTIVATIONS,
    CLASSIC,
    COMMON_KEYS,
    GGUF_MODULES,
    Family,
    activation_name,
    read_keys,
    write_keys,
)
from lmkiln.formats.layout import Layout
from lmkiln.formats.settings import Settings

_KEYS = {
    "vocab_size": ("vocab_size", 50257),
    "context": ("n_positions", 1024),
    "layers": ("n_layer", 12),
    "width": ("n_embd", 768),
    "heads": ("n_head", 12),
    "mlp_width": ("n_inner", None),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tied": ("tie_word_embeddings", True),
}
_MODULES = {
    "embed": "transformer.wte",
    "positions": "transformer.wpe",
    "attention_norm": "ln_1",
    "attention.qkv": "attn.c_attn",
    "attention.out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
    "norm": "transformer.ln_f",
    "head": "lm_head",
    "scorer.0": "score",
}


# Old checkpoints store their causal masks.
LAYOUT = Layout(_MODULES, "transformer.h.{}.", transposed=True, ignored=r"\.attn\.(masked_)?bias$")


class Gpt2(Family):
    name, class_name, tokenizer_class, prefix, gguf_names = "gpt2", "GPT2", "GPT2", "transformer.", ("gpt2",)
    gguf_eps_key = "attention.layer_norm_epsilon"

    def read_config(self, config: Settings) -> Spec:
        config.get("is_decoder")  # it always is one
        # transformers also takes the common names for GPT-2's sizes, and lets them win.
        aliases = {ours: COMMON_KEYS[ours] for ours in ("context", "layers", "width", "heads")}
        settings = read_keys(config, _KEYS) | read_keys(config, aliases) | {"causal": config.get("is_causal", True)}
        activation = config.choice("activation_function", ACTIVATIONS, "gelu_new")
        return validated(Spec, CLASSIC | settings | {"mlp": ACTIVATIONS[activation]}, "model")

    def layout(self, spec: Spec) -> Layout:
        return LAYOUT

    def write_config(self, spec: Spec) -> dict[str, Any]:
        config = write_keys(spec, _KEYS) | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), spec.dropout)
        config |= {} if spec.scorer else {"architectures": ["GPT2LMHeadModel"]}
        return config | {"activation_function": activation_name(spec, ACTIVATIONS)}

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        return validated(Spec, sizes | CLASSIC | {"mlp": "gelu_tanh"}, "model")

    def gguf_layout(self, spec: Spec, theirs: Container[str] = ()) -> Layout:
        return Layout(GGUF_MODULES | {"attention.qkv": "attn_qkv", "mlp.up": "ffn_up"}, "blk.{}.")


FAMILY = Gpt2()
