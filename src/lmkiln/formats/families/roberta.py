"""RoBERTa: BERT, with positions that count on from the id of its padding token."""

from lmkiln.core.spec import Spec
from lmkiln.formats.families.bert import Bert
from lmkiln.formats.settings import Settings


class Roberta(Bert):
    name, tokenizer_class, prefix, first_position = "roberta", "Roberta", "roberta.", 2

    def read_config(self, config: Settings) -> Spec:
        config.require({"pad_token_id": (1,)})
        return super().read_config(config)


FAMILY = Roberta()
