"""RoBERTa: BERT, with positions that count on from the id of its padding token."""

from typing import Any, ClassVar

from lmkiln.core.spec import Spec
from lmkiln.formats.families.bert import Bert
from lmkiln.formats.layout import Modules
from lmkiln.formats.settings import Settings

HEAD = {"scorer.0": "classifier.dense", "scorer.1": "classifier.out_proj"}


class Roberta(Bert):
    name, class_name, tokenizer_class, prefix, gguf_names = "roberta", "Roberta", "Roberta", "roberta.", ()
    modules: ClassVar[Modules] = Bert.modules | HEAD
    first_position, marks_second_text = 2, False

    def read_config(self, config: Settings) -> Spec:
        config.require({"pad_token_id": (1,)})
        return super().read_config(config)

    def write_config(self, spec: Spec) -> dict[str, Any]:
        return super().write_config(spec) | {"pad_token_id": 1}


FAMILY = Roberta()
