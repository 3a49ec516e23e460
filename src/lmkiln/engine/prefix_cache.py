"""The caches of finished replies, kept so that a prompt which starts the same way is not read twice."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lmkiln.core.cache import KVCache

SHORTEST_PREFIX = 16  # reading fewer tokens again costs no more than copying them
_MOST_KEPT = 64  # each new prompt is compared with all of them


class Entry(NamedTuple):
    tokens: list[int]
    cache: KVCache
    prompt_length: int


class Found(NamedTuple):
    cache: KVCache
    length: int
    shared: int  # more than `length`, if no cache can go back to where the prompts part
    continued: bool  # the prompt holds that reply's whole prompt, as a chat's next turn does, and takes its cache over


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens two sequences start with in common, or 0 if too few to be of use."""
    count = min(len(first), len(second))
    if count < SHORTEST_PREFIX or first[:SHORTEST_PREFIX] != second[:SHORTEST_PREFIX]:
        return 0
    differences = np.flatnonzero(np.not_equal(first[:count], second[:count]))
    return int(differences[0]) if len(differences) else count


class PrefixCache:
    """Holds caches of `limit` bytes in all, however full they are. A limit of 0 turns it off.

    The latest cache stays even if it alone is larger: a long chat would otherwise be read anew at every turn.
    """

    def __init__(self) -> None:
        self.limit = 0
        self._kept: list[Entry] = []

    def clear(self) -> None:
        self._kept = []

    def keep(self, entry: Entry) -> None:
        if self.limit and entry.cache.length >= SHORTEST_PREFIX:
            self._kept = [*self._kept[1 - _MOST_KEPT :], entry]
            while len(self._kept) > 1 and sum(each.cache.nbytes for each in self._kept) > self.limit:
                del self._kept[0]

    def find(self, tokens: list[int], running: Iterable[Entry]) -> Found | None:
        """The longest known prefix of `tokens` that leaves one at least to be read."""
        entries = [*self._kept, *running] if self.limit else []
        # From an entry's last token on, its cache may hold wrong guesses.
        shared = [min(shared_length(each.tokens, tokens), len(each.tokens) - 1, len(tokens) - 1) for each in entries]
        if not any(shared):
            return None
        lengths = [each.cache.reach(length) for each, length in zip(entries, shared, strict=True)]
        best = lengths.index(max(lengths))
        entry, whole = entries[best], shared_length(entries[best].tokens, tokens)
        continued = best < len(self._kept) and min(whole, entry.cache.length) >= entry.prompt_length > 0
        if continued:
            del self._kept[best]
        return Found(entry.cache, lengths[best], max(shared), continued)
