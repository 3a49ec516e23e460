"""Wrong texts for pairs that come without any: other rows' texts, by the rare words that they share with the query."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, islice

from lmkiln.errors import UserError
from lmkiln.readers.records import Pair

_COMMONEST = 200  # texts that a word may be in; a commoner one says little, and would make the search quadratic


def with_rivals(pairs: Sequence[Pair], count: int) -> list[Pair]:
    """Scored pairs stay as they are. Where too few texts share a word with a query, any others make up the number."""
    if pairs[0].score is not None:
        return list(pairs)
    texts = list(dict.fromkeys(pair.second for pair in pairs))
    right: dict[str, set[str]] = defaultdict(set)
    holders: dict[str, list[str]] = defaultdict(list)
    for pair in pairs:
        right[pair.first].add(pair.second)
    for text in texts:
        for word in _words(text):
            holders[word].append(text)

    def rivals(number: int, query: str) -> list[str]:
        likeness: dict[str, float] = Counter()  # type: ignore[assignment]
        for some in (some for word in _words(query) if len(some := holders.get(word, [])) <= _COMMONEST):
            for text in some:
                likeness[text] += 1 / len(some)
        others = (texts[(number * 7919 + step) % len(texts)] for step in range(len(texts)))
        ranked = chain(sorted(likeness, key=likeness.__getitem__, reverse=True), others)
        return list(dict.fromkeys(islice((text for text in ranked if text not in right[query]), count)))

    found = [
        pair if pair.negatives else pair._replace(negatives=rivals(at, pair.first)) for at, pair in enumerate(pairs)
    ]
    if not any(pair.negatives for pair in found):
        raise UserError("Ranking takes wrong texts too: give scores, negatives, or at least two different answers.")
    return found


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\w+", text.casefold())))
