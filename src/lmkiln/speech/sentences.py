"""Long text in pieces that Bark can say in its 13 seconds."""

import re
import unicodedata

_LONGEST = 170  # Latin letters, at an unhurried pace
# After a sentence; failing that after a clause, then a word, then anywhere.
_BREAKS = (
    r"(?<=[.!?…।؟])\s+|(?<=[.!?][\"'”’)])\s+|(?<=[。！？])",
    r"(?<=[,;:—])\s+|(?<=[，；：、])",
    r"\s+",
    r"(?<=.)",
)


def _length(text: str) -> int:
    """An ideograph, a syllable or a digit takes as long to say as several letters."""
    return sum(4 if letter.isdigit() or unicodedata.east_asian_width(letter) == "W" else 1 for letter in text)


def split(text: str, level: int = 0) -> list[str]:
    text = " ".join(text.split())
    if _length(text) <= _LONGEST:
        return [text] if text else []
    cuts = [0, *(found.end() for found in re.finditer(_BREAKS[level], text)), len(text)]
    pieces, start = [], 0
    for before, end in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        if before > start and _length(text[start:end].strip()) > _LONGEST:
            pieces.append(text[start:before])
            start = before
    return [part for piece in [*pieces, text[start:]] for part in split(piece, level + 1)]
