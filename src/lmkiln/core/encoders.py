"""Which pretrained encoder suits some texts, for matching, classifying and ranking."""

import re
from collections.abc import Sequence

ENGLISH = "sentence-transformers/all-mpnet-base-v2"
FAST_ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-mpnet-base-v2"
FAST_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ENGLISH_RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MULTILINGUAL_RANKER = "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1"

# Common in English. Another language has two or three of them at most, as Dutch has "is" and "of".
ENGLISH_WORDS = frozenset(
    re.split(
        r"\s+",
        "the and of to is are you your my it this that what how when where why which who can could does did have has "
        "with for from not be there they we our would should will about if or at any get need want please much many",
    )
)
_LETTERS = re.compile(r"[^\W\d_]+")


def has_foreign_letters(words: Sequence[str]) -> bool:
    """One café in an English sentence does not count."""
    return sum(not word.isascii() for word in words) > sum(word in ENGLISH_WORDS for word in words)


def is_english(texts: Sequence[str]) -> bool:
    """Whether nine in ten are. A few words alone, such as "Opening hours", are taken to be like the rest."""
    split = [_LETTERS.findall(text[:500].lower()) for text in texts[:: 1 + len(texts) // 2000]]
    english = [any(word in ENGLISH_WORDS for word in words) for words in split]
    foreign = sum(
        has_foreign_letters(words) or (len(words) > 7 and not plain)
        for words, plain in zip(split, english, strict=True)
    )
    variety = len(ENGLISH_WORDS.intersection(word for words in split for word in words))
    return foreign <= 0.1 * len(split) and sum(english) >= 0.3 * len(split) and variety >= min(8, 2 + len(split) // 4)
