"""Each family against transformers and llama.cpp, on both executors."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from families import DECODERS, ENCODERS, GEMMA, LFM2, ODD_DECODERS, QWEN, disturbed, reloaded, saved
from helpers import edit_json, optional
from transformers.models.qwen3_5 import modeling_qwen3_5

import lmkiln
from lmkiln.core.executor import Chunk
from lmkiln.formats import open_checkpoint

TOKENS = np.random.default_rng(0).integers(3, 300, size=90).tolist()
BACKENDS = ("numba", "torch")


@pytest.fixture(autouse=True)
def token_by_token(monkeypatch):
    """transformers' chunked DeltaNet works in float32, and is itself over 1e-4 from its recurrent one here."""
    monkeypatch.setattr(
        modeling_qwen3_5, "torch_chunk_gated_delta_rule", modeling_qwen3_5.torch_recurrent_gated_delta_rule
    )


@torch.no_grad()
def outputs(model, name):
    """In float64, since two ways of rounding to float32 can be further from each other than from the truth."""
    return getattr(model.double()(torch.tensor([TOKENS])), name)[0].numpy()


def through_the_cache(model):
    with model.scheduler.exclusive() as executor:
        cache = executor.new_cache(128)
        pieces = np.split(TOKENS, [1, 2, 20, 21, 22, 87, 88])
        return np.concatenate([executor.run([Chunk(each.tolist(), cache, len(each))]).copy() for each in pieces])


def states(folder, backend="numba"):
    with lmkiln.load(folder, precision="f32", backend=backend).scheduler.exclusive() as executor:
        return executor.run([Chunk(TOKENS[:7], None, 7), Chunk(TOKENS, None, len(TOKENS))], hidden=True)[7:]


@pytest.mark.parametrize("case", DECODERS | ODD_DECODERS)
def test_a_decoder_comes_in_and_goes_out_with_the_same_logits(case, tmp_path):
    original = saved(case, tmp_path / "in")
    expected = outputs(original, "logits")
    for backend in BACKENDS:
        model = lmkiln.load(tmp_path / "in", precision="f32", backend=backend)
        np.testing.assert_allclose(model.logits(TOKENS), expected, atol=1e-4)
        np.testing.assert_allclose(through_the_cache(model), expected, atol=1e-4)
    assert model.inspect(TOKENS[:12]).payload()["attentionLayers"] == tuple(model.spec.attentions)
    lmkiln.export(tmp_path / "in", tmp_path / "out", format="hf")
    again = reloaded(tmp_path / "out", "ForCausalLM")
    assert type(again) is type(original)
    np.testing.assert_allclose(outputs(again, "logits"), expected, atol=1e-4)


@pytest.mark.parametrize("case", ENCODERS)
def test_an_encoder_comes_in_and_goes_out_with_the_same_states(case, tmp_path):
    original = saved(case, tmp_path / "in")
    expected = outputs(original, "last_hidden_state")
    for backend in BACKENDS:
        np.testing.assert_allclose(states(tmp_path / "in", backend), expected, atol=1e-4)
    lmkiln.export(tmp_path / "in", tmp_path / "out", format="hf")
    again = reloaded(tmp_path / "out", "")
    assert type(again) is type(original)
    np.testing.assert_allclose(outputs(again, "last_hidden_state"), expected, atol=1e-4)
    np.testing.assert_allclose(states(tmp_path / "out"), expected, atol=1e-4)


@pytest.mark.parametrize("case", ["roberta", "distilbert", "modernbert"])
def test_a_head_for_masked_tokens_is_left_out(case, tmp_path):
    expected = outputs(saved(case, tmp_path, "ForMaskedLM").base_model, "last_hidden_state")
    np.testing.assert_allclose(states(tmp_path), expected, atol=1e-4)


def in_llama_cpp(path, **options):
    llama_cpp = optional("llama_cpp")
    exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    return llama_cpp.Llama(str(path), n_ctx=128, verbose=False, n_threads=1, n_threads_batch=1, **exact, **options)


