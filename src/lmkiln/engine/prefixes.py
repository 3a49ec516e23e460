"""The caches of finished replies, kept so that a prompt which starts the same way is not read twice."""

from collections.abc import Iterable

import numpy as np

from lmkiln.executor import SequenceCache

SHORTEST_PREFIX = 16  # reading fewer tokens again costs no more than copying them
_MAX_KEPT = 64

Entry = tuple[list[int], SequenceCache]


def shared_length(first: list[int], second: list[int]) -> int:
    """How many tokens two sequences start with in common, or 0 if too few to be of use."""
    count = min(len(first), len(second))
    if count < SHORTEST_PREFIX or first[:SHORTEST_PREFIX] != second[:SHORTEST_PREFIX]:
        return 0
    differences = np.flatnonzero(np.not_equal(first[:count], second[:count]))
    return int(differences[0]) if len(differences) else count


class Prefixes:
    """Holds up to `token_limit` tokens, and always the latest reply's. A limit of 0 turns it off."""

    def __init__(self, token_limit: int) -> None:
        self.token_limit = token_limit
        self._kept: list[Entry] = []

    def keep(self, tokens: list[int], cache: SequenceCache) -> None:
        if not self.token_limit or cache.length < SHORTEST_PREFIX:
            return
        # A chat's last turn makes the one before it useless.
        kept = [entry for entry in self._kept if shared_length(entry[0], tokens) < 0.9 * entry[1].length]
        kept = [*kept[-_MAX_KEPT:], (tokens, cache)]
        while len(kept) > 1 and sum(entry[1].length for entry in kept) > self.token_limit:
            del kept[0]
        self._kept = kept

    def fill(self, cache: SequenceCache, tokens: list[int], running: Iterable[Entry]) -> None:
        """Start `cache` with the longest known prefix of `tokens`, leaving one token at least to be read."""
        for known, other in [*self._kept, *running] if self.token_limit else ():
            length = min(shared_length(known, tokens), other.length, len(tokens) - 1)
            if length > cache.length:
                best, cache.length = other, length
        if cache.length:
            cache.copy_from(best, cache.length)
