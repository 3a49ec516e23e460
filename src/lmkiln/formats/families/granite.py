"""Granite: Llama with fixed factors on its embeddings, attention scores, sublayers and logits."""

from typing import Any, ClassVar

import numpy as np

from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.formats.families.llama import Llama
from lmkiln.formats.family import Keys
from lmkiln.formats.settings import Settings


class Granite(Llama):
    name, class_name, tokenizer_class = "granite", "Granite", "GPT2"
    gguf_names: tuple[str, ...] = ("granite",)
    keys: ClassVar[Keys] = {
        **Llama.keys,
        "embedding_scale": ("embedding_multiplier", 1.0),
        "attention_scale": ("attention_multiplier", 1.0),
        "residual_scale": ("residual_multiplier", 1.0),
    }

    def read_sizes(self, config: Settings, **more: Any) -> Spec:
        return super().read_sizes(config, logit_scale=1 / config.get("logits_scaling", 1), **more)

    def write_sizes(self, spec: Spec) -> dict[str, Any]:
        scale = spec.attention_scale or spec.head_size**-0.5
        return super().write_sizes(spec) | {"attention_multiplier": scale, "logits_scaling": 1 / spec.logit_scale}

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        # The converter writes Granite 4's keys for experts and Mamba layers even where it has none.
        fields.matching(r"ssm\..*|expert_shared_feed_forward_length")
        scales = {
            "embedding_scale": fields.get("embedding_scale") or 1.0,
            "attention_scale": fields.get("attention.scale") or None,
            "residual_scale": fields.get("residual_scale") or 1.0,
            "logit_scale": 1 / fields["logit_scale"],
            "unturned_layers": [] if fields.get("rope.scaling.finetuned", True) else list(range(sizes["layers"])),
        }
        if isinstance(counts := sizes.get("kv_heads"), list) and len(set(counts)) == 1:
            scales["kv_heads"] = counts[0]
        return super().read_gguf(sizes | scales, fields, theirs)

    def write_gguf(self, spec: Spec) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        keys, tensors = super().write_gguf(spec)
        keys |= {"embedding_scale": spec.embedding_scale, "residual_scale": spec.residual_scale}
        keys |= {"attention.scale": spec.attention_scale or spec.head_size**-0.5, "logit_scale": 1 / spec.logit_scale}
        return keys | {"rope.scaling.finetuned": not spec.unturned_layers}, tensors


FAMILY = Granite()
