"""Puts back the diacritics of a question that was typed without them, as the stored questions spell its words.

An embedder knows "bệnh viện", and makes little of "benh vien".
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from lmkiln.match.wording import bare

_WORD = re.compile(r"[^\W\d_]+")
_MOST_TEXTS = 20_000  # these hold a sheet's common words, and a larger sheet then loads no slower


class Accents:
    def __init__(self, texts: Iterable[str]) -> None:
        self._pairs: Counter[tuple[str, str]] = Counter()
        words: Counter[str] = Counter()
        for _, text in zip(range(_MOST_TEXTS), texts, strict=False):
            found = _WORD.findall(unicodedata.normalize("NFC", text).lower())
            words.update(found)
            self._pairs.update(pairwise(found))
        self._spellings: dict[str, dict[str, int]] = {}
        for word, count in words.items():
            self._spellings.setdefault(bare(word), {})[word] = count
        self._has_marks = any(bare(word) != word for word in words)

    def restore(self, text: str) -> str:
        """A text that has any diacritics was typed with care, and is left alone."""
        if not self._has_marks or bare(text) != unicodedata.normalize("NFC", text):
            return text
        # The best path through each word's spellings: neighbours that were seen together count the most.
        paths: dict[str, tuple[float, tuple[str, ...]]] = {"": (0.0, ())}
        for word in _WORD.findall(text.lower())[:200]:
            choices = self._spellings.get(word, {word: 1})
            paths = {
                spelling: max(
                    (
                        score + count / sum(choices.values()) + 2 * min(3, self._pairs[last, spelling]) ** 0.5,
                        (*path, spelling),
                    )
                    for last, (score, path) in paths.items()
                )
                for spelling, count in choices.items()
            }
        best = iter(max(paths.values())[1])

        def spelt(word: re.Match[str]) -> str:
            spelling = next(best, word[0].lower())
            return word[0] if spelling == word[0].lower() else spelling.capitalize() if word[0].istitle() else spelling

        return _WORD.sub(spelt, text)
