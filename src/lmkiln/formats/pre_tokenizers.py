"""llama.cpp's pre-tokenizers. It has them built in, and a GGUF file only names one."""

from typing import NamedTuple

from lmkiln.core.tokenizer import GPT2_PATTERN, WORD_PATTERN


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # a text is split by each in turn
    whole_words: bool = False  # a piece that is a token is taken without merging
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_SENTENCE_PART = r" ?[^(\s|.,!?…。，、।۔،)]+"


def _words(digits: str, symbols_end: str = r"[\r\n]*") -> str:
    """The pattern of Qwen2, Llama 3 and their followers, which differ in how they group digits."""
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+{symbols_end}|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    """The pattern of GPT-4o and Tekken, which also split where a capital follows a small letter."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DIGIT, _TRIPLE = r"\p{N}", r"\p{N}{1,3}"
_DEEPSEEK_3 = (
    _TRIPLE,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
# The letters that had case in the Unicode of its day, where llama.cpp lists them one by one.
_DEEPSEEK = (r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", r"\s?[!-/:-~！-／：-～‘-‟　-。]+", r"\s+\z", _CJK, r"\p{N}+")

# An export takes the first name that fits.
_NAMES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((GPT2_PATTERN,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, GPT2_PATTERN)),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": PreTokenizer(
        (_words(_DIGIT),)
    ),
    "qwen35": PreTokenizer((WORD_PATTERN,)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": PreTokenizer(
        (_words(_TRIPLE),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words(_TRIPLE),)),
    "glm4 glm5": PreTokenizer((_words(_TRIPLE),), whole_words=True),
    "minicpm5": PreTokenizer((_TRIPLE, _words(r"\p{N}+")), whole_words=True),
    "seed-coder": PreTokenizer((_words(_DIGIT, symbols_end=""),)),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_cased_words(_TRIPLE, f"{_CONTRACTION}?"),)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_3),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_SENTENCE_PART,)),
    "viking": PreTokenizer((_SENTENCE_PART, _DIGIT)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2_PATTERN, "[0-9]{3}")),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2_PATTERN, r"\p{N}+", "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: splitter for names, splitter in _NAMES.items() for name in names.split()}
