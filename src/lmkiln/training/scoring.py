"""What a study scores a finished run by, and on which of the held-out data."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeVar

import numpy as np

Row = TypeVar("Row")

# Of a sheet's rows. An accuracy on the few that `train` spares would move in coarse steps.
SCORED_SHARE, MOST_SCORED = 0.15, 1500


class Measure(NamedTuple):
    key: str
    words: str
    higher_is_better: bool = False  # and then 1 is the best that there is


MEASURES = {
    each.key: each
    for each in (
        Measure("bits_per_byte", "bits per byte"),
        Measure("loss", "held-out loss"),
        Measure("accuracy", "accuracy", True),
        Measure("exact_match", "exact match", True),
        Measure("spearman", "Spearman's correlation", True),
        Measure("reward_accuracy", "reward accuracy", True),
    )
}


class Scored(NamedTuple):
    value: float
    rows: int | None = None  # where the value is a share of so many, and so moves in steps
    figures: Mapping[str, Any] | None = None  # more for the run's result, as `Task.finished` needs them


class Part(NamedTuple):
    """Of the held-out data. A sweep chooses on one part, so that it cannot flatter the scores on the other."""

    start: float = 0.0
    end: float = 1.0

    def of(self, rows: Sequence[Row]) -> list[Row]:
        places = np.random.default_rng(0).permutation(len(rows))
        return list(compress(rows, (self.start * len(rows) <= places) & (places < self.end * len(rows))))