@pytest.mark.parametrize("case", DECODERS)
def test_llama_cpp_writes_the_same_greedy_tokens(case, tmp_path):
    saved(case, tmp_path / "in")
    lmkiln.export(tmp_path / "in", tmp_path / "m.gguf", format="gguf", precision="f32")
    model, again = (lmkiln.load(tmp_path / name, precision="f32") for name in ("in", "m.gguf"))
    text = TOKENS[:30] + model.generate(TOKENS[:30], max_tokens=40, temperature=0, ignore_eos=True).tokens
    peer = in_llama_cpp(tmp_path / "m.gguf", logits_all=True)
    for piece in np.split(text, range(30, 70)):
        peer.eval(piece.tolist())
    assert peer.scores[29:69].argmax(1).tolist() == text[30:]
    # llama.cpp takes GELU from a table of float16 values.
    np.testing.assert_allclose(peer.scores[:70], model.logits(text), atol=2e-2 if "gemma" in case else 1e-3)
    np.testing.assert_allclose(again.logits(text), model.logits(text), atol=1e-4)


@pytest.mark.parametrize("case", [case for case in ENCODERS if case != "mpnet"])
def test_llama_cpp_gives_an_encoders_vectors(case, tmp_path):
    saved(case, tmp_path / "in")
    lmkiln.export(tmp_path / "in", tmp_path / "m.gguf", format="gguf", precision="f32")
    text = "The fox sees the dog, and the café likes the 12. " * 2
    expected, again = (lmkiln.load(tmp_path / name, precision="f32").embed(text) for name in ("in", "m.gguf"))
    np.testing.assert_allclose(in_llama_cpp(tmp_path / "m.gguf", embedding=True).embed(text), expected, atol=5e-3)
    np.testing.assert_allclose(again, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("gemma3 odd", "attention_scale"),
        ("smollm3 windows", "mixers"),
        ("lfm2 biased", "conv_bias"),
        ("lfm3 plain", "attention_gate"),
        ("qwen3.5 odd", "deltanet_value_size"),
        ("mpnet", "mpnet"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_not_exported(case, named, tmp_path):
    saved(case, tmp_path / "in")
    with pytest.raises(lmkiln.UserError, match=named):
        lmkiln.export(tmp_path / "in", tmp_path / "m.gguf", format="gguf")
    assert not (tmp_path / "m.gguf").exists()


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 4}, "layer_types"),
        ("granite 4", {"layer_types": ["mamba"] * 4}, "Mamba"),
        ("granite 4", {"num_local_experts": 4}, "experts"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("lfm2", {"conv_dilation": 2}, "conv_dilation"),
        ("modernbert", {"hidden_activation": "mish"}, "hidden_activation"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(case, changes, named, tmp_path):
    saved(case, tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(lmkiln.UserError, match=named):
        lmkiln.load(tmp_path)


SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [
        ("gemma3", GEMMA, SIGLIP),
        ("lfm2_vl", LFM2, SIGLIP),
        ("qwen3_5", QWEN, {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}),
    ],
)
def test_the_text_part_of_a_model_with_a_vision_tower_loads(family, text, vision, tmp_path, caplog):
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    original = disturbed(transformers.AutoModelForImageTextToText.from_config(config))
    original.save_pretrained(tmp_path)
    with caplog.at_level(logging.WARNING, "lmkiln"):
        logits = lmkiln.load(tmp_path, precision="f32").logits(TOKENS)
    np.testing.assert_allclose(logits, outputs(original, "logits"), atol=1e-4)
    assert "vision tower" in caplog.text


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_huge_activations_overflow_nothing(precision, tmp_path):
    """The stream, keys and values all go far past the 65,504 of float16. A norm follows each, as in Gemma."""
    saved("gemma3", tmp_path)
    checkpoint, runtime = open_checkpoint(tmp_path), lmkiln.load(tmp_path, precision=precision).runtime
    weights = dict(checkpoint.weights)
    for name in weights:
        weights[name] = weights[name] * {"output_norm": 1e6, "k_norm": 1e6, "q_norm": 1e-6, "qkv": 1e6}.get(
            name.split(".")[-2].removeprefix("attention_").removeprefix("mlp_"), 1
        )
    huge = replace(checkpoint, weights=checkpoint.weights.of(weights))
    actual, expected = (
        lmkiln.Model(huge, replace(runtime, precision=each)).logits(TOKENS) for each in (precision, "f32")
    )
    assert np.linalg.norm(actual - expected) < {"int8": 0.08, "int4": 0.6}[precision] * np.linalg.norm(expected)
    weights["embed.weight"] *= 1e6
    with pytest.raises(lmkiln.UserError, match="too large for float16"):
        lmkiln.Model(huge, runtime).logits(TOKENS)
