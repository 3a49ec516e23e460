"""XLM-RoBERTa: RoBERTa, with a SentencePiece vocabulary for a hundred languages."""

from lmkiln.formats.families.roberta import Roberta


class XlmRoberta(Roberta):
    name, tokenizer_class = "xlm-roberta", "XLMRoberta"


FAMILY = XlmRoberta()
