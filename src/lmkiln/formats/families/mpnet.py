"""MPNet: BERT with RoBERTa's positions, and a bias on attention by distance that all layers share."""

from lmkiln.core.spec import Spec
from lmkiln.formats.families.bert import Bert
from lmkiln.formats.settings import Settings

_BUCKETS = 32  # transformers uses so many whatever the setting says


class MPNet(Bert):
    name, tokenizer_class, prefix = "mpnet", "MPNet", "mpnet."
    qkv = ("attention.attn.q", "attention.attn.k", "attention.attn.v")
    attention_out, attention_norm = "attention.attn.o", "attention.LayerNorm"
    first_position, has_token_types = 2, False

    def read_config(self, config: Settings) -> Spec:
        config.require({"relative_attention_num_buckets": (_BUCKETS,)})
        return super().read_config(config).replace(distance_buckets=_BUCKETS)


FAMILY = MPNet()
