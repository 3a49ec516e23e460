import json

import numpy as np
import pytest
import torch
from helpers import random_model, random_tokens, tiny_model
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel

import lmkiln


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize(("preset", "causal"), [("rotary", True), ("gpt2", False)])
def test_a_vector_is_the_mean_final_state_whatever_is_read_with_it(preset, causal, backend):
    model = tiny_model(preset, backend=backend, causal=causal, context=700)
    texts = [random_tokens(model.spec, length, seed=length).tolist() for length in (1, 20, 600, *range(2, 40))]
    expected = [random_model(model.spec).hidden(torch.tensor([text]))[0].mean(0).detach() for text in texts]
    np.testing.assert_allclose(model.embed(texts), expected, atol=1e-4)


def test_in_int8_a_vector_is_the_same_to_the_bit_alone_and_in_a_batch():
    model = tiny_model("gpt2", "int8", causal=False, context=200)
    texts = ["", "a", *("The fox sees the dog. " * count + str(count) for count in range(1, 16))]
    np.testing.assert_array_equal(model.embed(texts), [model.embed(text) for text in texts])
    assert model.embed([]).shape == (0, 64)


@pytest.mark.parametrize("mode", ["mean_tokens", "cls_token", "max_tokens"])
def test_a_sentence_encoder_follows_its_own_pooling_and_length(mode, tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 70}
    bert = BertModel(BertConfig(vocab_size=300, max_position_embeddings=40, **shape)).eval().requires_grad_(False)
    for weight in bert.parameters():
        weight += 0.2 * torch.randn_like(weight)
    bert.save_pretrained(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    stages = [
        {"type": f"sentence_transformers.models.{name}", "path": f"1_{name}"} for name in ("Pooling", "Normalize")
    ]
    files = {"modules.json": stages, "1_Pooling/config.json": {f"pooling_mode_{mode}": True}}
    for name, content in (files | {"sentence_bert_config.json": {"max_seq_length": 9}}).items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "tokenizer.json").write_text((tokenizer := tiny_model().tokenizer).to_json(), "utf-8")
    text = "The fox sees the dog, and the dog sees the fox."
    states = bert(torch.tensor([tokenizer.encode(text)[:9]])).last_hidden_state[0]
    expected = {"mean_tokens": states.mean(0), "cls_token": states[0], "max_tokens": states.amax(0)}[mode]
    np.testing.assert_allclose(
        lmkiln.load(tmp_path, precision="f32").embed(text), expected / expected.norm(), atol=1e-5
    )


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "length"), [("all-MiniLM-L6-v2", 256), ("paraphrase-multilingual-MiniLM-L12-v2", 128)]
)
def test_minilm_gives_the_vectors_of_transformers(name, length):
    name, texts = (
        f"sentence-transformers/{name}",
        ["How do I reset my card?", "Bệnh viện ở đâu?", "你好", "many words " * 300],
    )
    inputs = AutoTokenizer.from_pretrained(name)(
        texts, padding=True, truncation=True, max_length=length, return_tensors="pt"
    )
    states = AutoModel.from_pretrained(name)(**inputs).last_hidden_state.detach()
    expected = torch.nn.functional.normalize((states * inputs.attention_mask[..., None]).sum(1)).numpy()
    for precision, least in (("f32", 0.9999), ("int8", 0.995)):
        assert (lmkiln.load(name, precision=precision).embed(texts, normalize=True) * expected).sum(1).min() > least
