"""Qwen3: Llama with a norm on each query and key."""

from typing import Any, ClassVar

from lmkiln.formats.families.llama import LlamaLike


class Qwen3(LlamaLike):
    name, class_name, tokenizer_class, gguf_names = "qwen3", "Qwen3", "Qwen2", ("qwen3",)
    defaults: ClassVar[dict[str, Any]] = {"head_size": 128, "qk_norm": True}


FAMILY = Qwen3()
