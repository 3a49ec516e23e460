"""An unlucky user: a full disk, a kill, a damaged cache, a bare machine, a file that is held open."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import english
from saved_files import written

import lmkiln
from lmkiln.system import storage

FAQ = Path(__file__).parents[1] / "examples" / "faq.csv"
SMALL = {"steps": 16, "model": {"layers": 1, "width": 64, "context": 32}, "threads": 2}


@pytest.fixture
def text(tmp_path):
    return written(tmp_path / "text.txt", english(30_000))


def same_weights(first, second):
    return all(
        np.array_equal(weight, second.checkpoint.weights[name]) for name, weight in first.checkpoint.weights.items()
    )


@pytest.mark.parametrize(
    "command",
    [
        "export model --format hf --out out",
        "export model --format gguf --out out",
        "embed model text.txt --out out",
        "inspect model hello --out out.html",
        "inspect model hello --out out.png",
        "train text.txt --from model --steps 2 --out out",
    ],
)
def test_a_file_that_cannot_be_written_whole_is_named_and_leaves_no_part(command, cli, text, tmp_path, monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.chdir(tmp_path)
    lmkiln.train(text, "model", **SMALL)
    assert cli(*command.replace("--out out", "--out warm").split())[0] == 0  # fills the caches
    before, limits = set(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limits[1]))
    try:
        status, _, notices = cli(*command.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "Error: Cannot write" in notices and "has room" in notices and ".partial" not in notices
    left = {path.name for path in set(tmp_path.rglob("*")) - before}
    assert left <= ({"out", ".lock", "lmkiln.json", "tokenizer.json"} if command.startswith("train") else set())
    assert cli(*command.split())[0] == 0


def test_a_kill_halfway_through_the_second_save_loses_nothing(text, tmp_path):
    script = f"""
import os, sys, lmkiln
from lmkiln.core import checkpoint
save, saves = checkpoint.save_file, []
def die(tensors, path, metadata):
    save(tensors, path, metadata)
    saves.append(path)
    if len(saves) == 4:
        os.truncate(path, 1000)
        os._exit(9)
checkpoint.save_file = die
lmkiln.train(*sys.argv[1:], **{SMALL})
"""
    assert subprocess.run([sys.executable, "-c", script, text, tmp_path / "killed"]).returncode == 9
    assert np.isfinite(lmkiln.load(tmp_path / "killed").logits([1, 2])).all()
    copy = shutil.copytree(tmp_path / "killed", tmp_path / "copy", ignore=shutil.ignore_patterns("resume.*"))
    with pytest.raises(lmkiln.UserError, match=r"lost its resume\.safetensors"):  # starting afresh would overwrite
        lmkiln.train(text, copy, resume=True)
    resumed = lmkiln.train(text, tmp_path / "killed", resume=True, threads=2)
    assert same_weights(resumed, lmkiln.train(text, tmp_path / "whole", **SMALL))
    assert not any((tmp_path / "killed").glob("*.partial"))


@pytest.mark.soak  # it compiles the kernels several times
def test_every_kind_of_cached_file_is_made_again_when_damaged(text, tmp_path):
    script = f"""
import sys, lmkiln
model = lmkiln.train(sys.argv[1], sys.argv[2], **{SMALL})
first = lmkiln.load(sys.argv[3])
print(model.logits([1, 2]).sum(), first.generate("a", seed=0))
print(lmkiln.load_faq(sys.argv[4], embedder=first).match("clay"))
"""
    cache, outputs = tmp_path / "cache", []
    for name in ("first", "second"):
        command = [sys.executable, "-X", "utf8", "-c", script, text, tmp_path / name, tmp_path / "first", FAQ]
        outputs.append(subprocess.check_output(command, env=os.environ | {"LMKILN_CACHE": str(cache)}))
        files = sorted(path for path in cache.rglob("*") if path.is_file())
        assert {path.parent.name for path in files} == {"data", "kernels", "weights", "matching"}
        for number, path in enumerate(files):
            whole = path.read_bytes()
            path.write_bytes([whole[:3] + bytes([whole[3] ^ 1]) + whole[4:], whole[:-20], b""][number % 3])
    assert outputs[0] == outputs[1]


def test_it_trains_and_generates_with_no_compiler_no_bfloat16_and_no_cache(text, tmp_path):
    bare = {"CC": "missing", "CXX": "missing", "LMKILN_CPU": "generic", "LMKILN_CACHE": str(text / "under a file")}
    bare |= {"ONEDNN_MAX_CPU_ISA": "AVX2"} | ({} if os.name == "nt" else {"PATH": ""})
    script = """
import sys, lmkiln
model = lmkiln.train(*sys.argv[1:], steps=60)
record, reply = model.checkpoint.manifest.training, model.generate("a", max_tokens=3, ignore_eos=True)
print(record["settings"]["precision"], record["result"]["val_loss"] < 4.5, len(reply.tokens))
"""
    output = subprocess.check_output([sys.executable, "-c", script, text, tmp_path / "model"], env=os.environ | bare)
    assert output.split() == [b"f32", b"True", b"3"]


def test_a_file_that_windows_holds_open_is_waited_for_or_left_if_it_is_the_same(tmp_path, monkeypatch):
    target, replace, refusals = written(tmp_path / "a", "old"), Path.replace, [2]

    def held_open(source, destination):
        if refusals[0]:
            refusals[0] -= 1
            raise PermissionError(13, "Access is denied")
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", held_open)
    storage.write_text(target, "new")
    refusals[0] = 1000
    storage.write_text(target, "new")
    monkeypatch.setattr(storage, "_REPLACE_PAUSES", (0, 0))
    with pytest.raises(OSError, match=r"Cannot write .*Access is denied"):
        storage.write_text(target, "newer")
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "new"
