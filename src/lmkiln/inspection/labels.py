"""Names for the tokens of a text that tell them apart."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from lmkiln.core.tokenizer import Tokenizer

_CHARACTER = re.compile(rb"(?s)[\xc0-\xff][\x80-\xbf]{0,3}|.")
_SHOWN = str.maketrans({"\n": "↵", "\t": "→", " ": "·"})


class TokenLabel(NamedTuple):
    text: str  # every character that the token has a byte of, with white space made visible
    part: str  # as "2/3", for the second of three tokens that one character is split between
    occurrence: int  # from 1, where the text has it more than once; else 0

    def __str__(self) -> str:
        return " ".join(filter(None, [self.text, self.part, f"#{self.occurrence}" if self.occurrence else ""]))


def token_labels(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[TokenLabel]:
    pieces = [tokenizer.token_bytes(token) for token in tokens]
    owners = [number for number, piece in enumerate(pieces) for _ in piece]  # of each byte
    texts, parts = [""] * len(pieces), [list[str]() for _ in pieces]
    for found in _CHARACTER.finditer(b"".join(pieces)):
        sharing = [owner for owner, _ in groupby(owners[found.start() : found.end()])]
        for place, owner in enumerate(sharing, 1):
            texts[owner] += found[0].decode(errors="backslashreplace")
            parts[owner] += [f"{place}/{len(sharing)}"] if len(sharing) > 1 else []
    names = [(text.translate(_SHOWN) or "…", " ".join(own)) for text, own in zip(texts, parts, strict=True)]
    totals, seen, labels = Counter(names), Counter[tuple[str, str]](), []
    for name in names:
        seen[name] += 1
        labels.append(TokenLabel(*name, seen[name] if totals[name] > 1 else 0))
    return labels
