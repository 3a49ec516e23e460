"""XLM-RoBERTa: RoBERTa, with a SentencePiece vocabulary for a hundred languages."""

from lmkiln.formats.families.roberta import Roberta


class XlmRoberta(Roberta):
    name, class_name, tokenizer_class = "xlm-roberta", "XLMRoberta", "XLMRoberta"


FAMILY = XlmRoberta()
