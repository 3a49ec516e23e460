"""The CPU executor against the PyTorch model."""

import tempfile

import numpy as np
import pytest
import torch
from helpers import random_model, random_tokens, random_weights, specs, tiny_spec
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import hadamard

from lmkiln.core.executor import PRECISIONS, Chunk
from lmkiln.core.presets import PRESETS
from lmkiln.core.weights import Weights
from lmkiln.cpu import packing, shortlist
from lmkiln.cpu.calibration import readings
from lmkiln.cpu.executor import CpuExecutor
from lmkiln.cpu.instructions import GROUP, LEVELS, PANEL
from lmkiln.cpu.packing import Packing
from lmkiln.errors import UserError
from lmkiln.jit.target import available_targets
from lmkiln.nn import Transformer


def executor_for(spec, precision="f32", threads=2):
    return CpuExecutor(spec, Weights.of(random_weights(spec)), precision, threads)


def int4_weights(spec):
    """What the packed file's 4-bit matrices stand for, read by the layout that `instructions` describes."""
    weights, packing = random_weights(spec), Packing(spec, "int4")
    with tempfile.TemporaryFile() as file:
        packing.write(file, weights)
        packed = packing.map(file)
    for name, entry in packing.entries.items():
        if entry.bits == 4:
            groups = packed[name].reshape(len(packed[name]), -1, 2 * PANEL + PANEL * GROUP // 2)
            scales = (groups[..., : 2 * PANEL].copy().view(np.uint16).astype(np.uint32) << 16).view(np.float32)
            runs = groups[..., 2 * PANEL :].reshape(*groups.shape[:2], GROUP // 4, PANEL // 2, 4)
            levels = np.array(LEVELS)[np.concatenate([runs & 15, runs >> 4], axis=3)] * scales[:, :, None, :, None]
            rotated = levels.transpose(0, 3, 1, 2, 4).reshape(len(entry.rows), -1, GROUP)
            padded = (rotated @ hadamard(GROUP)).reshape(len(entry.rows), -1) / packing._factor(name)
            rows, columns = entry.rows >= 0, entry.columns >= 0
            weights[name][np.ix_(entry.rows[rows], entry.columns[columns])] = padded[np.ix_(rows, columns)]
    return weights


@torch.no_grad()
def true_logits(spec, tokens, precision="f32"):
    """Or final states, for an encoder. For int4, of a model with the weights as they were rounded."""
    model = Transformer.from_weights(spec, int4_weights(spec) if precision == "int4" else random_weights(spec)).eval()
    return (model if spec.causal else model.hidden)(torch.tensor([tokens]))[0].numpy()


def read_in_pieces(executor, tokens, sizes):
    if not executor.spec.causal:
        return executor.run([Chunk(tokens, None, len(tokens))], hidden=True)
    cache, rows = executor.new_cache(len(tokens)), []
    while cache.length < len(tokens):
        piece = tokens[cache.length :][: sizes[len(rows) % len(sizes)]]
        rows.append(executor.run([Chunk(piece, cache, len(piece))]).copy())
    return np.concatenate(rows)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@given(specs(), st.integers(1, 70), st.lists(st.integers(1, 40), min_size=1, max_size=3), st.integers(1, 3))
@settings(max_examples=120)
def test_float32_gives_the_torch_logits_for_any_architecture(spec, length, sizes, threads):
    tokens = random_tokens(spec, length).tolist()
    actual = read_in_pieces(executor_for(spec, threads=threads), tokens, sizes if spec.causal else [length])
    np.testing.assert_allclose(actual, true_logits(spec, tokens), atol=1e-4, rtol=1e-4)


@given(specs(widths=st.integers(24, 150)), st.sampled_from([("int8", 0.07), ("bf16", 0.04), ("int4", 0.07)]))
@settings(max_examples=80)
def test_lower_precisions_stay_near_for_any_architecture(spec, case):
    # With two tokens, all logits may happen to be near zero, and an error relative to them would mean nothing.
    spec = spec.replace(vocab_size=spec.vocab_size + 64, output_vocab_size=spec.output_vocab_size + 64)
    (precision, tolerance), tokens = case, random_tokens(spec, 67).tolist()
    actual = executor_for(spec, precision).run([Chunk(tokens, None, len(tokens))], hidden=not spec.causal)
    tolerance *= 1.5 if "deltanet" in spec.mixers else 1  # it norms a product of three rounded projections
    assert relative_error(actual, true_logits(spec, tokens, precision)) < tolerance


def test_rounding_to_four_bits_loses_no_more_than_the_best_fixed_levels_would():
    """For a bell curve, the best 16 levels leave an error of 9.7% (Max, 1960)."""
    spec = tiny_spec(width=128)
    exact, rounded = random_weights(spec), int4_weights(spec)
    errors = [
        relative_error(rounded[name], exact[name])
        for name in exact
        if name.endswith(("up.weight", "out.weight")) and name != "layers.2.mlp.up.weight"
    ]
    assert len(errors) == 5 and all(0.05 < error < 0.097 for error in errors)


@pytest.mark.parametrize("gap", [11.2, 12.0])
def test_thousands_of_small_attention_weights_count_beside_a_dominant_one(gap):
    """Token 0 scores `gap` above the 8,191 others. Each of those has under 1/64,000 of its weight, but 10% in all."""
    spec = tiny_spec("gpt2", layers=1, heads=1, context=8192, norm="rms", vocab_size=2, tied=False)
    weights = {name: np.zeros(shape, np.float32) for name, shape in spec.tensors().items()}
    weights["embed.weight"][:] = 1e-2 * hadamard(64)[:2]
    weights["layers.0.attention_norm.weight"][:] = weights["norm.weight"][:] = (1 + spec.norm_eps / 1e-4) ** 0.5
    weights["layers.0.attention.qkv.bias"][0] = gap
    weights["layers.0.attention.qkv.weight"][64] = 1 / 8
    weights["layers.0.attention.qkv.weight"][128:] = weights["layers.0.attention.out.weight"][:] = np.eye(64)
    tokens, shares = [0] + [1] * 8191, {}
    for precision in ("f32", "int8"):
        executor = CpuExecutor(spec, Weights.of(weights), precision, 2)
        cache = executor.new_cache(8192)
        for start in range(0, 8192, 512):
            (state,) = executor.run([Chunk(tokens[start : start + 512], cache)], hidden=True)
        dominant, rest = hadamard(64)[:2] @ state
        shares[precision] = rest / dominant
    assert shares["f32"] == pytest.approx(8191 * np.exp(-gap) + 0.01, rel=0.05)
    assert shares["int8"] == pytest.approx(shares["f32"], rel=0.08)  # 0.5% on the score is 6% on its exponential


@pytest.mark.parametrize("target", available_targets())
def test_every_instruction_set_of_this_cpu_agrees_with_torch(target, monkeypatch):
    monkeypatch.setenv("LMKILN_CPU", target)
    newer = {"mixers": "deltanet+window+conv", "window": 20, "attention_gate": "head", "output_norms": True}
    for preset, more in [("kiln", {}), ("gpt2", {}), ("gated", {}), ("qwen3", newer)]:
        spec = tiny_spec(preset, width=144, heads=3, context=80, **more)
        tokens = random_tokens(spec, 80).tolist()
        for precision, tolerance in [("f32", 1e-5), ("int8", 0.05), ("int4", 0.05)]:
            actual = read_in_pieces(executor_for(spec, precision), tokens, [1, 2, 3, 4, 5, 6, 47])
            tolerance *= 1.5 if more else 1  # products of three projections add up their rounding
            tolerance *= 1.3 if target == "avx2" and precision != "f32" else 1  # its operands span 3/4 of the range
            assert relative_error(actual, true_logits(spec, tokens, precision)) < tolerance, (preset, precision)


@pytest.mark.parametrize("target", available_targets())
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_sums_do_not_overflow_when_weights_and_inputs_line_up(target, precision, monkeypatch):
    """After the Hadamard transform, each text's state and each matrix's rows have values of one size, in the same
    patterns of signs. Two large neighbours are the other worst case."""
    monkeypatch.setenv("LMKILN_CPU", target)
    spec = tiny_spec("llama", layers=2, vocab_size=128, mlp="gelu", mlp_width=128)
    patterns = np.vstack([hadamard(64)[:48], np.kron(np.eye(32), [4, 4])[:16]]) @ hadamard(64)
    weights = {name: np.ones(shape, np.float32) * (len(shape) == 1) for name, shape in spec.tensors().items()}
    weights["embed.weight"] = weights["layers.0.mlp.up.weight"] = np.float32(np.vstack([patterns, -patterns]))
    executors = (CpuExecutor(spec, Weights.of(weights), each, 2) for each in ("f32", precision))
    texts = np.arange(128).reshape(4, 32).tolist()
    exact, actual = (next(readings(each, texts, ["layers.0.mlp.down.weight"])).inputs for each in executors)
    assert np.abs(actual - exact).max() < (0.02 if precision == "int8" else 0.15) * exact.max()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("preset", PRESETS)
def test_a_result_does_not_depend_on_neighbours_chunks_or_threads(preset, precision):
    spec = tiny_spec(preset, context=400, heads=4, kv_heads=2)
    texts = [random_tokens(spec, length, seed=length).tolist() for length in (1, 20, 333, 7)]
    single, team = executor_for(spec, precision, threads=1), executor_for(spec, precision, threads=3)
    alone = [read_in_pieces(single, text, [1])[-1] for text in texts]
    np.testing.assert_array_equal(team.run([Chunk(text, team.new_cache(400)) for text in texts]), alone)
    np.testing.assert_array_equal(team.run([Chunk(text, None) for text in texts]), alone)


@pytest.mark.parametrize(("preset", "settings"), [("llama", {"logit_scale": 0.3}), ("gpt2", {}), ("gated", {})])
def test_a_shortlist_holds_the_largest_logits_to_the_bit(preset, settings, monkeypatch):
    monkeypatch.setattr(packing, "_DRAFTED_HEAD", 0)
    monkeypatch.setattr(shortlist, "_PAYING_SHARE", 3)
    spec = tiny_spec(preset, vocab_size=20_001, width=148, layers=1, **settings)
    executor, drafted = executor_for(spec, "int8", threads=3), 0
    for seed, (top, outputs) in enumerate([(1, 1), (1, 3), (40, 1), (20, 6), (300, 1)] * 10):
        tokens = random_tokens(spec, 7, seed=seed).tolist()
        whole, short = (executor.run([Chunk(tokens, None, outputs, top=each)]).copy() for each in (0, top))
        np.testing.assert_array_equal(np.sort(short)[:, -top:], np.sort(whole)[:, -top:])
        np.testing.assert_array_equal(short.argmax(1), whole.argmax(1))
        drafted += np.mean(short != whole) / 50
    assert drafted > 0.3


@pytest.mark.parametrize("precision", PRECISIONS)
def test_what_an_earlier_cache_left_in_memory_changes_nothing(precision):
    spec = tiny_spec(context=200, heads=4, kv_heads=2)
    executor, tokens = executor_for(spec, precision), random_tokens(spec, 131).tolist()
    expected = read_in_pieces(executor, tokens, [1, 7, 30])
    cache = executor.new_cache(len(tokens))
    cache._blocks[:], address = 255, cache._blocks.ctypes.data  # NaN in every format
    del cache
    assert executor.new_cache(len(tokens))._blocks.ctypes.data == address
    np.testing.assert_array_equal(read_in_pieces(executor, tokens, [1, 7, 30]), expected)


def test_embeddings_can_stand_in_for_tokens_and_final_states_for_logits():
    spec = tiny_spec("bark", width=40, output_vocab_size=77)
    executor, tokens = executor_for(spec), random_tokens(spec, 9).tolist()
    chunks = [Chunk(tokens[:4], None, 1), Chunk(executor.embeddings(tokens), executor.new_cache(9), 3)]
    expected = random_model(spec).hidden(torch.tensor([tokens]))[0, [3, 6, 7, 8]].detach()
    np.testing.assert_allclose(executor.run(chunks, hidden=True), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("inputs", "capacity", "message"),
    [
        ([300], 8, "300 is outside"),
        ([0, -1], 8, "-1 is outside"),
        ([], 8, "0 tokens"),
        ([0] * 9, 8, "context of 8"),
        ([0] * 33, 64, "context of 32"),
        (np.zeros((2, 65), np.float32), 8, "shape"),
    ],
)
def test_bad_input_never_reaches_a_kernel(inputs, capacity, message):
    executor = executor_for(tiny_spec())
    with pytest.raises(UserError, match=message):
        executor.run([Chunk(inputs, executor.new_cache(capacity))])


def test_weights_that_are_not_numbers_are_refused():
    spec = tiny_spec()
    weights = random_weights(spec)
    weights["layers.1.mlp.up.weight"][3, 4] = np.nan
    with pytest.raises(UserError, match=r"layers\.1\.mlp\.up\.weight holds NaN"):
        CpuExecutor(spec, Weights.of(weights), "int8", 1)
