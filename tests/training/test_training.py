import json
import math
import os
import signal
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import RESIDUALS, TEXT, english, linux_only, random_model, tiny_spec, torchrun
from safetensors.numpy import load_file

import lmkiln
from lmkiln import UserError
from lmkiln.core import checkpoint
from lmkiln.core.presets import PRESETS
from lmkiln.nn.fused.ops import FusedOps
from lmkiln.training.data.batches import Batch
from lmkiln.training.data.packing import Example, pack
from lmkiln.training.distributed import World
from lmkiln.training.objective import NextToken
from lmkiln.training.optimizer import make_groups, orthogonalise
from lmkiln.training.settings import TrainSettings
from lmkiln.training.step import StepRunner
from lmkiln.training.tasks.embed import ContrastiveLoss

SHAPE = {"layers": 2, "width": 64, "heads": 2, "context": 32, "vocab_size": 320}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(english(30_000), encoding="utf-8")
    return tmp_path / "text.txt"


def run(data, out, model=None, **options):
    return lmkiln.train(data, out, model=SHAPE | (model or {}), threads=2, **{"steps": 20} | options)


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def metrics(folder, key):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record[key] for record in records if key in record]


def before_step(monkeypatch, number, act):
    find = StepRunner.find_gradients
    monkeypatch.setattr(
        StepRunner,
        "find_gradients",
        lambda self, batch, step: (step + 1 == number and act(self), find(self, batch, step))[1],
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_learns_a_pattern_and_the_cpu_engine_continues_it(preset, tmp_path):
    (tmp_path / "text.txt").write_text("one two three four five six seven. " * 300)
    model = run(
        tmp_path / "text.txt", tmp_path / "model", preset=preset, steps=60, model={"layers": 3}, train={"noise": 0}
    )
    assert model.generate(" two three", temperature=0, repetition_penalty=1, stop=".").text == " four five six seven"
    assert {path.name for path in (tmp_path / "model").glob("[!.]*")} == {
        *("lmkiln.json", "model.safetensors", "tokenizer.json", "metrics.jsonl", "loss.png")
    }


def test_the_reported_bits_per_byte_is_the_definition_and_has_no_smoothing(text, tmp_path):
    held_out = "Việt 🐕 " + english(34_000)[30_000:]
    (tmp_path / "val.txt").write_text(held_out, encoding="utf-8")
    run(text, tmp_path / "model", val=tmp_path / "val.txt", steps=120, train={"label_smoothing": 0.3})
    model = lmkiln.load(tmp_path / "model", precision="f32")
    module = lmkiln.nn.Transformer.from_weights(model.spec, model.checkpoint.weights)
    ids = torch.tensor([0, *model.tokenizer.encode(held_out)])
    pairs = zip(ids[:-1].split(32), ids[1:].split(32), strict=True)
    nats = sum(torch.nn.functional.cross_entropy(module(x[None])[0], y, reduction="sum").item() for x, y in pairs)
    size, count = len(held_out.encode()), len(ids) - 1
    expected = {
        "bits_per_byte": nats / math.log(2) / size,
        "perplexity": math.exp(nats / count),
        "tokens": count,
        "bytes": size,
    }
    assert model.evaluate(tmp_path / "val.txt") == pytest.approx(expected, rel=1e-5)
    reported = model.checkpoint.manifest.training["result"]["val_bits_per_byte"]
    assert reported == pytest.approx(expected["bits_per_byte"], rel=3e-3)


@pytest.mark.parametrize(("stop", "model"), [(7, {}), (10, {}), (10, {"width": 24}), (13, {"context": 128})])
def test_ctrl_c_saves_and_a_resumed_run_ends_with_the_same_weights(stop, model, tmp_path, monkeypatch):
    """The text is a little over ten steps long, so the stops fall within a pass and at its end."""
    (tmp_path / "text.txt").write_text(english(15_000), encoding="utf-8")
    options = {"model": {"dropout": 0.1} | model, "train": {"noise": 0.1}}
    run(tmp_path / "text.txt", tmp_path / "whole", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match=f"step {stop}"):
        before_step(patch, stop, lambda _: signal.raise_signal(signal.SIGINT))
        run(tmp_path / "text.txt", tmp_path / "halves", **options)
    assert lmkiln.load(tmp_path / "halves").generate("a", max_tokens=2, ignore_eos=True).finish_reason == "length"
    lmkiln.train(tmp_path / "text.txt", tmp_path / "halves", resume=True, threads=2)
    assert_same_weights(tmp_path / "whole", tmp_path / "halves")
    run(tmp_path / "text.txt", tmp_path / "other", seed=1, **options)
    assert not np.array_equal(weights(tmp_path / "other")["embed.weight"], weights(tmp_path / "whole")["embed.weight"])


@pytest.mark.parametrize("failing", [1, 2, 3, 4])
def test_a_full_disk_halfway_through_a_save_loses_nothing(failing, text, tmp_path, monkeypatch):
    run(text, tmp_path / "whole")
    saves, save = [], checkpoint.save_file

    def fill_up(tensors, path, metadata):
        save(tensors, path, metadata)
        if saves.append(path) or len(saves) == failing:
            os.truncate(path, 1000)
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(checkpoint, "save_file", fill_up)
        run(text, tmp_path / "model")
    if failing > 1:
        assert lmkiln.load(tmp_path / "model").logits([1]).shape == (1, 320)
    run(text, tmp_path / "model", resume=True)
    assert_same_weights(tmp_path / "whole", tmp_path / "model")


def test_nothing_is_overwritten_or_resumed_with_other_data_or_settings(text, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="holds other files"):
        run(text, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def second_run_then_stop(_):
            with pytest.raises(UserError, match="Another run"):
                run(text, tmp_path / "model", resume=True)
            signal.raise_signal(signal.SIGINT)

        before_step(patch, 5, second_run_then_stop)
        run(text, tmp_path / "model")
    before = {path: path.read_bytes() for path in (tmp_path / "model").glob("[!.]*")}
    with pytest.raises(UserError, match=r"already holds a model.*--resume"):
        run(text, tmp_path / "model")
    with pytest.raises(UserError, match=r"had train\.steps 20, not 30"):
        run(text, tmp_path / "model", resume=True, steps=30)
    text.write_text(english(30_001), encoding="utf-8")
    with pytest.raises(UserError, match="data is not what"):
        run(text, tmp_path / "model", resume=True)
    assert {path: path.read_bytes() for path in (tmp_path / "model").glob("[!.]*")} == before


@pytest.mark.parametrize("steps", [20, 400])
def test_divergence_keeps_the_last_good_weights_and_says_what_to_change(steps, text, tmp_path, monkeypatch):
    before_step(monkeypatch, 5, lambda runner: runner.objective.model.norm.weight.data.fill_(math.nan))
    with pytest.raises(UserError, match=r"diverged at step 5.*are kept.*--train\.lr"):
        run(text, tmp_path / "model", steps=steps)
    assert np.isfinite(lmkiln.load(tmp_path / "model").logits([1, 2])).all()


@pytest.mark.parametrize("tokens", [0, 1, 64, 65, 300])
def test_short_files_train_or_say_how_much_is_needed(tokens, tmp_path):
    (tmp_path / "text.txt").write_text("".join(np.random.default_rng(0).choice(list("0123456789"), tokens)))
    if tokens < 2:
        with pytest.raises(UserError, match="100 KB"):
            run(tmp_path / "text.txt", tmp_path / "model", model={"context": 64})
        assert not (tmp_path / "model").exists()
        return
    model = run(tmp_path / "text.txt", tmp_path / "model", model={"context": 64})
    assert metrics(tmp_path / "model", "loss")[-1] < metrics(tmp_path / "model", "loss")[0]
    assert len(model.generate("a?é", max_tokens=3, ignore_eos=True).tokens) == 3


def test_a_run_that_stops_improving_ends_early_and_keeps_its_best_weights(tmp_path, caplog):
    (tmp_path / "text.txt").write_text(TEXT[:800], encoding="utf-8")
    (tmp_path / "val.txt").write_text(english(2000), encoding="utf-8")
    caplog.set_level("INFO")
    settings = {"early_stop": True, "noise": 0, "weight_decay": 0}
    run(tmp_path / "text.txt", tmp_path / "model", val=tmp_path / "val.txt", steps=200, train=settings)
    model = lmkiln.load(tmp_path / "model", precision="f32")
    assert "ending early" in caplog.text and model.checkpoint.manifest.training["result"]["steps"] < 150
    losses = metrics(tmp_path / "model", "val_loss")
    assert math.log(model.evaluate(tmp_path / "val.txt")["perplexity"]) == pytest.approx(min(losses), rel=0.01)
    assert min(losses) < 0.95 * losses[-1]


def gradients(batch, dropout=0.0, **settings):
    model = random_model(tiny_spec(dropout=dropout)).train()
    with StepRunner(NextToken(model), TrainSettings(**settings), torch.device("cpu"), 2, World()) as runner:
        loss = runner.find_gradients(batch, 0)
        for group in sum(runner._groups, []):  # noqa: RUF017
            group.gather()
    return loss, {name: weight.grad / runner._loss_scale for name, weight in model.named_parameters()}


@pytest.mark.parametrize("settings", [{"micro_batch_size": 1}, {"workers": 2}, {"recompute": True}])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_answers_of_1_and_30_tokens_give_one_gradient_however_the_batch_is_shared_out(settings, dropout):
    tokens, targets = np.random.default_rng(0).integers(300, size=(2, 2, 32))
    targets[0, :31], targets[1, :2] = -1, -1
    torch.testing.assert_close(
        gradients(Batch.predicting(tokens, targets), dropout, **settings),
        gradients(Batch.predicting(tokens, targets), dropout),
    )


@pytest.mark.parametrize("settings", [{"micro_batch_size": 1}, {"workers": 2}, {"workers": 2, "micro_batch_size": 1}])
@pytest.mark.parametrize(("dropout", "width"), [(0.0, 64), (0.2, 64), (0.0, 24)])
def test_pairs_are_told_from_the_whole_batch_however_it_is_shared_out(settings, dropout, width):
    random = np.random.default_rng(0)
    batch = pack([Example(random.integers(300, size=14), np.arange(14) == 0, {}, (6,)) for _ in range(8)], 32)
    spec, found = tiny_spec(causal=False, tied=True, dropout=dropout, width=width), []
    for each in ({}, settings):
        objective = ContrastiveLoss(random_model(spec).train(), "mean")
        with StepRunner(objective, TrainSettings(**each), torch.device("cpu"), 2, World()) as runner:
            loss = runner.find_gradients(batch, 0)
            for group in sum(runner._groups, []):  # noqa: RUF017
                group.gather()
            found.append((loss, runner.total_loss(batch), [weight.grad for weight in objective.parameters()]))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    model, texts = random_model(spec), torch.from_numpy(batch.tokens[:, :28]).reshape(8, 14)
    firsts, seconds = (F.normalize(model.hidden(side).mean(1)) for side in texts.split([6, 8], dim=1))
    expected = (
        sum(F.cross_entropy(16 * a @ b.T, torch.arange(8)) for a, b in ((firsts, seconds), (seconds, firsts))) / 2
    )
    assert found[1][1] / 8 == pytest.approx(expected.item(), rel=1e-4)
    if not dropout:
        torch.testing.assert_close(
            found[1][2], list(torch.autograd.grad(expected, list(model.parameters()))), atol=1e-4, rtol=1e-3
        )


def test_scaled_float16_gives_the_float32_gradient():
    batch = Batch.predicting(*np.random.default_rng(0).integers(300, size=(2, 2, 32)))
    torch.testing.assert_close(gradients(batch, precision="f16"), gradients(batch), atol=2e-3, rtol=0.02)


def test_adamw_is_torchs_and_muon_evens_out_singular_values():
    ours, theirs = (NextToken(random_model(tiny_spec(tied=True))) for _ in range(2))
    (groups,) = make_groups([ours], TrainSettings(optimizer="adamw", lr=0.01, adam_lr=0.01))
    optimizer = torch.optim.AdamW(theirs.parameters(), 0.01, (0.9, 0.99), 1e-10, weight_decay=0)
    for step in (1, 2, 3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = mine.grad.normal_(generator=torch.Generator().manual_seed(step)).clone()
        optimizer.step()
        for group in groups:
            group.update(step, 1.0, torch.tensor(1.0))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for shape in ((2, 96, 32), (2, 32, 96)):
        matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 1e-4
        left, _, right = torch.linalg.svd(matrices, full_matrices=False)
        assert torch.linalg.matrix_norm(orthogonalise(matrices) - left @ right, 2).max() < 0.2
        assert all(orthogonalise(matrices * 10.0**-power).abs().max() < 1 for power in range(40))


def test_a_model_that_cannot_fit_is_refused_before_it_allocates(text, tmp_path):
    with pytest.raises(UserError, match=r"takes .*TB, and this cpu has"):
        run(text, tmp_path / "model", model={"layers": 200, "width": 16384, "heads": 128})
    assert not (tmp_path / "model").exists()


def test_running_out_of_memory_gives_advice_and_keeps_the_checkpoint(text, tmp_path, monkeypatch):
    before_step(monkeypatch, 9, lambda _: torch.empty(1 << 50))
    with pytest.raises(UserError, match="micro_batch_size"):
        run(text, tmp_path / "model")
    monkeypatch.undo()
    run(text, tmp_path / "model", resume=True, train={"micro_batch_size": 1})
    assert metrics(tmp_path / "model", "step")[-1] == 20


def test_a_timed_run_starts_on_plain_torch_while_the_kernels_compile(text, tmp_path, monkeypatch):
    monkeypatch.setattr(type(FusedOps(torch.float32).library), "ready", False)
    monkeypatch.setattr(FusedOps, "_run", lambda *_: pytest.fail("waited for the kernels"))
    run(text, tmp_path / "model", steps=None, time="10m", train={"steps": 30})
    assert metrics(tmp_path / "model", "val_loss")[-1] < 4.5


def test_metrics_can_go_to_tensorboard(text, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run(text, tmp_path / "model", train={"tensorboard": True})
    events = EventAccumulator(str(tmp_path / "model" / "tensorboard")).Reload().Scalars("val_loss")
    assert [event.value for event in events] == pytest.approx(metrics(tmp_path / "model", "val_loss"))


def train_as_two(*arguments):
    flags = [word for name, value in SHAPE.items() for word in (f"--model.{name}", value)]
    return torchrun("-m", "lmkiln", "train", *flags, *arguments)


@linux_only
@pytest.mark.parametrize(
    "residual",
    [each if each in ("standard", "block") else pytest.param(each, marks=pytest.mark.soak) for each in RESIDUALS],
)
def test_two_processes_get_the_losses_of_one(residual, text, tmp_path):
    settings = {"batch_size": 6, "micro_batch_size": 2, "precision": "f32"}
    run(text, tmp_path / "one", model={"residual": residual, "dropout": 0.1}, train=settings)
    flags = [word for name, value in settings.items() for word in (f"--train.{name}", value)]
    pair = train_as_two(
        text,
        "--out",
        tmp_path / "two",
        "--steps",
        20,
        "--model.residual",
        residual,
        "--model.dropout",
        0.1,
        *flags,
        "--json",
    )
    assert json.loads(pair.communicate()[0])["steps"] == 20
    for key in ("loss", "val_loss"):
        assert metrics(tmp_path / "two", key) == pytest.approx(metrics(tmp_path / "one", key), rel=2e-3)


@linux_only
def test_two_processes_get_the_contrastive_loss_of_one(tmp_path):
    words = english(30_000).replace(",", " ").replace('"', " ").split()
    rows = [f"{' '.join(words[at : at + 3])},{' '.join(words[at + 1 : at + 4])}\n" for at in range(0, 4000, 4)]
    (tmp_path / "pairs.csv").write_text("anchor,positive\n" + "".join(rows), encoding="utf-8")
    settings = {"batch_size": 6, "micro_batch_size": 2, "precision": "f32"}
    run(tmp_path / "pairs.csv", tmp_path / "one", task="embed", steps=8, train=settings)
    flags = [word for name, value in settings.items() for word in (f"--train.{name}", value)]
    train_as_two(
        tmp_path / "pairs.csv", "--out", tmp_path / "two", "--task", "embed", "--steps", 8, *flags
    ).communicate()
    for key in ("loss", "val_loss"):
        assert metrics(tmp_path / "two", key) == pytest.approx(metrics(tmp_path / "one", key), rel=2e-3)


@linux_only
def test_ranks_agree_on_the_end_of_a_timed_run_also_after_one_was_killed(text, tmp_path):
    import psutil

    arguments = (
        text,
        "--out",
        tmp_path / "model",
        "--time",
        "8s",
        "--train.steps",
        10**6,
        "--train.early_stop",
        "false",
        "--json",
    )
    pair = train_as_two(*arguments)
    while not (tmp_path / "model" / "resume.safetensors").exists() and pair.poll() is None:
        time.sleep(0.01)
    max(psutil.Process(pair.pid).children(), key=lambda child: child.pid).kill()
    assert (pair.communicate()[0], bool(pair.returncode)) == ("", True)
    saved = metrics(tmp_path / "model", "loss") if (tmp_path / "model" / "metrics.jsonl").exists() else []
    pair = train_as_two(*arguments, "--resume")
    assert json.loads(pair.communicate()[0])["steps"] == metrics(tmp_path / "model", "step")[-1]
    assert pair.returncode == 0 and metrics(tmp_path / "model", "loss")[: len(saved)] == saved


@linux_only
def test_no_thread_of_gloo_is_left_to_abort_the_interpreters_exit(text, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import pathlib, sys, lmkiln.cli\n"
        "lmkiln.cli.main(['train', *sys.argv[1:], '--steps', '2', '--model.layers', '1', '--json'])\n"
        "print([name.read_text() for name in pathlib.Path('/proc/self/task').glob('*/comm')])\n"
    )
    threads = torchrun(script, text, "--out", tmp_path / "model").communicate()[0]
    assert threads.count("['") == 2 and "pt_gloo" not in threads
