"""Fitting 4-bit weights to what a model reads."""

import numpy as np
import pytest
import torch
from helpers import random_model, random_tokens, random_weights, specs, tiny_model, tiny_spec
from hypothesis import given, settings
from hypothesis import strategies as st

import lmkiln
from lmkiln.core import checkpoint
from lmkiln.core.executor import Chunk
from lmkiln.core.weights import Weights
from lmkiln.cpu.calibration import readings
from lmkiln.cpu.executor import CpuExecutor
from lmkiln.cpu.packing import Packing
from lmkiln.engine import runtime


def texts_of(spec, count, seed=0):
    return [random_tokens(spec, min(spec.context, 32), seed=seed + number).tolist() for number in range(count)]


@pytest.mark.parametrize("residual", ["standard", "gated", "block"])
def test_a_reading_is_what_torch_feeds_that_matrix(residual):
    spec = tiny_spec("gpt2", residual=residual, width=64, heads=2)
    texts, names, model, seen = texts_of(spec, 40), Packing(spec, "int4").calibrated, random_model(spec), {}
    for name in names:
        module = model.get_submodule(name.removesuffix(".weight"))
        module.register_forward_pre_hook(lambda _, inputs, name=name: seen.__setitem__(name, inputs[0].flatten(0, -2)))
    with torch.no_grad():
        model(torch.tensor(texts))
    assert list(seen) == names
    executor = CpuExecutor(spec, Weights.of(random_weights(spec)), "f32", 2)
    for name, reading in zip(names, readings(executor, texts, names), strict=True):
        np.testing.assert_allclose(reading.inputs, seen[name], atol=1e-4, rtol=1e-4, err_msg=name)


def errors_without_and_with(spec, weights, samples, held_out):
    chunks = [Chunk(text, None, len(text)) for text in held_out]
    exact = CpuExecutor(spec, weights, "f32", 2).run(chunks, hidden=True)
    rounded = (CpuExecutor(spec, weights, "int4", 2, sample) for sample in (None, lambda _: samples))
    return [np.linalg.norm(each.run(chunks, hidden=True) - exact) / np.linalg.norm(exact) for each in rounded]


def test_fitting_beats_rounding_by_far_where_inputs_have_few_directions():
    spec = tiny_spec("llama", width=128, vocab_size=12)
    plain, fitted = errors_without_and_with(
        spec, Weights.of(random_weights(spec)), texts_of(spec, 64), texts_of(spec, 8, seed=100)
    )
    assert fitted < 0.6 * plain


@given(specs(widths=st.integers(24, 150)).filter(lambda spec: Packing(spec, "int4").calibrated))
@settings(max_examples=25)
def test_fitting_does_no_harm_to_any_architecture(spec):
    plain, fitted = errors_without_and_with(
        spec, Weights.of(random_weights(spec)), texts_of(spec, 64), texts_of(spec, 8, seed=100)
    )
    assert fitted < 1.05 * plain


def test_matrices_of_zeros_are_fitted():
    spec = tiny_spec("llama")
    weights = {name: each * ("attention.qkv" not in name) for name, each in random_weights(spec).items()}
    plain, fitted = errors_without_and_with(spec, Weights.of(weights), texts_of(spec, 64), texts_of(spec, 8, seed=100))
    assert fitted < plain < 0.5


def test_a_saved_model_samples_itself_once_and_alike_each_time(tmp_path, monkeypatch):
    model, calls, sample = tiny_model(precision="int4"), [], runtime.own_samples
    expected = model.logits([5, 6, 7])
    checkpoint.write_folder(tmp_path / "model", model.checkpoint)
    monkeypatch.setattr(runtime, "own_samples", lambda *given, **named: calls.append(1) or sample(*given, **named))
    for _ in range(2):
        np.testing.assert_array_equal(lmkiln.load(tmp_path / "model", precision="int4").logits([5, 6, 7]), expected)
    assert len(calls) == 1
