"""Qwen3: Llama with a norm on each query and key."""

from typing import Any, ClassVar

from lmkiln.core.spec import Spec
from lmkiln.formats.families.llama import LlamaLike


class Qwen3(LlamaLike):
    name, tokenizer_class = "qwen3", "Qwen2"
    defaults: ClassVar[dict[str, Any]] = {"head_size": 128, "qk_norm": True}

    def biases(self, attention_bias: bool, mlp_bias: bool) -> dict[str, bool]:
        return {"qkv_bias": attention_bias, "out_bias": attention_bias, "mlp_bias": False}

    def is_nearest(self, spec: Spec) -> bool:
        return spec.positions == "rotary" and spec.qk_norm


FAMILY = Qwen3()
