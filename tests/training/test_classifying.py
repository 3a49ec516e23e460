import csv
import json
import random

import numpy as np
import pytest
from helpers import tiny_checkpoint, tiny_spec
from saved_files import delimited, written
from servers import answer, serving

import lmkiln
from lmkiln.core import checkpoint, encoders
from lmkiln.evaluation.classification import calibration_error, fit_sharpness, probabilities

TOPICS = {"billing": "invoice refund charge", "delivery": "parcel courier late", "=other": "hello thanks weather"}
SHAPE = {"layers": 1, "width": 32, "heads": 2}


def tickets(path, count, seed):
    """One label in five is drawn at random, so that no model can be right more than 87% of the time."""
    draw, rows = random.Random(seed), []
    for number in range(count):
        topic = draw.choice(list(TOPICS))
        text = " ".join(
            [
                *draw.choices(TOPICS[topic].split(), k=2),
                *draw.choices(["the", "my", "is", "and", "it", "for", "to", "of"], k=5),
            ]
        )
        rows.append([number, text, topic if draw.random() < 0.8 else draw.choice(list(TOPICS))])
    return written(path, delimited([["ID", "Text", "Category"], *rows]))


@pytest.fixture(scope="module")
def router(tmp_path_factory):
    folder = tmp_path_factory.mktemp("router")
    lmkiln.train(tickets(folder / "a.csv", 3000, 0), folder / "model", steps=50, model=SHAPE)
    return folder / "model"


def test_labels_make_a_classifier_whose_probabilities_are_true(router, tmp_path):
    model = lmkiln.load(router)
    found = model.evaluate(tickets(tmp_path / "test.csv", 2000, 1))
    assert found["accuracy"] == pytest.approx(0.867, abs=0.025) and found["calibration_error"] < 0.05
    one, both = model.classify("the parcel is late"), model.classify(["my refund invoice", "the parcel is late"])
    assert (one.label, one.unsure, both[0].label, both[1]) == ("delivery", False, "billing", one)
    assert one.probabilities["delivery"] == one.probability and sum(one.probabilities.values()) == pytest.approx(1)
    with serving(router) as server:
        assert answer(server, "/v1/classify", {"input": ["the parcel is late"]})[1]["results"] == [vars(one)]


def test_the_sharpness_that_drew_the_labels_is_found():
    draw = np.random.default_rng(0)
    cosines = draw.uniform(0, 0.3, (4000, 5))
    truths = (probabilities(cosines, 25).cumsum(axis=1) < draw.random((4000, 1))).sum(axis=1)
    assert fit_sharpness(cosines, truths, 16) == pytest.approx(25, rel=0.06)
    assert calibration_error(np.array([[0.9, 0.1]] * 2 + [[0.4, 0.6]] * 2), np.array([0, 1, 1, 1])) == pytest.approx(
        0.4
    )


def test_predict_keeps_every_row_and_column(router, cli, tmp_path):
    path = written(tmp_path / "in.csv", "Ticket No;Text;prediction\n007;the parcel is late;old\n8;;\n9;hello thanks\n")
    assert cli("predict", router, path, "--out", tmp_path / "out.csv")[0] == 0
    header, *rows = csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert header == ["Ticket No", "Text", "prediction", "prediction 2", "probability 2", "unsure 2"]
    assert [row[:4] for row in rows] == [
        ["007", "the parcel is late", "old", "delivery"],
        ["8", "", "", ""],
        ["9", "hello thanks", "", "'=other"],
    ]
    lmkiln.load(router).predict(
        written(tmp_path / "in.jsonl", '{"text": "refund invoice", "Cost": [1.5]}'), tmp_path / "out.jsonl"
    )
    assert (
        json.loads((tmp_path / "out.jsonl").read_text()).items() >= {"prediction": "billing", "unsure": False}.items()
    )
    assert json.loads((tmp_path / "out.jsonl").read_text())["Cost"] == [1.5]


def test_a_pretrained_encoder_is_the_default_and_a_classifier_can_be_tuned_further(router, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint.write_folder(
        tmp_path / encoders.FAST_ENGLISH, tiny_checkpoint(tiny_spec(causal=False, distance_buckets=8))
    )
    data = tickets(tmp_path / "a.csv", 200, 0)
    assert lmkiln.train(data, "plain", steps=2).checkpoint.manifest.training["asked"]["base"] == "all-MiniLM-L6-v2"
    assert lmkiln.train(data, "plain", resume=True).spec.classes == 3
    two = written(tmp_path / "b.csv", "text,label\nthe parcel is late,slow\nmy refund,money\n")
    assert lmkiln.train(two, "again", base=router, steps=2).classify("a late parcel").label == "slow"
    with pytest.raises(lmkiln.UserError, match="is not a classifier"):
        lmkiln.train(data, "embedder", base=router, task="embed", steps=2).classify("hello")
    assert lmkiln.train(data, "writer", task="lm", steps=2).spec.causal
