import json

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
import torch
from helpers import random_model, tiny_spec
from pyarrow import parquet
from saved_files import delimited, written

import lmkiln
from lmkiln import UserError
from lmkiln.readers.layouts.kinds import kind_of
from lmkiln.readers.layouts.pairs import read_pairs
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.sources import Source
from lmkiln.training.vector_losses import ContrastiveLoss

TEXTS = [["A dog runs", "A dog is running"], ["A dog runs", "The oven is hot"]]


def pairs(path, **options):
    source = Source.find(path, ReadOptions.of(options))
    assert kind_of(source, for_encoder=True) == "pairs"
    return read_pairs(source)


def scores(path, **options):
    return [pair.score for pair in pairs(path, **options)]


def sheet(folder, header, labels, repeats=1):
    rows = [[*texts, label] for texts, label in zip(TEXTS, labels, strict=True)] * repeats
    return written(folder / "a.csv", delimited([header.split(), *rows]))


def test_numbered_entailment_is_asked_about_and_then_reads_as_the_words_do(fixtures):
    with pytest.raises(UserError, match="--label-values 0=entailment"):
        pairs(fixtures / "files/nli_int.csv")
    explained = pairs(fixtures / "files/nli_int.csv", label_values="0=entailment,1=neutral,2=contradiction")
    assert explained == pairs(fixtures / "files/nli_words.csv") and [pair.score for pair in explained[:2]] == [1, 0]


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        ("question1 question2 is_duplicate", [1, 0]),
        ("sentence_A sentence_B entailment_judgment", ["ENTAILMENT", "CONTRADICTION"]),
        ("text_a text_b label", ["TRUE", "FALSE"]),
        ("sentence1 sentence2 label", ["entailment", "not_entailment"]),
        ("query passage relevance", ["1", "0"]),
    ],
)
def test_usual_labels(header, labels, tmp_path):
    assert scores(sheet(tmp_path, header, labels)) == [1, 0]


@pytest.mark.parametrize(
    ("header", "labels", "message", "options"),
    [
        ("sentence1 sentence2 closeness", [1, 0], "--label-column 'closeness'", {"label_column": "closeness"}),
        ("sentence1 sentence2 label", [0, 2], "may be classes", {"label_values": "0=1,2=0"}),
        ("sentence1 sentence2 label", [0, 1], "less in common", {"label_values": "0=1,1=0"}),
        ("sentence1 sentence2 label", ["E", "C"], "no usual word", {"label_values": "e=same,c=different"}),
    ],
)
def test_labels_that_could_mean_something_else_are_asked_about(header, labels, message, options, tmp_path):
    with pytest.raises(UserError, match=message):
        pairs(path := sheet(tmp_path, header, labels, repeats=10))
    assert scores(path, **options) == [1, 0] * 10


def test_a_hub_data_set_names_its_own_classes(tmp_path, caplog):
    features = {"label": {"names": ["entailment", "neutral", "contradiction"], "_type": "ClassLabel"}}
    table = pa.table({"premise": ["a"] * 3, "hypothesis": ["b", "c", "d"], "label": [0, 2, -1]})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert scores(tmp_path / "a.parquet") == [1, 0] and "Left out 1 row with no 'label'" in caplog.text


def test_a_score_is_the_cells_number_whatever_its_format(tmp_path):
    book = openpyxl.Workbook()
    for row in [["sentence1", "sentence2", "score"], ["a", "b", 0.805], ["c", "d", 1250], ["e", "f", "0,5"]]:
        book.active.append(row)
    book.active["C2"].number_format, book.active["C3"].number_format = "0%", "#,##0"
    book.save(tmp_path / "a.xlsx")
    assert scores(tmp_path.glob("*.xlsx")) == [0.805, 1250, 0.5]


def test_negatives_in_columns_and_in_lists(tmp_path):
    columns = written(tmp_path / "a.csv", "anchor,positive,negative_1,negative_2\na,b,c,d\n")
    lists = written(tmp_path / "a.jsonl", json.dumps({"query": "a", "pos": ["b"], "neg": ["c", "d"]}))
    assert pairs(columns) == pairs(lists) == [("a", "b", None, ["c", "d"])]


def test_a_negative_is_one_more_rival_in_the_contrastive_loss():
    vectors = torch.nn.functional.normalize(torch.randn(5, 3, 8, generator=torch.Generator().manual_seed(0)), dim=-1)
    firsts, seconds, negatives = vectors.double().numpy().transpose(1, 0, 2)
    rivals, partners = np.exp(16 * firsts @ np.vstack([seconds, negatives]).T), np.exp(16 * (firsts * seconds).sum(1))
    expected = -(np.log(partners / rivals.sum(1)) + np.log(partners / rivals[:, :5].sum(0))).sum() / 2
    assert ContrastiveLoss(random_model(tiny_spec()), "mean", 3).joint_loss(vectors).item() == pytest.approx(
        expected, 1e-4
    )


def test_triplets_teach_what_only_their_negatives_show(tmp_path):
    """The negative shares the first text's topic, and the positive only its colour."""
    colours, topics = ["red", "blue", "green", "black"], [f"thing{n}" for n in range(40)]
    rows = [
        [f"{colour} {topic}", f"{colour} {topics[n - 7]}", f"{colours[at - 1]} {topic}"]
        for n, topic in enumerate(topics)
        for at, colour in enumerate(colours)
    ]
    path = written(tmp_path / "a.csv", delimited([["anchor", "positive", "negative"], *rows]))
    model = lmkiln.train(path, tmp_path / "model", steps=60, model={"layers": 1, "width": 32, "heads": 2})
    assert model.evaluate(path) == {"accuracy": pytest.approx(1, abs=0.05), "triplets": 160}


def test_long_parse_trees_beside_a_pair_do_not_stop_the_reading(tmp_path):
    row = {"sentence1": "A dog", "sentence2": "A pet", "gold_label": "entailment", "sentence1_parse": "(ROOT " * 60}
    assert pairs(written(tmp_path / "a.jsonl", json.dumps(row)))[0][:3] == ("A dog", "A pet", 1.0)
