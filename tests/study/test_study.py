import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import english, sends_signals
from saved_files import written

import lmkiln
from lmkiln import UserError

PLUGIN = Path(__file__).parents[2] / "examples" / "token_shift.py"
SHAPE = {"layers": 2, "width": 64, "context": 32, "vocab_size": 320}
FLAGS = [word for name, value in SHAPE.items() for word in (f"--model.{name}", value)]


@pytest.fixture
def text(tmp_path):
    return written(tmp_path / "text.txt", english(100_000))


def by_name(summary):
    return {variant["name"]: variant for variant in summary["variants"]}


def test_verdicts_on_real_runs(text, tmp_path, page):
    variants = [
        "baseline",
        "same",
        "reseeded:train.seed=50",
        "crippled:train.lr=1e-5,train.adam_lr=1e-5",
        "wild:train.lr=1e9",
    ]
    results = by_name(lmkiln.compare(text, tmp_path / "study", variants, seeds=3, steps=40, model=SHAPE))
    assert [each["verdict"] for each in results.values()] == [
        "baseline",
        "inconclusive",
        "inconclusive",
        "worse",
        "worse",
    ]
    assert (
        results["same"]["bits_per_byte"] == results["baseline"]["bits_per_byte"] != results["reseeded"]["bits_per_byte"]
    )
    assert (results["wild"]["bits_per_byte"], results["wild"]["diverged"]) == ([None] * 3, [0, 1, 2])
    assert results["same"]["baseline_compute_to_match"] == 1
    page.goto((tmp_path / "study" / "report.html").as_uri())
    assert page.locator("td.worse").all_inner_texts() == ["worse", "worse, diverged in 3 of 3"]
    assert page.evaluate("document.images[0].naturalWidth") > 1000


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
        200,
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


def test_a_plug_in_is_compared_and_needs_naming_to_be_opened(cli, text, tmp_path):
    lmkiln.compare(text, tmp_path / "study", [f"shift:plugin={PLUGIN}"], seeds=1, steps=30, model=SHAPE)
    folder = tmp_path / "study/runs/shift/seed-0"
    assert "--plugin FILE" in cli("generate", folder, "a")[2]
    assert "again, to let its plug-in run" in cli("compare", text, "--out", tmp_path / "study")[2]
    assert "its plugins is set" in cli("export", folder, "--format", "hf", "--out", tmp_path / "hf")[2]
    model, tokens = lmkiln.load(folder, plugin=PLUGIN), [40, 41]
    assert not torch.equal(model.module.layers[0].mlp.blend, torch.linspace(-3, 3, 64))
    for _ in range(8):
        tokens.append(int(model.module(torch.tensor([tokens]))[0, -1].argmax()))
    assert model.generate([40, 41], max_tokens=8, temperature=0, ignore_eos=True).tokens == tokens[2:]


EVERY_PART = """
import torch
class Norm(torch.nn.LayerNorm):
    def __init__(self, spec): super().__init__(spec.width)
class Attention(torch.nn.Linear):
    def __init__(self, spec, layer): super().__init__(spec.width, spec.width)
    def forward(self, x, context): return super().forward(x.cumsum(1) / 8)
class Residual(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.scales = torch.nn.Parameter(torch.ones(2 * spec.layers))
    def forward(self, x, sublayers, trace):
        for scale, sublayer in zip(self.scales, sublayers):
            x = x + scale * sublayer(x)
        return x
"""


def test_attention_norm_and_residual_can_be_plugged_in_but_not_to_see_the_future(text, tmp_path):
    model = lmkiln.train(text, tmp_path / "model", steps=30, model=SHAPE, plugin=written(tmp_path / "a.py", EVERY_PART))
    assert model.checkpoint.manifest.training["result"]["val_loss"] < 5
    assert model.num_parameters() == sum(weight.numel() for weight in model.module.parameters())
    assert model.inspect("abc").attention.shape[0] == 0
    cheat = written(tmp_path / "b.py", EVERY_PART.replace("x.cumsum(1)", "x.flip(1)"))
    with pytest.raises(UserError, match="see later ones"):
        lmkiln.compare(text, tmp_path / "study", ["a", f"b:plugin={cheat}"], steps=5, model=SHAPE)


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        (["a", "b:model.residul=block"], "Did you mean 'residual'"),
        (["a", "b:model.residual=blok"], "cannot be 'blok'"),
        (["a", "b:residual=block"], "model.residual"),
        (["a", "b:train.lr=fast"], "train.lr"),
        (["a", "A"], "same name"),
        (["../a"], "short name"),
        ([], "baseline first"),
    ],
)
def test_a_bad_variant_is_refused_before_any_run(variants, message, text, tmp_path):
    with pytest.raises(UserError, match=message):
        lmkiln.compare(text, tmp_path / "study", variants, steps=5, model=SHAPE)
    assert not (tmp_path / "study").exists()


def test_what_a_failed_run_printed_is_shown_and_the_study_stops(text, tmp_path):
    source = EVERY_PART.replace(
        "        return x\n", "        assert not self.training, 'my mistake'\n        return x\n"
    )
    with pytest.raises(UserError, match=r"(?s)run b/seed-0 stopped.*my mistake"):
        variants = ["a", f"b:plugin={written(tmp_path / 'b.py', source)}"]
        lmkiln.compare(text, tmp_path / "study", variants, steps=5, model=SHAPE)
    assert not any(
        "lmkiln.study.workers" in child.cmdline() for child in psutil.Process().children() if child.status() != "zombie"
    )
    assert not (tmp_path / "study/runs/a/seed-1").exists()
