import csv
import json
import re
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pypdfium2
import pytest
from helpers import english, sends_signals
from saved_files import written
from scipy import stats

import lmkiln
from lmkiln import UserError
from lmkiln.study.wording import as_text

SHAPE = {"layers": 2, "width": 64, "context": 32, "vocab_size": 320}
FLAGS = [word for name, value in SHAPE.items() for word in (f"--model.{name}", value)]


@pytest.fixture
def text(tmp_path):
    return written(tmp_path / "text.txt", english(100_000))


def by_name(summary):
    return {variant["name"]: variant for variant in summary["variants"]}


def test_verdicts_on_real_runs_and_their_report(text, tmp_path, page, capfd):
    variants = [
        "baseline",
        "same",
        "门控_1:train.seed=50",
        "crippled:train.lr=1e-5,train.adam_lr=1e-5",
        "wild:train.lr=1e9",
        "longer:train.steps=60",
    ]
    summary = lmkiln.compare(text, (folder := tmp_path / "study"), variants, seeds=3, steps=20, model=SHAPE)
    results = by_name(summary)
    verdicts = ["baseline", "inconclusive", "inconclusive", "worse", "worse", "better"]
    assert [each["verdict"] for each in results.values()] == verdicts
    assert (
        results["same"]["bits_per_byte"] == results["baseline"]["bits_per_byte"] != results["门控_1"]["bits_per_byte"]
    )
    assert (results["wild"]["bits_per_byte"], results["wild"]["diverged"]) == ([None] * 3, [0, 1, 2])
    assert results["same"]["baseline_compute_to_match"] == 1
    assert "equal tokens" not in summary["scope"] and "longer read 3 times as many tokens" in summary["scope"]
    assert not re.search("Glyph|findfont|Warning", capfd.readouterr().err)

    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((folder / "report.html").as_uri())
    assert page.locator("h1").inner_text() == summary["conclusion"] and "lower is better" in page.inner_text("p")
    assert page.locator("td.worse").all_inner_texts() == ["worse", "worse, diverged in 3 of 3"]
    ranking = sorted(results, key=lambda name: results[name]["mean"])
    assert page.locator("td[data-column=variant]").all_inner_texts() == [*ranking, "(layers frozen)"]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    rows = list(csv.DictReader((folder / "results.csv").open(encoding="utf-8-sig")))
    assert [(row["variant"], float(row["bits_per_byte"])) for row in rows] == [
        (name, results[name]["mean"]) for name in ranking
    ]
    assert float(rows[0]["interval_high"]) == results["longer"]["interval"][1]
    latex = (folder / "table.tex").read_text("utf-8")
    assert rf"门控\_1 & {results['门控_1']['mean']:.4f} & ${results['门控_1']['difference']:+.4f}$" in latex
    assert not re.search(r"(?m)^[^%].*(?<!\\)[%_]", latex)
    assert ">门控_1<" in (folder / "figures/differences.svg").read_text("utf-8")
    printed = pypdfium2.PdfDocument(folder / "figures/differences.pdf")[0].get_textpage().get_text_range()
    assert "crippled" in printed and ("门控_1" in printed or "variant 3" in printed)


def test_a_study_too_short_for_its_layers_says_so_and_a_longer_one_gives_shares(text, tmp_path):
    variants = ["baseline", "gated:model.residual=gated,model.block_size=2"]
    short = lmkiln.compare(text, tmp_path / "short", variants, seeds=1, steps=8, model=SHAPE)
    steps = short["budget_needed"]["steps"]
    assert short["informative"] is False and f"--steps {steps}" in short["conclusion"]
    gated, printed = short["variants"][1], as_text(short)
    assert gated["moved"] is False and "model.gate_start" in printed and "two seeds or more" in printed
    gates = lmkiln.load(tmp_path / "short/runs/gated/seed-0").inspect("abc").gates.values()
    (own,) = (each for each in gated["own_parameters"] if each["name"].endswith("gate"))
    assert (own["start"], own["end"]) == pytest.approx((0.018, np.sqrt(np.mean(np.square(list(gates))))), rel=1e-3)

    opened = ["baseline", f"{variants[1]},model.gate_start=0.5"]
    enough = lmkiln.compare(text, tmp_path / "enough", opened, seeds=1, steps=120, model=SHAPE)
    (baseline, gated), control = enough["variants"], enough["control"]["mean"]
    assert enough["informative"] is True and enough["budget_needed"] is None
    assert gated["own_parameters"][0]["start"] == 0.5 and "nearly closed" not in as_text(enough)
    assert gated["share_of_layers"] == pytest.approx((baseline["mean"] - gated["mean"]) / (control - baseline["mean"]))
    frozen = lmkiln.load(tmp_path / "enough/runs/baseline/seed-0-frozen", precision="f32")
    # Layers that add nothing leave a model of pairs of tokens, to which earlier ones make no difference.
    np.testing.assert_allclose(frozen.logits([5, 6, 7])[-1], frozen.logits([9, 8, 7])[-1], atol=1e-5)


def test_the_default_shape_has_several_heads_and_is_printed(cli, text, tmp_path):
    status, table, notices = cli("compare", text, "--out", tmp_path / "s", "--variant", "a", "--steps", 2, "--seeds", 1)
    assert status == 0 and "6 layers, width 96, 3 heads" in notices and "3 heads" in table


