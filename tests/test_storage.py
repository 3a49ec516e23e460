import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import random_weights, tiny_checkpoint, tiny_spec

import lmkiln
from lmkiln.core import checkpoint
from lmkiln.cpu.packing import Packing
from lmkiln.jit import library
from lmkiln.jit.target import current_target
from lmkiln.match import index
from lmkiln.match.embedders import Embedder
from lmkiln.system import hardware, storage
from lmkiln.training.data import corpus


def test_packed_weights_that_are_stale_or_damaged_are_rebuilt(tmp_path, monkeypatch):
    spec, usual = tiny_spec(), storage.cache_path
    checkpoint.write_folder(tmp_path / "model", tiny_checkpoint(spec))
    # Other tests write to the shared cache meanwhile.
    monkeypatch.setattr(
        storage, "cache_path", lambda kind, name: tmp_path / "cache" / name if kind == "weights" else usual(kind, name)
    )
    (tmp_path / "cache").mkdir()
    first = lmkiln.load(tmp_path / "model").logits([1, 2])
    (packed,) = (tmp_path / "cache").glob("*.int8")
    whole = packed.read_bytes()
    for damaged in (whole[:5000] + bytes(64) + whole[5064:], whole[:-100], b""):
        packed.unlink()
        packed.write_bytes(damaged)
        np.testing.assert_array_equal(lmkiln.load(tmp_path / "model").logits([1, 2]), first)
    checkpoint.write_tensors(tmp_path / "model" / "model.safetensors", random_weights(spec, seed=1))
    assert not np.allclose(lmkiln.load(tmp_path / "model").logits([1, 2]), first, atol=0.1)


def test_a_cache_folder_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    checkpoint.write_folder(tmp_path / "model", tiny_checkpoint(tiny_spec()))
    expected = lmkiln.load(tmp_path / "model").logits([1, 2])
    monkeypatch.setenv("LMKILN_CACHE", str(tmp_path / "model" / "lmkiln.json" / "under a file"))
    np.testing.assert_array_equal(lmkiln.load(tmp_path / "model").logits([1, 2]), expected)


def test_a_complete_cache_is_used_although_it_is_read_only(tmp_path, monkeypatch):
    checkpoint.write_folder(tmp_path / "model", tiny_checkpoint(tiny_spec()))
    expected, temporary_file = lmkiln.load(tmp_path / "model").logits([1, 2]), tempfile.TemporaryFile

    def refuse(*_):  # permissions would not stop root
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir=None: refuse() if dir else temporary_file())
    monkeypatch.setattr(Packing, "write", lambda *_: pytest.fail("packed the weights again"))
    monkeypatch.setattr(library, "python_module", lambda *_, **__: pytest.fail("compiled the kernels again"))
    library.Library("lmkiln.cpu.kernels", "f16", current_target())
    np.testing.assert_array_equal(lmkiln.load(tmp_path / "model").logits([1, 2]), expected)


def test_the_least_recently_used_files_go_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "CACHE_BYTES_PER_KIND", 250)
    for age, name in enumerate("abcd"):
        if name == "d":
            assert storage.is_cached(tmp_path / "a")
        with storage.caching(tmp_path / name) as partial:
            partial.write_bytes(bytes(100))
        os.utime(tmp_path / name, (age, age))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "d"]
    for name in "efgh":  # a corpus over the limit must outlive the writing of its tokens
        storage.write_cached(tmp_path / name, bytes(300))
    assert {path.name for path in tmp_path.iterdir()} >= set("efgh")


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000"}, 4),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 4),
    ],
)
def test_threads_follow_affinity_and_container_limits(files, cores, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 5, 7}, raising=False)
    assert hardware.usable_cores() == cores


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Change a file of the package, as far as the names of cached files can tell."""
    package = shutil.copytree(Path(lmkiln.__file__).parent, tmp_path / "lmkiln")
    monkeypatch.setattr(storage, "_PACKAGE", package)
    return lambda name: (package / name).write_bytes((package / name).read_bytes() + b"# edited")


def test_packed_weights_and_vectors_follow_the_code_that_made_them(edit, tmp_path):
    checkpoint.write_folder(tmp_path / "model", tiny_checkpoint(tiny_spec()))
    cache, sheet = Path(os.environ["LMKILN_CACHE"]), str(tmp_path)

    def new_files():
        known = set(cache.rglob("*"))
        index.stored_vectors(Embedder(lmkiln.load(tmp_path / "model", precision="f32")), ["fox"], sheet)
        return {path.suffix for path in set(cache.rglob("*")) - known}

    assert new_files() >= {".f32", ".vectors"} and not new_files()
    for name in ("formats/families/llama.py", "core/blocks.py"):
        edit(name)
        assert new_files() == {".f32", ".vectors"}


@pytest.mark.parametrize("name", ["readers/layouts/texts.py", "training/data/tokenizing.py", "core/tokenizer.py"])
def test_prepared_text_follows_the_code_that_made_it(name, edit):
    before = corpus.code_identity()
    edit(name)
    assert corpus.code_identity() != before


@pytest.mark.parametrize("module", ["cpu.kernels", "nn.fused.kernels", "engine.sampler.kernels"])
def test_kernels_follow_the_code_that_made_them(module, edit, monkeypatch):
    monkeypatch.setattr(storage, "is_cached", lambda path: True)
    paths = set()
    for name in ("errors.py", "model.py", "jit/vector.py", module.replace(".", "/") + ".py"):
        edit(name)
        paths.add(library.Library(f"lmkiln.{module}", "f32", current_target())._path)
    assert len(paths) == 3
