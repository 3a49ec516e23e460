"""The ways in which people type one question."""

import re
import unicodedata

_ACCENTS = re.compile("[\u0300-\u036f\u064b-\u0652\u0591-\u05c7]")  # other marks are letters of their scripts
_STROKED = str.maketrans("đĐłŁøØı", "dDlLoOi")


def without_diacritics(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", text))).translate(_STROKED)


class _PunctuationToSpace(dict[int, int | None]):
    def __missing__(self, code: int) -> int | None:
        is_punctuation = unicodedata.category(chr(code))[0] == "P" and chr(code) not in "#%"
        self[code] = None if chr(code) in "'’" else ord(" ") if is_punctuation else code
        return self[code]


_PUNCTUATION = _PunctuationToSpace()


def without_punctuation(text: str) -> str:
    return " ".join(text.translate(_PUNCTUATION).split())


def folded(text: str) -> str:
    """What is left without case, diacritics, punctuation and Unicode's choices of form."""
    return without_punctuation(without_diacritics(unicodedata.normalize("NFKC", text).casefold()))


def spellings(question: str) -> list[str]:
    """The question itself, then as it might be typed."""
    forms = [question, question.rstrip(" ?？.。!！").lstrip("¿¡"), without_punctuation(question)]
    forms += [form.lower() for form in forms]
    forms += [without_diacritics(form) for form in forms]
    return list(dict.fromkeys(form for form in forms if form))


def is_question(text: str) -> bool:
    """Whether it ends in some script's question mark."""
    return text.rstrip(" *_\"'”’)").endswith(("?", "？", "؟", "\u037e", "፧"))
