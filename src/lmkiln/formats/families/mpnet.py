"""MPNet: BERT with RoBERTa's positions, and a bias on attention by distance that all layers share."""

from typing import ClassVar

from lmkiln.core.spec import Spec
from lmkiln.formats.families.bert import Bert
from lmkiln.formats.families.roberta import HEAD
from lmkiln.formats.layout import Modules
from lmkiln.formats.settings import Settings

_BUCKETS = 32  # transformers uses so many whatever the setting says


class MPNet(Bert):
    name, class_name, tokenizer_class, prefix, gguf_names = "mpnet", "MPNet", "MPNet", "mpnet.", ()
    modules: ClassVar[Modules] = {
        **Bert.modules,
        **HEAD,
        "attention.qkv": ("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        "attention.out": "attention.attn.o",
    }
    norms = ("attention.LayerNorm", "output.LayerNorm")
    first_position, has_token_types, marks_second_text = 2, False, False

    def read_config(self, config: Settings) -> Spec:
        config.require({"relative_attention_num_buckets": (_BUCKETS,)})
        return super().read_config(config).replace(distance_buckets=_BUCKETS)

    def gguf_name(self, spec: Spec) -> None:
        return None


FAMILY = MPNet()
