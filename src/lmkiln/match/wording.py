"""A question's words, apart from the ways in which people type them."""

import re
import unicodedata
from typing import Any

from lmkiln.readers.spelling import without_diacritics

# Letters that are typed for each other: in Arabic and Persian, and the two kana. Then marks that are left out at will.
_VARIANTS: dict[int, Any] = {**str.maketrans("أإآٱةىیکؤئ−–", "ااااهييكوي--")} | {
    code: code - 0x60 for code in range(0x30A1, 0x30F7)
}
_VARIANTS |= dict.fromkeys(map(ord, "'’ʼ\u0640\u200b\u200c\u200d\xad"))
_VARIANTS |= {start + digit: ord("0") + digit for start in (0x660, 0x6F0, 0x966, 0x9E6, 0xE50) for digit in range(10)}
# A number keeps its sign and whatever stands between its digits, so that -5, 5*3 and 1/2 are not 5, 5-3 and 1.2.
_NUMBER = r"(?:(?<![\w.])[-+])?(?:(?<![\w.])\.)?\d+(?:(?:[.,:]| ?[-+*/×÷^<>=] ?)-?\d+)*"
# Python's \w leaves out the vowel signs of Indic and other scripts, and symbols such as € or the + of C++.
_WORD = re.compile(rf"{_NUMBER}|[^\s\d!-\"&-*,-/:-?\[-`{{-~¡¿«»“”„‘…—·،؛؟।、。「」『』【】《》]+")


def words(text: str) -> list[str]:
    """In lower case, and with their diacritics."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_VARIANTS)
    return [word.replace(" ", "") for word in _WORD.findall(text.casefold().replace("'", ""))]


def bare(word: str) -> str:
    """As it is typed with the least care."""
    return word if word.isascii() else without_diacritics(word.translate(_VARIANTS))


def search_key(text: str) -> str:
    return bare(" ".join(words(text)))


def differ_in_marks(one: str, other: str) -> bool:
    """Whether two words have the same letters under other diacritics, as dưa and dừa do. Dua could be either."""
    return one != other and bare(one) == bare(other) and bare(one) not in (one, other)