def test_sizes_repeat_a_study_with_intervals_that_hold_together(cli, text, tmp_path):
    model, variants = {"context": 32, "vocab_size": 320}, ["a", "b:train.lr=0.003"]
    summary = lmkiln.compare(text, tmp_path / "study", variants, seeds=2, steps=6, sizes="2x64,1x32", model=model)
    small, large = summary["sizes"]
    assert [(size["shape"]["layers"], size["shape"]["width"]) for size in summary["sizes"]] == [(1, 32), (2, 64)]
    assert summary["variants"] == large["variants"] and small["variants"][0]["flops"] < large["variants"][0]["flops"]
    a, b = (each["bits_per_byte"] for each in small["variants"])
    assert small["variants"][1]["interval"] == pytest.approx(tuple(stats.ttest_rel(b, a).confidence_interval(0.975)))
    assert "2x64" in (tmp_path / "study/figures/scaling.svg").read_text("utf-8")
    again = json.loads(cli(*shlex.split(summary["command"])[1:], "--json")[1])
    assert again["sizes"] == json.loads(json.dumps(summary["sizes"]))
    assert lmkiln.compare(text, tmp_path / "study")["sizes"] == summary["sizes"]
    with pytest.raises(UserError, match="--sizes takes"):
        lmkiln.compare(text, tmp_path / "other", variants, sizes="huge")


@sends_signals
def test_a_study_is_interrupted_resumed_extended_and_reproduced(cli, text, tmp_path):
    held_out = written(tmp_path / "val.txt", english(110_000)[100_000:])
    command = [
        "compare",
        text,
        "--val",
        held_out,
        "--out",
        tmp_path / "study",
        "--steps",
        60,
        "--variant",
        "a",
        *FLAGS,
    ]
    running = subprocess.Popen(
        [sys.executable, "-m", "lmkiln", *map(str, command), "--seeds", "1"], stderr=subprocess.PIPE
    )
    while not (tmp_path / "study/runs/a/seed-0/resume.safetensors").exists() and running.poll() is None:
        time.sleep(0.005)
    running.send_signal(signal.SIGINT)
    assert b"same command" in running.communicate()[1] and running.returncode == 130
    first = json.loads(cli(*command, "--json")[1])
    weights = tmp_path / "study/runs/a/seed-0/model.safetensors"
    written_at = weights.stat().st_mtime_ns
    status, table, _ = cli(
        *command, "--seeds", 2, "--variant", "b:preset=gpt2,train.batch_size=16,model.vocab_size=300"
    )
    assert status == 0 and "This holds for" in table and weights.stat().st_mtime_ns == written_at
    summary = json.loads((tmp_path / "study/results.json").read_text())
    a, b = summary["variants"]
    assert a["bits_per_byte"][:1] == first["variants"][0]["bits_per_byte"] and a["tokens"] == b["tokens"]
    for variant in (a, b):
        scores = lmkiln.load(tmp_path / "study/runs" / variant["name"] / "seed-1", precision="f32").evaluate(held_out)
        assert variant["bits_per_byte"][1] == pytest.approx(scores["bits_per_byte"], rel=1e-5)
    assert json.loads(cli(*shlex.split(summary["command"])[1:], "--json")[1]) == summary
    again = shlex.split(
        summary["command"].replace(str(tmp_path / "study"), str(tmp_path / "again")).replace("--seeds 2", "--seeds 1")
    )
    assert json.loads(cli(*again[1:-2], "--json")[1])["variants"][0]["bits_per_byte"] == a["bits_per_byte"][:1]
    assert (
        "began with other train.steps"
        in cli("compare", text, "--val", held_out, "--out", tmp_path / "study", "--steps", 9)[2]
    )
    assert "other settings" in cli(*command, "--variant", "b:preset=llama")[2]


def test_a_sweep_picks_the_rate_on_a_seed_of_its_own_under_equal_time(text, tmp_path):
    summary = lmkiln.compare(text, tmp_path / "study", ["a"], seeds=1, time="1s", sweep=[1e-3, 1], model=SHAPE)
    assert summary["variants"][0]["rate"] == 1 and "equal time" in summary["scope"]
    swept = lmkiln.load(tmp_path / "study/runs/a/sweep-1").checkpoint.manifest.training
    assert swept["settings"]["seed"] > 1000 and swept["settings"]["steps"] is None


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        (["a", "b:model.residul=block"], "Did you mean 'residual'"),
        (["a", "b:model.residual=blok"], "cannot be 'blok'"),
        (["a", "b:residual=block"], "model.residual"),
        (["a", "b:train.lr=fast"], "train.lr"),
        (["a", "b:lora=4"], "needs --from"),
        (["a", "b:plugin.share=1"], "needs a plug-in file"),
        (["a", "A"], "same name"),
        (["../a"], "short name"),
        ([], "baseline first"),
    ],
)
def test_a_bad_variant_is_refused_before_any_run(variants, message, text, tmp_path):
    with pytest.raises(UserError, match=message):
        lmkiln.compare(text, tmp_path / "study", variants, steps=5, model=SHAPE)
    assert not (tmp_path / "study").exists()
