import numpy as np
import pytest
from scipy import stats

from lmkiln.study.statistics import paired

STUDIES = 2000


def studies(effect, seeds, variants):
    """Scores with a part that a seed gives all variants, and a part that is each run's own."""
    random = np.random.default_rng(0)
    scores = (
        2
        + 5 * random.standard_normal((STUDIES, 1, seeds))
        + random.standard_normal((STUDIES, 1 + variants, seeds)) / 2**0.5
    )
    return [[paired(variant + effect, baseline, variants) for variant in others] for baseline, *others in scores]


@pytest.mark.parametrize(("seeds", "variants"), [(2, 1), (5, 1), (5, 4)])
def test_with_no_effect_at_most_5_percent_of_studies_claim_one(seeds, variants):
    claims = np.mean([any(each.verdict != "inconclusive" for each in study) for study in studies(0, seeds, variants)])
    assert 0.03 < claims < 0.05 + 2 * (0.05 * 0.95 / STUDIES) ** 0.5


@pytest.mark.parametrize(("effect", "verdict"), [(-1.5, "better"), (0.8, "worse")])
def test_an_effect_is_found_with_the_power_of_a_paired_t_test(effect, verdict):
    power = stats.nct.sf(stats.t.ppf(0.975, 4), 4, abs(effect) * 5**0.5)
    assert np.mean([study[0].verdict == verdict for study in studies(effect, 5, 1)]) == pytest.approx(power, abs=0.03)


def test_the_interval_is_scipys_and_the_seeds_needed_give_80_percent_power():
    variant, baseline = [2.01, 1.97, 2.03, 1.95], [2.0, 2.0, 2.03, 1.99]
    difference = paired(variant, baseline, comparisons=2)
    assert difference.interval == pytest.approx(tuple(stats.ttest_rel(variant, baseline).confidence_interval(0.975)))
    seeds, size = difference.seeds_needed, 0.015 / np.std(np.subtract(variant, baseline), ddof=1)
    assert stats.nct.sf(stats.t.ppf(0.9875, seeds - 1), seeds - 1, size * seeds**0.5) == pytest.approx(0.8, abs=0.03)
    assert paired(baseline, baseline, 1).verdict == paired([1], [2], 1).verdict == "inconclusive"


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_an_accuracy_that_moves_in_steps_gives_no_more_false_winners(seeds):
    """Of 40 rows, three are in doubt. Two seeds then often differ by the same number of rows."""
    scores = 0.9 + np.random.default_rng(0).binomial(3, 0.5, (STUDIES, 2, seeds)) / 40
    claims = np.mean([paired(*study, 1, True, step=1 / 40).verdict != "inconclusive" for study in scores])
    assert claims <= 0.05
    assert paired([0.9, 0.91, 0.92], [0.5, 0.52, 0.51], 1, True, 1 / 40).verdict == "better"
