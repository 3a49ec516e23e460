"""How well the cosines of a model's vectors follow the scores of pairs of texts, or tell a pair from its negatives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.errors import UserError
from lmkiln.readers.records import Pair

if TYPE_CHECKING:
    from lmkiln.model import Model


def similarity(model: "Model", pairs: Sequence[Pair]) -> dict[str, float]:
    def cosines(firsts: list[str], seconds: list[str], prompts: Sequence[str | None] = (None, None)) -> np.ndarray:
        one, two = (
            model.embed(texts, True, prompt_name=name) for texts, name in zip((firsts, seconds), prompts, strict=True)
        )
        return np.asarray((one * two).sum(axis=1))

    if triplets := [(pair.first, pair.second, negative) for pair in pairs for negative in pair.negatives]:
        firsts, *others = map(list, zip(*triplets, strict=True))
        alike, unlike = (cosines(firsts, texts, ("query", "document")) for texts in others)
        return {"accuracy": float(np.mean(alike > unlike)), "triplets": len(triplets)}
    from scipy.stats import spearmanr

    scores = [pair.score for pair in pairs]
    if len(set(scores)) < 2:
        raise UserError("To measure similarity, the pairs need negatives, or scores that are not all the same.")
    found = cosines([pair.first for pair in pairs], [pair.second for pair in pairs])
    return {"spearman": float(spearmanr(found, scores).statistic), "pairs": len(pairs)}
