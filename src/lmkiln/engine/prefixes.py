"""The caches of finished replies, kept so that a prompt which starts the same way is not read twice."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lmkiln.executor import Executor, SequenceCache

SHORTEST_PREFIX = 16  # reading fewer tokens again costs no more than copying them
_MOST_KEPT = 64
_LEAST_ROOM = 1024


class Entry(NamedTuple):
    tokens: list[int]
    cache: SequenceCache
    prompt_length: int


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens two sequences start with in common, or 0 if too few to be of use."""
    count = min(len(first), len(second))
    if count < SHORTEST_PREFIX or first[:SHORTEST_PREFIX] != second[:SHORTEST_PREFIX]:
        return 0
    differences = np.flatnonzero(np.not_equal(first[:count], second[:count]))
    return int(differences[0]) if len(differences) else count


class Prefixes:
    """Holds up to `token_limit` tokens, and always the latest reply's. A limit of 0 turns it off."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self.token_limit = executor, 0
        self._kept: list[Entry] = []

    def keep(self, entry: Entry) -> None:
        if self.token_limit and entry.cache.length >= SHORTEST_PREFIX:
            self._kept = [*self._kept[-_MOST_KEPT:], entry]
            while len(self._kept) > 1 and sum(each.cache.length for each in self._kept) > self.token_limit:
                del self._kept[0]

    def cache_for(self, tokens: list[int], capacity: int, running: Iterable[Entry]) -> SequenceCache:
        """A cache that starts with the longest known prefix of `tokens`, and leaves one at least to be read."""
        if not self.token_limit:
            return self._executor.new_cache(capacity)
        entries = [*self._kept, *running]
        # From an entry's last token on, its cache may hold wrong guesses.
        lengths = [min(shared_length(each.tokens, tokens), each.cache.length, len(each.tokens) - 1) for each in entries]
        best = max(range(len(entries)), key=lengths.__getitem__, default=-1)
        length = min(lengths[best], len(tokens) - 1) if entries else 0
        # The next turn of a chat takes over the last one's cache, which was made with room for that.
        continues = length and best < len(self._kept) and lengths[best] >= entries[best].prompt_length > 0
        if continues and self._kept.pop(best).cache.capacity >= capacity:
            entries[best].cache.length = length
            return entries[best].cache
        cache = self._executor.new_cache(min(self._executor.spec.context, max(_LEAST_ROOM, 2 * capacity)))
        if length:
            cache.copy_from(entries[best].cache, length)
        return cache
