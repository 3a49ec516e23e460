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


def _fill(rows: Sequence[Sequence[Example]], length: int, prefix: Sequence[int]) -> Batch:
    """Beside the examples' own fields, it has `segments`, which numbers the texts in each row.

    Each row has the prefix, and then `length` tokens more.
    """
    shape = (len(rows), len(prefix) + length)
    tokens, counted = np.zeros(shape, np.int64), np.zeros(shape, bool)
    fields = {name: np.zeros(shape, value.dtype) for name, value in rows[0][0].fields.items()}
    starts = np.ones_like(tokens)  # each token of padding is a segment of its own
    tokens[:, : len(prefix)], starts[:, 1 : len(prefix)] = prefix, 0
    for row, examples in enumerate(rows):
        at = len(prefix)
        for example in examples:
            end = at + len(example.tokens)
            tokens[row, at:end], counted[row, at:end], starts[row, at + 1 : end] = example.tokens, example.counted, 0
            for name, value in example.fields.items():
                fields[name][row, at:end] = value
            for split in example.splits:
                starts[row, at + split] = 1
            at = end
    return Batch(tokens, counted, fields | {"segments": starts.cumsum(axis=1)})


def pack(examples: Sequence[Example], length: int, prefix: Sequence[int] = ()) -> Batch:
    """In rows of `length`, or as long as the longest example needs. The examples are what follows the prefix."""
    lengths, length = [len(example.tokens) for example in examples], length - len(prefix)
    if max(lengths) > length:
        length = round_up(max(lengths), _LENGTH_STEP)
    return _fill([[examples[index] for index in row] for row in _arrange(lengths, length)], length, prefix)


class EpochRows:
    """Numbers the rows of all epochs in one run. Each epoch has as many as `count` says."""

    def __init__(self, count: Callable[[int], int]) -> None:
        self._count, self._firsts = count, [0]  # the first row of each epoch so far

    def place(self, number: int) -> tuple[int, int]:
        """The epoch that holds the row of this number, and its place there."""
        while self._firsts[-1] <= number:
            self._firsts.append(self._firsts[-1] + self._count(len(self._firsts) - 1))
        epoch = bisect_right(self._firsts, number) - 1
        return epoch, number - self._firsts[epoch]

    def epochs(self, rows: int) -> float:
        epoch = self.place(max(0, rows - 1))[0]
        first, end = self._firsts[epoch : epoch + 2]
        return epoch + (rows - first) / (end - first)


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
        prefix: Sequence[int] = (),
    ) -> None:
        self._variants, self._length, self._sequences = variants, length - len(prefix), sequences
        self._prefix = prefix
        self._seed, self._disturb = seed, disturb
        self.size = sum(len(each[0].tokens) for each in variants)
        self._rows = lru_cache(maxsize=2)(self._packed_epoch)
        self._epochs = EpochRows(lambda epoch: len(self._rows(epoch)))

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
        return self._evened([[chosen[index] for index in rows[row]] for row in random.permutation(len(rows))], random)

    def _evened(self, rows: list[list[Example]], random: np.random.Generator) -> list[list[Example]]:
        """Long rows share their steps with others of their length, so that no worker waits. A few rows come twice."""
        long = sorted((row for row in rows if len(row[0].tokens) > self._length), key=lambda row: -len(row[0].tokens))
        if not long or len(rows) < 8 * self._sequences:
            return rows
        rows = [*long, *(row for row in rows if len(row[0].tokens) <= self._length)]
        rows += rows[len(rows) // 2 :][: -len(rows) % self._sequences]
        steps = random.permutation(len(rows) // self._sequences) * self._sequences
        return [row for first in steps for row in rows[first : first + self._sequences]]

    def _row(self, number: int) -> list[Example]:
        epoch, place = self._epochs.place(number)
        return self._rows(epoch)[place]

    def epochs(self, steps: int) -> float:
        return self._epochs.epochs(steps * self._sequences)

    def at(self, step: int, progress: float) -> Batch:
        rows = [self._row(step * self._sequences + row) for row in range(self._sequences)]
        if all(len(row[0].tokens) <= self._length for row in rows):
            return _fill(rows, self._length, self._prefix)
        return pack([example for row in rows for example in row], len(self._prefix) + self._length, self._prefix)


def shared_prefix(examples: Sequence[Example]) -> list[int]:
    """The tokens that all examples start with, before any that counts. As a rule, that is a system prompt."""
    prefix = examples[0].tokens
    for example in examples:
        count = min(len(prefix), int(example.counted.argmax()))
        differing = np.flatnonzero(prefix[:count] != example.tokens[:count])
        prefix = prefix[: differing[0] if len(differing) else count]
    return list(prefix.tolist())


def without_prefix(example: Example, count: int) -> Example:
    fields = {name: np.asarray(value)[count:] for name, value in example.fields.items()}
    return Example(example.tokens[count:], example.counted[count:], fields) if count else example


def hold_out(
    rows: Sequence[Row], questions: Sequence[str], share: float = 0.03, most: int = 1000
) -> tuple[list[Row], list[Row]]:
    """The rows to train on, and those to validate on. A question is on one side only, however it is spelt."""
    hashes = np.array([xxhash.xxh3_64_intdigest(folded(question).encode()) for question in questions], np.uint64)
    distinct = np.unique(hashes)
    chosen = np.isin(hashes, distinct[: min(most, int(share * len(distinct)))])
    chosen &= chosen.mean() < 0.2
    return list(compress(rows, ~chosen)), list(compress(rows, chosen))
