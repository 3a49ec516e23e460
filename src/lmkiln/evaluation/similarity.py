"""How well a model's scores for pairs of texts follow the given ones, or tell a pair from its negatives."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.errors import UserError
from lmkiln.evaluation.rivals import with_rivals
from lmkiln.readers.records import Pair

if TYPE_CHECKING:
    from lmkiln.model import Model

# Of first and second texts, and whether those are queries and documents.
Scorer = Callable[[list[str], list[str], bool], np.ndarray]


def _measure(score: Scorer, pairs: Sequence[Pair]) -> dict[str, float]:
    if triplets := [(pair.first, pair.second, negative) for pair in pairs for negative in pair.negatives]:
        firsts, *others = map(list, zip(*triplets, strict=True))
        alike, unlike = (score(firsts, texts, True) for texts in others)
        return {"accuracy": float(np.mean(alike > unlike)), "triplets": len(triplets)}
    from scipy.stats import spearmanr

    scores = [pair.score for pair in pairs]
    if len(set(scores)) < 2:
        raise UserError("To measure similarity, the pairs need negatives, or scores that are not all the same.")
    found = score([pair.first for pair in pairs], [pair.second for pair in pairs], False)
    return {"spearman": float(spearmanr(found, scores).statistic), "pairs": len(pairs)}


def similarity(model: "Model", pairs: Sequence[Pair]) -> dict[str, float]:
    def cosines(firsts: list[str], seconds: list[str], asking: bool) -> np.ndarray:
        one = model.embed(firsts, True, prompt_name="query" if asking else None)
        return np.asarray((one * model.embed(seconds, True, prompt_name="document" if asking else None)).sum(axis=1))

    return _measure(cosines, pairs)


def ranking(model: "Model", pairs: Sequence[Pair]) -> dict[str, float]:
    """For a cross-encoder. A pair with neither a score nor negatives is set against a similar text of another row."""

    def scores(firsts: list[str], seconds: list[str], asking: bool) -> np.ndarray:
        return model.pooler.rank(model.scheduler, list(zip(firsts, seconds, strict=True)), False).scores

    return _measure(scores, with_rivals(pairs, 1))
