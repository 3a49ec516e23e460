"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from lmkiln.core.spec import Spec
from lmkiln.formats.families.llama import LlamaLike, has_only_qkv_bias
from lmkiln.formats.family import Needs


class Qwen2(LlamaLike):
    name, tokenizer_class = "qwen2", "Qwen2"

    def biases(self, attention_bias: bool, mlp_bias: bool) -> dict[str, bool]:
        return {"qkv_bias": True, "out_bias": False, "mlp_bias": False}

    def is_nearest(self, spec: Spec) -> bool:
        return spec.positions == "rotary" and not spec.qk_norm and has_only_qkv_bias(spec)

    def gguf_needs(self, spec: Spec) -> Needs:
        return super().gguf_needs(spec) | {"head_size": (spec.width / spec.heads,)}


FAMILY = Qwen2()
