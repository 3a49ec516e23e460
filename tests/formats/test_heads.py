"""Sequence classifiers, cross-encoders and dense stages, against transformers and sentence-transformers."""

import json

import numpy as np
import pytest
import torch
from families import ENCODERS, reloaded, saved
from helpers import TEXT, edit_json, optional, tiny_tokenizer
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoTokenizer

import lmkiln
from lmkiln.cli import main
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.formats.huggingface_tokenizer import set_frame

QUERY, TEXTS = "The fox sees", ["the dog", "The café likes the 12. The dog sees the 3.", "", "The fox sees the 7. " * 9]
HEADS = [*(case for case in ENCODERS if case != "embeddinggemma"), "qwen3"]
LABELS = {"id2label": {0: "bad", 1: "fair", 2: "good"}}


def framed():
    tokenizer = Tokenizer.from_json(tiny_tokenizer().to_json())
    set_frame(tokenizer.backend, ["<|endoftext|>"], ["<|im_end|>"], ["<|im_end|>"])
    return tokenizer


def with_head(case, folder, **more):
    model = saved(case, folder, "ForSequenceClassification", framed(), **{"pad_token_id": 1} | more)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (case == "bert")]
    edit_json(folder / "tokenizer_config.json", model_input_names=names, model_max_length=100)
    return model


@torch.no_grad()
def their_scores(model, folder, *texts):
    encoded = AutoTokenizer.from_pretrained(folder)(*texts, padding=True, return_tensors="pt")
    return model(**encoded).logits


@pytest.mark.parametrize("case", HEADS)
def test_a_classifier_gives_the_probabilities_of_transformers(case, tmp_path):
    expected = their_scores(with_head(case, tmp_path / "in", **LABELS), tmp_path / "in", TEXTS).softmax(-1)
    lmkiln.export(tmp_path / "in", tmp_path / "out", format="hf")
    for folder, backend in [("in", "numba"), ("in", "torch"), ("out", "numba")]:
        model = lmkiln.load(tmp_path / folder, precision="f32", backend=backend)
        found = [[each.probabilities[name] for name in ("bad", "fair", "good")] for each in model.classify(TEXTS)]
        np.testing.assert_allclose(found, expected, atol=1e-4)
    again = their_scores(reloaded(tmp_path / "out", "ForSequenceClassification"), tmp_path / "out", TEXTS)
    np.testing.assert_allclose(again.softmax(-1), expected, atol=1e-4)
    for refused in (lambda: model.generate("The"), lambda: model.rerank(QUERY, TEXTS)):
        with pytest.raises(lmkiln.UserError, match=r"cannot write|not a cross-encoder"):
            refused()


def test_labels_that_do_not_exclude_each_other_have_a_probability_each(tmp_path):
    original = with_head("distilbert", tmp_path, problem_type="multi_label_classification", **LABELS)
    found = lmkiln.load(tmp_path, precision="f32").classify(TEXTS[1]).probabilities
    expected = their_scores(original, tmp_path, TEXTS[1]).sigmoid()[0]
    np.testing.assert_allclose([found[name] for name in ("bad", "fair", "good")], expected, atol=1e-4)


@pytest.mark.parametrize("case", HEADS)
def test_a_cross_encoder_gives_the_scores_of_sentence_transformers(case, tmp_path):
    with_head(case, tmp_path / "in", num_labels=1)
    peer = CrossEncoder(str(tmp_path / "in"), activation_fn=torch.nn.Identity() if case == "bert" else None)
    peer.save_pretrained(str(tmp_path / "saved"))
    texts = [text for text in TEXTS if text] + [TEXT[:900]]
    expected = peer.predict([(QUERY, text) for text in texts])
    lmkiln.export(tmp_path / "saved", tmp_path / "out", format="hf")
    for backend in ("numba", "torch"):
        model = lmkiln.load(tmp_path / "saved", precision="f32", backend=backend)
        np.testing.assert_allclose(model.rerank(QUERY, texts, truncate=True), expected, atol=1e-4)
    again = CrossEncoder(str(tmp_path / "out")).predict([(QUERY, text) for text in texts])
    np.testing.assert_allclose(again, expected, atol=1e-4)


