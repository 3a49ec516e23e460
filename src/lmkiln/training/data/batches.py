"""What each training step reads. A batch follows from the seed and the step's number alone."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from lmkiln.core.spec import IGNORED
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.readers.token_stream import ScoredText

SHORT_WINDOWS = 4  # to a context
# Shares of a run, tuned with bench/training.py. Both aids end early, so that the model settles on real text.
_SHORT_UNTIL = 0.75
_NOISE_UNTIL = 0.92


class Batch(NamedTuple):
    """Every array is (sequences, time). They reach the task's objective as tensors, under the same names."""

    tokens: np.ndarray
    counted: np.ndarray  # true where a term of the loss stands
    fields: Mapping[str, np.ndarray]  # the task's own, such as "targets"

    @classmethod
    def predicting(cls, tokens: np.ndarray, targets: np.ndarray) -> "Batch":
        """For next-token prediction, where a target of IGNORED does not count."""
        return cls(tokens, targets != IGNORED, {"targets": targets})

    @property
    def terms(self) -> int:
        return int(self.counted.sum())

    def arrays(self) -> dict[str, np.ndarray]:
        return {"tokens": self.tokens, "counted": self.counted, **self.fields}

    def _map(self, change: Callable[[np.ndarray], np.ndarray]) -> "Batch":
        fields = {name: change(array) for name, array in self.fields.items()}
        return Batch(change(self.tokens), change(self.counted), fields)

    def rows(self, chosen: slice | np.ndarray) -> "Batch":
        return self._map(lambda array: array[chosen])

    def padded(self, rows: int) -> "Batch":
        """With at least this many rows. Any new ones repeat the last, and count for nothing."""
        if (own := len(self.tokens)) >= rows:
            return self
        longer = self.rows(np.arange(rows).clip(max=own - 1))
        longer.counted[own:] = False
        return longer


class Batches(Protocol):
    size: int  # tokens in an epoch

    def at(self, step: int, progress: float) -> Batch: ...

    def epochs(self, steps: int) -> float:
        """How often that many steps read the data."""


def windows(text: ScoredText, context: int) -> Batch:
    """The text as rows that do not overlap, the last one padded."""
    padding = (0, -(len(text.tokens) - 1) % context)
    targets = np.where(text.counted, text.tokens, IGNORED)[1:]
    return Batch.predicting(
        np.pad(text.tokens[:-1], padding).reshape(-1, context).astype(np.int64),
        np.pad(targets, padding, constant_values=IGNORED).reshape(-1, context).astype(np.int64),
    )


class TextBatches:
    """Each epoch cuts the text at a new offset and shuffles the pieces.

    With `short_start`, most early steps read windows of a quarter of the context: as many tokens, from four
    times as many places, for less attention. Every fifth step stays long, so that weights saved at any time
    work over the whole context.

    `noise` is for text that is read many times. That share of tokens is split into the two that it was merged
    from, and half as many inputs are replaced by other tokens of the text.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        tokenizer: Tokenizer,
        context: int,
        sequences: int,
        seed: int,
        short_start: bool = False,
        noise: float = 0.0,
    ) -> None:
        self._tokens, self.size = tokens, len(tokens)
        self._context, self._sequences, self._seed = context, sequences, seed
        self._short_start, self._noise = short_start and context % SHORT_WINDOWS == 0, noise
        self._pieces = -(-len(tokens) // context)
        self._splitter = Noise(tokenizer)
        self._starts = lru_cache(maxsize=2)(self._shuffled_starts)

    def _shuffled_starts(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self._seed, 0, epoch])
        return random.permutation(self._pieces) * self._context + random.integers(self._context)

    def epochs(self, steps: int) -> float:
        return steps * self._sequences * self._context / self.size

    def at(self, step: int, progress: float) -> Batch:
        first, count, length, offset = step * self._sequences, self._sequences, self._context, 0
        turn = step % (SHORT_WINDOWS + 1)
        if self._short_start and progress < _SHORT_UNTIL and turn < SHORT_WINDOWS:
            length //= SHORT_WINDOWS
            first, count, offset = first - turn * count, count * SHORT_WINDOWS, turn * length
        starts = [self._starts(piece // self._pieces)[piece % self._pieces] for piece in range(first, first + count)]
        rows = self._tokens[(np.array(starts)[:, None] + offset + np.arange(length + 1)) % self.size].astype(np.int64)
        if not self._noise or progress > _NOISE_UNTIL:
            return Batch.predicting(rows[:, :-1], rows[:, 1:])
        random = np.random.default_rng([self._seed, 1, step])
        pairs = self._splitter.split(rows, self._noise, random).reshape(count, -1)
        rows = pairs[(pairs >= 0) & ((pairs >= 0).cumsum(1) <= length + 1)].reshape(count, -1)
        inputs = rows[:, :-1].copy()
        replaced = random.random(inputs.shape) < self._noise / 2
        inputs[replaced] = self._tokens[random.integers(self.size, size=replaced.sum())]
        return Batch.predicting(inputs, rows[:, 1:])


class Noise:
    """Other spellings of the same text in tokens, so that a model that reads it many times learns more than one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _halves(self) -> np.ndarray:
        """(size, 2): the ids that each id was merged from, or itself and -1."""
        model, size = self._tokenizer.description["model"], self._tokenizer.size
        halves, ids = np.stack([np.arange(size), np.full(size, -1)], axis=1), model["vocab"]
        for left, right in model.get("merges", ()):
            if left + right in ids:
                halves[ids[left + right]] = ids[left], ids[right]
        return halves

    def split(self, tokens: np.ndarray, share: float, random: np.random.Generator) -> np.ndarray:
        """(..., 2): for about `share` of the tokens their halves, and for the others the token and -1."""
        pairs: np.ndarray = self._halves[tokens]
        whole = random.random(tokens.shape) >= share
        pairs[whole, 0], pairs[whole, 1] = tokens[whole], -1
        return pairs

    def thin(self, texts: Sequence[np.ndarray], share: float, random: np.random.Generator) -> list[np.ndarray]:
        """Split that share of each text's tokens, and drop half as many. Special and first tokens stay."""
        starts = np.cumsum([0, *map(len, texts)])
        tokens = np.concatenate(texts)
        pairs = self.split(tokens, share, random)
        dropped = (random.random(len(tokens)) < share / 2) & ~np.isin(
            tokens, list(self._tokenizer.special_ids.values())
        )
        dropped[starts[:-1]] = False
        pairs[dropped] = -1
        return np.split(pairs[pairs >= 0], np.cumsum((pairs >= 0).sum(1))[starts[1:-1] - 1])
