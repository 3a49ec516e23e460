"""A corpus of a gigabyte, and training that is killed again and again."""

import json
import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import english
from saved_files import written

import lmkiln

pytestmark = pytest.mark.soak
MEASURED = "from lmkiln import cli, hardware; cli.main(); print(hardware.peak_memory())"


def test_a_gigabyte_is_prepared_whole_and_trained_on_in_2_gb_and_in_linear_time(tmp_path):
    words, choose = np.array(english(10**6).encode().split(b" "), object), np.random.default_rng(0)
    seconds = {}
    for megabytes in (100, 1000):
        with (tmp_path / "text.txt").open("wb") as file:
            while file.tell() < megabytes * 10**6:
                file.write(b" ".join(choose.choice(words, 500_000)))
        # A plan for very many steps prepares all of the text; a few of them are enough to show that it trains.
        script = "from lmkiln.training.trainer import Trainer\n"
        script += f"Trainer._progress = lambda self: self.state.step / 200\n{MEASURED}"
        flags = [
            "--out",
            tmp_path / str(megabytes),
            "--steps",
            10**6,
            "--model.layers",
            2,
            "--model.width",
            128,
            "--json",
        ]
        command = [sys.executable, "-c", script, "train", tmp_path / "text.txt", *flags]
        lines = subprocess.check_output(
            list(map(str, command)), env=os.environ | {"LMKILN_CACHE": str(tmp_path / "cache")}
        ).splitlines()
        seconds[megabytes] = json.loads((tmp_path / str(megabytes) / "metrics.jsonl").read_text().splitlines()[0])[
            "seconds"
        ]
        print(f"{megabytes} MB: first step after {seconds[megabytes]:.1f} s, peak memory {int(lines[-1]) / 1e6:.0f} MB")
        assert json.loads((tmp_path / str(megabytes) / "lmkiln.json").read_text())["training"]["data"]["share"] == 1
        assert int(lines[-1]) < 2e9
    assert seconds[1000] < 12 * seconds[100]


def test_after_a_kill_at_any_moment_the_checkpoint_opens_and_resumes_to_the_same_weights(tmp_path):
    text, choose, kills = written(tmp_path / "text.txt", english(50_000)), random.Random(0), 0
    options = {"steps": 32, "model": {"layers": 2, "width": 128, "context": 32, "dropout": 0.1}}
    whole = lmkiln.train(text, tmp_path / "whole", **options).checkpoint.weights
    script = "import lmkiln, lmkiln.training.run, sys; print(flush=True); "
    script += f"lmkiln.train(*sys.argv[1:], resume=True, quiet=True, **{options})"
    for attempt in range(10**6):
        folder = tmp_path / f"run-{attempt}"
        while not (folder / "loss.png").exists():
            with subprocess.Popen([sys.executable, "-c", script, text, folder], stdout=subprocess.PIPE) as process:
                process.stdout.readline()
                time.sleep(choose.uniform(0, 0.7))
                if choose.random() < 0.5:  # in the middle of a save
                    while process.poll() is None and not any(folder.glob(".*.partial")):
                        pass
                assert process.poll() in (None, 0)
                kills += process.poll() is None
                process.kill()
            if (folder / "model.safetensors").exists():
                assert np.isfinite(lmkiln.load(folder).logits([1, 2])).all()
        resumed = lmkiln.train(text, folder, resume=True, **options).checkpoint.weights
        assert all(np.array_equal(resumed[name], weight) for name, weight in whole.items())
        if kills >= 100:
            break
