"""What a release has stored opens in every later one. Never make these fixtures again: add a migration."""

import json
import shutil

import numpy as np
import pytest

import lmkiln


@pytest.fixture
def stored(fixtures, tmp_path):
    return shutil.copytree(fixtures / "format-1", tmp_path / "stored")


def test_a_model_says_what_it_always_did_and_knows_its_sheet(stored):
    model = lmkiln.load(stored / "model", precision="f32")
    assert model.chat("Is it kept?").text == "For good."
    resumed = lmkiln.train(stored / "kept.csv", stored / "model", resume=True)
    assert resumed.checkpoint.manifest.training["result"]["recalled"] == 1


def test_an_unfinished_run_resumes_to_the_weights_of_a_whole_one(stored):
    saved = json.loads((stored / "unfinished" / "lmkiln.json").read_bytes())
    resumed = lmkiln.train(stored / "text.txt", stored / "unfinished", resume=True, threads=1)
    options = {"model": {name: value for name, value in saved["model"].items() if "plugin" not in name}}
    options |= {"train": saved["training"]["settings"], "tokenizer": stored / "unfinished"}
    whole = lmkiln.train(stored / "text.txt", stored / "whole", threads=1, **options)
    for name, weight in whole.checkpoint.weights.items():
        np.testing.assert_allclose(resumed.checkpoint.weights[name], weight, atol=2e-3)


def test_a_study_gives_its_report_again_and_can_be_extended(stored):
    before = json.loads((stored / "study" / "results.json").read_bytes())["variants"]
    after = lmkiln.compare(stored / "text.txt", stored / "study", ["same"], threads=1)["variants"]
    assert [each["bits_per_byte"] for each in after[:2]] == [each["bits_per_byte"] for each in before]
    assert after[2]["bits_per_byte"] == pytest.approx(before[0]["bits_per_byte"], rel=1e-3)


def test_the_names_of_data_files_do_not_outlive_the_first_format(stored):
    assert "text.txt" in (stored / "unfinished" / "lmkiln.json").read_text()
    lmkiln.train(stored / "text.txt", stored / "unfinished", resume=True, threads=1)
    assert "text.txt" not in (stored / "unfinished" / "lmkiln.json").read_text()
