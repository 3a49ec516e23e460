"""The sampler against transformers' own filters."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

from lmkiln.core.sampling import Sampling
from lmkiln.engine.sampler import Sampler, Workspace, log_normalisers
from lmkiln.errors import UserError


def true_probabilities(logits, settings, seen):
    filters = [
        transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty),
        transformers.TemperatureLogitsWarper(settings.temperature),
        transformers.TopKLogitsWarper(settings.top_k or len(logits)),
        transformers.TopPLogitsWarper(settings.top_p),
        transformers.MinPLogitsWarper(settings.min_p),
    ]
    scores = transformers.LogitsProcessorList(filters)(torch.tensor([seen]), torch.tensor(logits)[None])
    return scores.softmax(-1)[0].numpy()


@given(
    st.sampled_from([1, 5, 16, 129, 1000, 5003]),
    st.builds(
        Sampling,
        temperature=st.sampled_from([1e-4, 0.5, 1.0, 1.7]),
        top_k=st.sampled_from([0, 1, 2, 40, 128, 300, 10**6]),
        top_p=st.sampled_from([1.0, 0.9, 0.4, 1e-4]),
        min_p=st.sampled_from([0.0, 0.05, 1.0]),
        repetition_penalty=st.sampled_from([1.0, 1.3]),
    ),
)
def test_draws_follow_the_filtered_distribution(size, settings):
    logits = (np.random.default_rng(size).standard_normal(size) * 3).astype(np.float32)
    seen, workspace, draws = [int(logits.argmax()), int(logits.argmin()), 0, 0], Workspace(size), 3000
    expected = true_probabilities(logits, settings, seen)
    counts = Counter(Sampler(workspace, settings, seed, seen).draw(logits) for seed in range(draws))
    shares = np.array([counts[token] for token in range(size)]) / draws
    assert not shares[expected == 0].any()
    assert np.abs(shares.cumsum() - expected.cumsum()).max() < 0.04  # Kolmogorov-Smirnov, p below 0.001
    assert shares[expected > 0.005].all()


def test_temperature_zero_takes_the_first_best_and_masked_logits_are_never_drawn():
    logits, workspace = np.array([0, -np.inf, 3, 3, -np.inf, 2], np.float32), Workspace(6)
    assert Sampler(workspace, Sampling(temperature=0), 0, ()).draw(logits) == 2
    sampler = Sampler(workspace, Sampling(temperature=100, top_k=5), 0, ())
    assert {sampler.take(0) or sampler.draw(logits) for _ in range(200)} == {0, 2, 3, 5}


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_numbers_are_an_error(value):
    with pytest.raises(UserError, match="NaN"):
        Sampler(Workspace(40), Sampling(), 0, ()).draw(np.full(40, value, np.float32))


@given(st.integers(0, 4), st.sampled_from([1, 15, 16, 17, 1000, 50_257]), st.sampled_from([0.1, 5, 300]))
def test_log_normalisers_are_scipys(rows, size, spread):
    logits = (np.random.default_rng(size).standard_normal((rows, size + 3), np.float32) * spread)[:, :size]
    expected = logsumexp(logits.astype(float), axis=1)
    np.testing.assert_allclose(log_normalisers(logits), expected, rtol=2e-7, atol=2e-6)
    if rows:
        logits[-1, size // 2] = np.nan
        with pytest.raises(UserError, match="NaN"):
            log_normalisers(logits)
