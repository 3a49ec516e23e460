"""Hugging Face folders in and out, against transformers."""

import numpy as np
import pytest
import torch
from helpers import edit_json, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import lmkiln

TOKENS = np.random.default_rng(0).integers(300, size=48).tolist()
SHAPE = {"vocab_size": 300, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SHAPE | {"intermediate_size": 72, "num_key_value_heads": 2, "max_position_embeddings": 64}


def rotary(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | settings}


SHORT = {"original_max_position_embeddings": 16}
CONFIGS = {
    "gpt2": ("gpt2", SHAPE | {"n_positions": 64}),
    "gpt2 untied": ("gpt2", SHAPE | {"n_inner": 50, "tie_word_embeddings": False, "activation_function": "gelu"}),
    "llama": ("llama", DECODER | {"tie_word_embeddings": True}),
    "llama biased": ("llama", DECODER | {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "llama 3": ("llama", DECODER | rotary("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "llama linear": ("llama", DECODER | rotary("linear")),
    "qwen2": ("qwen2", DECODER),
    "qwen2 yarn": ("qwen2", DECODER | rotary("yarn", **SHORT)),
    "qwen3": ("qwen3", DECODER | {"head_dim": 32}),
}


def random_transformers_model(case):
    torch.manual_seed(0)
    family, settings = CONFIGS[case]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn_like(weight) * 0.15
    return model


@torch.no_grad()
def their_logits(folder, tokens=TOKENS):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model(torch.tensor([tokens])).logits[0].numpy()


@pytest.mark.parametrize("case", CONFIGS)
def test_each_family_comes_in_and_goes_out_with_the_same_logits(case, tmp_path):
    random_transformers_model(case).save_pretrained(tmp_path / "in")
    expected = their_logits(tmp_path / "in")
    np.testing.assert_allclose(lmkiln.load(tmp_path / "in", precision="f32").logits(TOKENS), expected, atol=1e-4)
    lmkiln.export(tmp_path / "in", tmp_path / "out", format="hf")
    np.testing.assert_allclose(their_logits(tmp_path / "out"), expected, atol=1e-4)


def test_sharded_bfloat16_and_torch_files(tmp_path):
    model = random_transformers_model("qwen3").bfloat16()
    model.save_pretrained(tmp_path / "shards", max_shard_size="30KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    model.config.save_pretrained(tmp_path / "torch")
    torch.save(model.state_dict(), tmp_path / "torch" / "pytorch_model.bin")
    for folder in ("shards", "torch"):
        actual = lmkiln.load(tmp_path / folder, precision="f32").logits(TOKENS)
        np.testing.assert_allclose(actual, their_logits(tmp_path / "shards"), atol=1e-4)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        ("kiln", {}),
        ("llama", {"out_bias": True}),
        ("qwen3", {}),
        ("gpt2", {}),
        ("bark", {}),
        ("gated", {"residual": "standard"}),
    ],
)
def test_our_presets_run_in_transformers_with_our_ids(preset, settings, tmp_path):
    model = tiny_model(preset, context=64, **settings)
    lmkiln.export(model, tmp_path / "out", format="hf")
    np.testing.assert_allclose(their_logits(tmp_path / "out"), model.logits(TOKENS), atol=1e-4)
    text = "It's 12345  Việt\n\n你好 café हिन्दी The fox."
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(text).input_ids == model.tokenizer.encode(text)
    assert lmkiln.load(tmp_path / "out").checkpoint.manifest.sampling == model.checkpoint.manifest.sampling


@pytest.mark.parametrize(
    ("preset", "settings", "cause"),
    [
        ("rotary", {}, "norm is layer"),
        ("gated", {}, "residual is gated"),
        ("bark", {"output_vocab_size": 9}, "output_vocab"),
    ],
)
def test_what_no_stock_architecture_expresses_is_refused_by_name(preset, settings, cause, tmp_path):
    with pytest.raises(lmkiln.UserError, match=cause):
        lmkiln.export(tiny_model(preset, **settings), tmp_path / "out", format="hf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config.json", {"model_type": "mamba"}, "mamba"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"use_sliding_window": True}, "use_sliding_window"),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("config.json", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("config.json", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("config.json", {"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2"),
        ("config.json", {"num_hidden_layers": 1}, r"holds the tensor model\.layers\.1"),
        ("config.json", {"hidden_size": 64}, "has shape"),
        ("config.json", {"attention_multiplier": 0.5}, "attention_multiplier"),
        ("config.json", {"use_qk_norm": False, "final_logit_softcapping": 3.0}, "final_logit_softcapping, use_qk_norm"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("config.json", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("config.json", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "mscale": 0.7}}, "mscale"),
        ("config.json", {"rope_parameters": {"mrope_section": [2, 2, 2]}}, "mrope_section"),
        ("generation_config.json", {"num_beams": 4}, "num_beams"),
        ("generation_config.json", {"min_length": 9}, "min_length"),
        ("generation_config.json", {"top_a": 0.2}, "top_a"),
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens"),
        ("tokenizer_config.json", {"remove_space": True}, "remove_space"),
    ],
)
def test_settings_that_are_not_implemented_or_do_not_fit_are_named(file, changes, named, tmp_path):
    random_transformers_model("qwen2").save_pretrained(tmp_path)
    edit_json(tmp_path / file, **changes)
    with pytest.raises(lmkiln.UserError, match=named):
        lmkiln.load(tmp_path)


def test_notes_in_a_config_are_harmless_and_an_unknown_setting_can_be_waived(tmp_path, monkeypatch):
    random_transformers_model("llama").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", unsloth_version="2025.1", _comment="mine", gain=1, unset=None)
    monkeypatch.setenv("LMKILN_IGNORE_SETTINGS", "other, gain")
    np.testing.assert_allclose(lmkiln.load(tmp_path, precision="f32").logits(TOKENS), their_logits(tmp_path), atol=1e-4)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("llama", {"is_causal": False}),
        ("qwen3", {"is_causal": False}),
        ("gpt2", {"is_causal": False}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("gpt2 untied", {"tie_word_embeddings": True}),
        ("qwen2 yarn", {"original_max_position_embeddings": 8}),
    ],
    ids=str,
)
def test_a_setting_that_changes_the_logits_changes_ours_alike(case, changes, tmp_path):
    random_transformers_model(case).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    np.testing.assert_allclose(lmkiln.load(tmp_path, precision="f32").logits(TOKENS), their_logits(tmp_path), atol=1e-4)


def test_a_models_own_way_of_generating_is_followed(tmp_path):
    lmkiln.export(tiny_model(), tmp_path / "model", format="hf")
    free = lmkiln.load(tmp_path / "model").generate([5], temperature=0, max_tokens=20).text
    (tmp_path / "model/generation_config.json").unlink()
    edit_json(tmp_path / "model/config.json", do_sample=True, top_p=0.5)  # where old models have them
    sampling = lmkiln.load(tmp_path / "model").checkpoint.manifest.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (1, 50, 0.5)
    edit_json(tmp_path / "model/generation_config.json", do_sample=False, max_new_tokens=20)
    assert lmkiln.load(tmp_path / "model").generate([5]).text == free
    edit_json(tmp_path / "model/generation_config.json", stop_strings=[free[8:12]])
    assert lmkiln.load(tmp_path / "model").generate([5]).text == free[: free.index(free[8:12])]


def test_a_truncated_file_is_named(tmp_path):
    random_transformers_model("llama").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(lmkiln.UserError, match=r"model\.safetensors cannot be read"):
        lmkiln.load(tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pretrained_models_give_the_greedy_tokens_of_transformers(name):
    prompt = "The capital of France is"
    theirs = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(name)(prompt, return_tensors="pt")
    expected = theirs.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert lmkiln.load(name, precision="f32").generate(prompt, max_tokens=24, temperature=0).tokens == expected.tolist()
