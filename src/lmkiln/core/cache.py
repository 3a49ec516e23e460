"""What an executor keeps of one sequence, and how far back it can go."""

from typing import Any, NamedTuple, Self

_MOST_SNAPSHOTS = 3  # the first, which is often a system prompt's end, and the latest two


class Snapshot(NamedTuple):
    earliest: int  # it can stand for any length from this one
    length: int  # to this one
    state: Any  # never changed, so that caches can share it
    nbytes: int


class KVCache:
    """For the first `length` tokens of a sequence.

    Full attention keeps every token's keys, and can go back to any. Windows and recurrent layers keep a state of a
    fixed size, which can go back only to `earliest`, or to a snapshot. So `trim` and `copy_from` may keep fewer
    tokens than asked for: the caller looks at `length` afterwards, and reads the rest again.
    """

    def __init__(self, capacity: int, nbytes: int, forgets: bool) -> None:
        self.capacity, self.forgets, self._own_bytes = capacity, forgets, nbytes
        self.length = self.earliest = 0
        self._snapshots: list[Snapshot] = []

    def _copy_keys(self, other: Self, length: int) -> None:
        raise NotImplementedError

    def _state(self, copied: bool) -> tuple[Any, int]:
        """The part of a fixed size, and its bytes."""
        return None, 0

    def _restore(self, state: Any) -> None: ...

    @property
    def nbytes(self) -> int:
        return self._own_bytes + sum(each.nbytes for each in self._snapshots)

    def reach(self, length: int) -> int:
        """The most tokens, up to `length`, that it can go back to."""
        length = min(length, self.length)
        if length >= self.earliest:
            return length
        return max((min(length, each.length) for each in self._snapshots if each.earliest <= length), default=0)

    def snapshot(self) -> None:
        """Make sure that it can come back to where it is."""
        if self.forgets:
            earlier = self._snapshots[:1] + self._snapshots[1:][2 - _MOST_SNAPSHOTS :]
            self._snapshots = [*earlier, Snapshot(self.earliest, self.length, *self._state(copied=True))]

    def trim(self, length: int) -> None:
        """Keep at most the first `length` tokens."""
        if self.earliest or self._snapshots:
            self._go_to(self, length)
        else:
            self.length = min(self.length, length)

    def copy_from(self, other: Self, length: int) -> None:
        """Start with at most the first `length` tokens of another cache."""
        self._copy_keys(other, other.reach(length))
        self._go_to(other, length)

    def _go_to(self, other: Self, length: int) -> None:
        length, earliest = other.reach(length), other.earliest
        kept = [each._replace(length=min(each.length, length)) for each in other._snapshots if each.earliest <= length]
        if 0 < length < earliest:
            earliest, _, state, _ = next(each for each in kept if each.length == length)
        else:
            state = other._state(copied=False)[0] if length and other is not self else None
        self.length = 0  # in case Ctrl-C comes halfway
        if state is not None:
            self._restore(state)
        self._snapshots, self.earliest, self.length = kept if length else [], min(earliest, length), length

    def begin_run(self) -> int:
        """Return its length. Until `end_run`, a cache that forgets counts as empty: Ctrl-C may leave it anywhere."""
        length = self.length
        if self.forgets:
            self.length = 0
            if not length:
                self._snapshots, self.earliest = [], 0
        return length

    def end_run(self, length: int, earliest: int) -> None:
        self.earliest = max(self.earliest, earliest)
        self.length = length
