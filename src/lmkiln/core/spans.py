"""Spans of a text. They start and end between units: words, numbers and single signs."""

import re

# In these scripts no space marks a word's end, or particles cling to it, so each character is a unit.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
_MARKS = "\u0300-\u036f\u0591-\u05bd\u064b-\u065f\u0900-\u0963\u0981-\u0dff\u200c\u200d"  # with the Indic letters
_LETTER = f"(?:[^\\W\\d_{_UNSPACED}]|[{_MARKS}])"
UNIT = re.compile(f"\\d+|{_LETTER}+|\\S")
_WITHIN_UNIT = re.compile(f"(?<=\\d)\\d|(?<={_LETTER}){_LETTER}")


def occurrences(value: str, text: str) -> list[int]:
    """Where the value stands in the text as a span."""
    found, at = [], text.find(value) if value and value == value.strip() else -1
    while at >= 0:
        if not (_WITHIN_UNIT.match(text, at) or _WITHIN_UNIT.match(text, at + len(value))):
            found.append(at)
        at = text.find(value, at + 1)
    return found
