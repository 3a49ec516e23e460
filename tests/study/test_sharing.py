import json
import time

import psutil
import pytest
from helpers import english, linux_only, torchrun
from saved_files import written

import lmkiln
from lmkiln.study import sharing
from lmkiln.training.state import RESUME

SHAPE = {"layers": 1, "width": 64, "context": 32, "vocab_size": 320}


@linux_only
@pytest.mark.soak
def test_two_processes_share_the_runs_resume_a_killed_one_and_get_the_scores_of_one(tmp_path):
    text, variants = written(tmp_path / "text.txt", english(100_000)), ["a", "b:model.mlp=gelu"]
    flags = [f"--model.{name}={value}" for name, value in SHAPE.items()] + [f"--variant={each}" for each in variants]
    pair = torchrun(
        "-m", "lmkiln", "compare", text, "--out", tmp_path / "two", "--steps=60", "--seeds=1", *flags, "--json"
    )
    runners = []
    while len(runners) < 2 and pair.poll() is None:
        time.sleep(0.01)
        runners = [
            run for rank in psutil.Process(pair.pid).children() for each in rank.children() for run in each.children()
        ]
    runners[0].kill()
    shared = json.loads(pair.communicate()[0])
    alone = lmkiln.compare(text, tmp_path / "one", variants, steps=60, seeds=1, model=SHAPE, threads=1)
    assert [each["bits_per_byte"] for each in shared["variants"]] == [
        each["bits_per_byte"] for each in alone["variants"]
    ]
    assert pair.returncode == 0 and not (tmp_path / "two/.claims").exists()


def test_runs_are_taken_over_with_their_state_only_once_the_heartbeat_has_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "_BEAT_SECONDS", 0.01)
    launch, place = sharing.new_launch(tmp_path), tmp_path / "runs/a/seed-0"
    first, second = sharing.Shared(tmp_path, launch), sharing.Shared(tmp_path, launch)
    (attempt,) = first.claim([place])
    written(attempt / RESUME, "step 7")
    (heartbeat,) = (claim / "heartbeat" for claim in (tmp_path / launch).iterdir())
    monkeypatch.setattr(sharing, "LOST_SECONDS", 2.0)
    while not heartbeat.exists() or int(heartbeat.read_text() or 0) < 220:
        assert second.claim([place]) is None
        time.sleep(0.05)
    first.close(finished=False)
    monkeypatch.setattr(sharing, "LOST_SECONDS", 0.1)
    while not (taken := second.claim([place])):
        time.sleep(0.05)
    assert taken != [attempt] and (taken[0] / RESUME).read_text() == "step 7"
    written(taken[0] / RESUME, "step 9")
    second.close(finished=False)
    sharing.gather_attempts(tmp_path)
    assert (place / RESUME).read_text() == "step 9"