def test_a_long_text_scores_as_its_best_window_and_bad_input_is_refused(tmp_path, capsys):
    with_head("bert", tmp_path, num_labels=1)
    model, parts = lmkiln.load(tmp_path), [f" The {who} sees the 1." * 7 for who in ("fox", "dog", "fox")]
    assert len({len(model.tokenizer.encode(part)) for part in parts}) == 1
    apart = model.rerank(QUERY, parts)
    assert apart[0] != apart[1] and model.rerank(QUERY, ["".join(parts[:2]), "a"])[0] == apart.max()
    assert model.rerank(QUERY, []).shape == (0,)
    with pytest.raises(lmkiln.UserError, match="no vectors"):
        model.embed(QUERY)
    for query, texts, named in [(QUERY, "one text", "list"), (QUERY, [None], "list"), (TEXT, ["a"], "query has")]:
        with pytest.raises(lmkiln.UserError, match=named):
            model.rerank(query, texts)
    (tmp_path / "lines.txt").write_text("\n".join(parts[:2]))
    main(["rerank", str(tmp_path), QUERY, str(tmp_path / "lines.txt"), "--json"])
    results, scores = json.loads(capsys.readouterr().out)["results"], model.rerank(QUERY, map(str.strip, parts[:2]))
    assert [(each["index"], each["score"]) for each in results] == sorted(enumerate(scores), key=lambda each: -each[1])


def test_heads_survive_gguf_unless_llama_cpp_would_score_otherwise(tmp_path):
    for case in ("roberta", "modernbert"):
        with_head(case, tmp_path / case, num_labels=1)
        lmkiln.export(tmp_path / case, tmp_path / f"{case}.gguf", format="gguf", precision="f32")
        original, again = (lmkiln.load(tmp_path / name, precision="f32") for name in (case, f"{case}.gguf"))
        scores = [each.pooler.label_scores(each.scheduler, TEXTS[1:2]) for each in (original, again)]
        llama_cpp = optional("llama_cpp")
        peer = llama_cpp.Llama(str(tmp_path / f"{case}.gguf"), embedding=True, n_ctx=128, verbose=False)
        np.testing.assert_allclose([scores[1][0, 0], peer.embed(TEXTS[1])[0]], scores[0][0, 0], atol=5e-3)
    with_head("bert", tmp_path / "bert", num_labels=1)
    with pytest.raises(lmkiln.UserError, match="second_text"):
        lmkiln.export(tmp_path / "bert", tmp_path / "bert.gguf", format="gguf")


def sentence_encoder(case, folder):
    """As EmbeddingGemma and Qwen3-Embedding are put together."""
    saved(case, folder / "base", "", framed())
    torch.manual_seed(0)
    if case == "qwen3":
        stages = [modules.Pooling(48, "lasttoken")]
    else:
        dense = (
            modules.Dense(*sizes, bias=False, activation_function=torch.nn.Identity()) for sizes in [(48, 80), (80, 48)]
        )
        stages = (
            [modules.Pooling(48, "mean"), *dense]
            if case == "embeddinggemma"
            else [modules.Pooling(48), modules.Dense(48, 20)]
        )
    parts = [modules.Transformer(str(folder / "base")), *stages, modules.Normalize()]
    peer = SentenceTransformer(modules=parts, prompts={"query": "task: search | query: ", "document": "text: "})
    peer.save_pretrained(str(folder / "in"), create_model_card=False)
    return peer


@pytest.mark.parametrize("case", ["embeddinggemma", "qwen3", "modernbert"])
def test_an_embedder_follows_its_prompts_and_dense_stages(case, tmp_path):
    expected = sentence_encoder(case, tmp_path).encode(TEXTS, prompt_name="query")
    lmkiln.export(tmp_path / "in", tmp_path / "out", format="hf")
    names = [("in", "numba"), ("in", "torch"), ("out", "numba")]
    if case != "modernbert":
        lmkiln.export(tmp_path / "in", tmp_path / "m.gguf", format="gguf", precision="f32")
        names.append(("m.gguf", "numba"))
        peer = optional("llama_cpp").Llama(str(tmp_path / "m.gguf"), embedding=True, n_ctx=128, verbose=False)
        np.testing.assert_allclose(
            peer.embed("task: search | query: " + TEXTS[1], normalize=True), expected[1], atol=2e-3
        )
    for name, backend in names:
        model = lmkiln.load(tmp_path / name, precision="f32", backend=backend)
        np.testing.assert_allclose(model.embed(TEXTS, prompt_name="query"), expected, atol=1e-4)
    np.testing.assert_allclose(
        SentenceTransformer(str(tmp_path / "out")).encode(TEXTS, prompt_name="query"), expected, atol=1e-4
    )
