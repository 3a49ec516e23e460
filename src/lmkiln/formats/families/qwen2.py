"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from typing import Any

from lmkiln.core.spec import Spec
from lmkiln.core.weights import Weights
from lmkiln.formats.families.llama import LlamaLike
from lmkiln.formats.settings import Settings


class Qwen2(LlamaLike):
    name, class_name, tokenizer_class, gguf_names = "qwen2", "Qwen2", "Qwen2", ("qwen2",)

    def biases(self, attention_bias: bool, mlp_bias: bool) -> dict[str, bool]:
        return {"qkv_bias": True}

    def read_gguf(self, sizes: dict[str, Any], fields: Settings, theirs: Weights) -> Spec:
        return super().read_gguf(sizes | {"head_size": sizes["width"] // sizes["heads"]}, fields, theirs)


FAMILY = Qwen2()
