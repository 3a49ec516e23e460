"""Separate examples, packed side by side into rows in which they never see each other."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np
import xxhash

from lmkiln.jit.abi import round_up
from lmkiln.readers.spelling import folded
from lmkiln.training.data.batches import Batch

_OPEN_ROWS = 32  # that an example may still go into; it bounds the search, which is then linear in the examples
_LENGTH_STEP = 16  # the fused kernels work on whole vectors
Row = TypeVar("Row")


class Example(NamedTuple):
    """`counted` and each field have a value for each token, or one value for them all."""

    tokens: np.ndarray
    counted: np.ndarray
    fields: Mapping[str, np.ndarray | np.generic]
    splits: tuple[int, ...] = ()  # where its second and later texts start


def _arrange(lengths: Sequence[int], length: int) -> list[list[int]]:
    """Each example goes into the first recent row that has room."""
    rows: list[list[int]] = []
    room: list[int] = []
    for index, needed in enumerate(lengths):
        row = next((row for row in range(max(0, len(rows) - _OPEN_ROWS), len(rows)) if room[row] >= needed), len(rows))
        if row == len(rows):
            rows.append([])
            room.append(length)
        rows[row].append(index)
        room[row] -= needed
    return rows


def _fill(rows: Sequence[Sequence[Example]], length: int) -> Batch:
    """Beside the examples' own fields, it has `segments`, which numbers the texts in each row."""
    shape = (len(rows), length)
    tokens, counted = np.zeros(shape, np.int64), np.zeros(shape, bool)
    fields = {name: np.zeros(shape, value.dtype) for name, value in rows[0][0].fields.items()}
    starts = np.ones_like(tokens)  # each token of padding is a segment of its own
    for row, examples in enumerate(rows):
        at = 0
        for example in examples:
            end = at + len(example.tokens)
            tokens[row, at:end], counted[row, at:end], starts[row, at + 1 : end] = example.tokens, example.counted, 0
            for name, value in example.fields.items():
                fields[name][row, at:end] = value
            for split in example.splits:
                starts[row, at + split] = 1
            at = end
    return Batch(tokens, counted, fields | {"segments": starts.cumsum(axis=1)})


def pack(examples: Sequence[Example], length: int) -> Batch:
    """In rows of `length`, or as long as the longest example needs."""
    lengths = [len(example.tokens) for example in examples]
    if max(lengths) > length:
        length = round_up(max(lengths), _LENGTH_STEP)
    return _fill([[examples[index] for index in row] for row in _arrange(lengths, length)], length)


class ExampleBatches:
    """Each epoch shuffles the examples and takes one variant of each: the first in half of the epochs.

    An example that is longer than `length` makes its step's rows longer, and fewer.
    """

    def __init__(
        self,
        variants: Sequence[Sequence[Example]],
        length: int,
        sequences: int,
        seed: int,
        disturb: Callable[[list[Example], np.random.Generator], list[Example]] | None = None,
    ) -> None:
        self._variants, self._length, self._sequences = variants, length, sequences
        self._seed, self._disturb = seed, disturb
        self.size = sum(len(each[0].tokens) for each in variants)
        self._first_rows = [0]  # of each epoch so far
        self._rows = lru_cache(maxsize=2)(self._packed_epoch)

    def _packed_epoch(self, epoch: int) -> list[list[Example]]:
        random = np.random.default_rng([self._seed, 0, epoch])
        order, picks = random.permutation(len(self._variants)), random.random(len(self._variants)) * 1.5 - 0.5
        chosen = [
            self._variants[index][int(max(0, pick) * len(self._variants[index]))]
            for index, pick in zip(order, picks, strict=True)
        ]
        if self._disturb:
            chosen = self._disturb(chosen, random)
        rows = _arrange([len(example.tokens) for example in chosen], self._length)
        return [[chosen[index] for index in rows[row]] for row in random.permutation(len(rows))]

    def _epoch_of(self, number: int) -> int:
        """The epoch that holds the row of this number."""
        while self._first_rows[-1] <= number:
            self._first_rows.append(self._first_rows[-1] + len(self._rows(len(self._first_rows) - 1)))
        return bisect_right(self._first_rows, number) - 1

    def _row(self, number: int) -> list[Example]:
        epoch = self._epoch_of(number)
        return self._rows(epoch)[number - self._first_rows[epoch]]

    def epochs(self, steps: int) -> float:
        rows = steps * self._sequences
        epoch = self._epoch_of(max(0, rows - 1))
        first, end = self._first_rows[epoch : epoch + 2]
        return epoch + (rows - first) / (end - first)

    def at(self, step: int, progress: float) -> Batch:
        rows = [self._row(step * self._sequences + row) for row in range(self._sequences)]
        if all(len(row[0].tokens) <= self._length for row in rows):
            return _fill(rows, self._length)
        return pack([example for row in rows for example in row], self._length)


def hold_out(
    rows: Sequence[Row], questions: Sequence[str], share: float = 0.03, most: int = 1000
) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and those to validate on. A question is on one side only, however it is spelt."""
    hashes = np.array([xxhash.xxh3_64_intdigest(folded(question).encode()) for question in questions], np.uint64)
    distinct = np.unique(hashes)
    chosen = np.isin(hashes, distinct[: min(most, int(share * len(distinct)))])
    chosen &= chosen.mean() < 0.2
    return list(compress(rows, ~chosen)), list(compress(rows, chosen))
