"""How well the cosines of a model's vectors follow the scores of pairs of texts."""

from typing import TYPE_CHECKING

from lmkiln.errors import UserError
from lmkiln.readers.sheets import Pairs

if TYPE_CHECKING:
    from lmkiln.model import Model


def similarity(model: "Model", pairs: Pairs) -> dict[str, float]:
    from scipy.stats import spearmanr

    if len(set(pairs.scores or ())) < 2:
        raise UserError("To measure similarity, the pairs need a column of scores that are not all the same.")
    cosines = (model.embed(pairs.firsts, normalize=True) * model.embed(pairs.seconds, normalize=True)).sum(axis=1)
    return {"spearman": float(spearmanr(cosines, pairs.scores).statistic), "pairs": len(cosines)}
