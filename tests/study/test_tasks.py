"""Studies of more than pretraining. Each score is checked against `eval` on the run's saved model."""

import json
import random
import shlex

import pytest
from helpers import chat_tokenizer, english, tiny_checkpoint, tiny_spec
from saved_files import delimited, written

import lmkiln
from lmkiln import UserError
from lmkiln.core import checkpoint

SMALL = {"layers": 1, "width": 64}
WORDS = sorted({word for word in english(20_000).split() if word.isalpha() and word.islower()})[:60]


def sheet(path, header, count, row, seed=0):
    """Each text has one of three telling words among others."""
    chance = random.Random(seed)
    kinds = [chance.choice(["red", "green", "blue"]) for _ in range(count)]
    texts = [" ".join([*chance.sample(WORDS, 3), kind, chance.choice(WORDS)]) for kind in kinds]
    return written(path, delimited([header, *map(row, texts, kinds)]))


def base(folder, **settings):
    spec = tiny_spec(context=128, **settings)
    checkpoint.write_folder(folder, tiny_checkpoint(spec, chat_tokenizer() if spec.causal else None))
    return folder


def fields(text, kind):
    return [text, json.dumps({"colour": kind, "last": text.split()[-1]})]


@pytest.mark.parametrize(
    ("header", "row", "metric"),
    [
        (["text", "label"], lambda text, kind: [text, kind], "accuracy"),
        (["question", "answer"], fields, "exact_match"),
        (["question", "answer"], lambda text, kind: [text, f"I see that {text} has {kind} in it."], "bits_per_byte"),
        (["sentence1", "sentence2", "score"], lambda text, kind: [text, "Yes", int(kind == "red")], "spearman"),
    ],
)
def test_a_sheet_is_scored_by_its_own_metric(header, row, metric, tmp_path):
    data, held_out = sheet(tmp_path / "data.csv", header, 300, row), sheet(tmp_path / "val.csv", header, 40, row, 1)
    variants = ["slow:train.lr=1e-4,train.adam_lr=1e-4", "usual:model.mlp=gelu"]
    summary = lmkiln.compare(data, tmp_path / "study", variants, seeds=1, steps=40, val=held_out, model=SMALL)
    assert (summary["metric"], summary["higher_is_better"]) == (metric, metric != "bits_per_byte")
    assert [each["rank"] for each in summary["variants"]] == [2, 1]
    for each in summary["variants"]:
        model = lmkiln.load(tmp_path / "study/runs" / each["name"] / "seed-0", precision="f32")
        assert each[metric] == pytest.approx([model.evaluate(held_out)[metric]], abs=1e-3)


def test_lora_ranks_are_compared_on_rows_that_a_small_sheet_spares(cli, tmp_path):
    data = sheet(tmp_path / "data.csv", ["question", "answer"], 120, lambda text, kind: [text, f"So {text} is {kind}."])
    command = ["compare", data, "--out", tmp_path / "study", "--steps", 12, "--seeds", 1, "--json"]
    variants = ["--variant", "r2", "--variant", "r8:lora=8", "--variant", "whole:lora=none"]
    summary = json.loads(cli(*command, *variants, "--from", base(tmp_path / "base"), "--lora", 2)[1])
    runs = [lmkiln.load(tmp_path / "study/runs" / name) for name in ("r2/seed-0", "r8/seed-0", "whole/seed-0")]
    assert [run.checkpoint.manifest.training["lora"] for run in runs] == [2, 8, None]
    assert len({each["mean"] for each in summary["variants"]}) == 3 and summary["control"]["gain"] > 0
    untuned = lmkiln.load(tmp_path / "study/runs/r2/seed-0-frozen").logits([1, 2])
    assert untuned == pytest.approx(lmkiln.load(tmp_path / "base").logits([1, 2]))
    assert json.loads(cli(*shlex.split(summary["command"])[1:], "--json")[1]) == summary
    assert "same --from again" in cli(*command)[2]
    assert "that of" in cli(*command, "--from", tmp_path / "base", "--variant", "deep:model.layers=9")[2]


def test_a_tuned_classifier_sweeps_on_other_rows_than_it_reports(tmp_path):
    data = sheet(tmp_path / "data.csv", ["text", "label"], 200, lambda text, kind: [text, kind])
    options = {"seeds": 1, "steps": 30, "sweep": [1e-4, 1], "base": base(tmp_path / "base", causal=False)}
    summary = lmkiln.compare(data, tmp_path / "study", ["a"], **options)
    results = [lmkiln.load(tmp_path / "study/runs/a" / run).checkpoint.manifest.result for run in ("sweep-1", "seed-0")]
    assert [result.rows for result in results] == [10, 20] and "20 held-out rows" in summary["scope"]
    assert summary["variants"][0]["rate"] == 1
    with pytest.raises(UserError, match="too little data"):
        lmkiln.compare(sheet(data, ["text", "label"], 20, lambda *row: row), tmp_path / "few", ["a"], **options)
