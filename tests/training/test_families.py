"""Each family can be tuned, and each new kind of layer learns from scratch."""

import json

import numpy as np
import peft
import pytest
import torch
from families import reloaded, saved
from helpers import TEXT

import lmkiln

TOKENS = list(range(3, 40))
SMALL = {"batch_size": 8, "sequence_length": 32, "precision": "f32"}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "text.txt"


@pytest.mark.parametrize("case", ["gemma3", "smollm3", "granite 4", "lfm2", "lfm3", "qwen3.5"])
def test_adapters_lower_the_loss_and_mean_the_same_to_peft(case, text, tmp_path):
    saved(case, tmp_path / "base")
    tuned = lmkiln.train(text, tmp_path / "tuned", base=tmp_path / "base", lora=4, steps=12, train=SMALL | {"lr": 0.01})
    before, after = (lmkiln.load(tmp_path / name, precision="f32") for name in ("base", "tuned"))
    assert after.evaluate(text)["bits_per_byte"] < 0.98 * before.evaluate(text)["bits_per_byte"]
    lmkiln.export(tuned.name, tmp_path / "adapter", format="peft", precision="f32")
    theirs = peft.PeftModel.from_pretrained(reloaded(tmp_path / "base", "ForCausalLM"), tmp_path / "adapter")
    np.testing.assert_allclose(theirs(torch.tensor([TOKENS])).logits[0].detach(), after.logits(TOKENS), atol=5e-4)
    again = lmkiln.load(tmp_path / "adapter", precision="f32")
    np.testing.assert_allclose(again.logits(TOKENS), after.logits(TOKENS), atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"mixers": "conv"},
        {"mixers": "deltanet"},
        {"mixers": "window", "window": 8, "attention_gate": "value", "output_norms": True, "mlp": "geglu_tanh"},
    ],
    ids=lambda settings: settings["mixers"],
)
def test_a_new_kind_of_layer_alone_carries_what_came_before(settings, tmp_path):
    """The last word of a line follows from its first, and from nothing between them."""
    lines = np.random.default_rng(0).choice(["red is warm\n", "blue is cold\n"], 3000)
    (tmp_path / "text.txt").write_text("".join(lines))
    shape = {"layers": 1, "width": 64, "context": 32, "vocab_size": 280}
    model = lmkiln.train(tmp_path / "text.txt", tmp_path / "model", steps=60, model=shape | settings, train=SMALL)
    replies = model.generate(["red is warm\nblue is", "blue is cold\nred is"], max_tokens=1, temperature=0)
    assert [each.text for each in replies] == [" cold", " warm"]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(("case", "lora"), [("modernbert", None), ("distilbert", 4)])
def test_an_encoder_learns_to_rank_and_stays_a_stock_model(case, lora, tmp_path):
    saved(case, tmp_path / "base")
    rows = [{"query": f"The {n}", "positive": f"fox {n}", "negative": f"dog {n}"} for n in range(200)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    options = {"task": "rerank", "lora": lora, "steps": 30, "train": SMALL | {"lr": 0.01, "adam_lr": 0.01}}
    model = lmkiln.train(data, tmp_path / "tuned", base=tmp_path / "base", **options)
    assert model.evaluate(data)["accuracy"] > 0.95
    lmkiln.export(tmp_path / "tuned", tmp_path / "out", format="hf")
    with torch.no_grad():
        ids = model.tokenizer.backend.encode("The 3", "fox 3").ids
        expected = reloaded(tmp_path / "out", "ForSequenceClassification")(torch.tensor([ids])).logits.sigmoid().item()
    assert lmkiln.load(tmp_path / "tuned", precision="f32").rerank("The 3", ["fox 3"])[0] == pytest.approx(
        expected, abs=1e-4
    )


def test_a_pretrained_classifier_takes_new_labels(tmp_path):
    saved("roberta", tmp_path / "base", "ForSequenceClassification")
    rows = [{"text": f"The {who} sees the {n}", "label": who} for who in ("fox", "dog", "café") for n in range(40)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    model = lmkiln.train(data, tmp_path / "tuned", base=tmp_path / "base", steps=20, train=SMALL)
    assert model.evaluate(data)["accuracy"] > 0.95
