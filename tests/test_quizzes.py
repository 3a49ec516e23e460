"""`eval` on multiple-choice and last-word files, against the harness on transformers."""

import csv
import json
import random
from pathlib import Path

import numpy as np
import pytest
from helpers import english, optional, tiny_model
from saved_files import delimited, written
from scipy.special import log_softmax
from scipy.stats import sem

import lmkiln
from lmkiln import UserError
from lmkiln.engine.scoring import score_choices
from lmkiln.readers.layouts.quizzes import quiz_kind, read_quizzes
from lmkiln.readers.sources import Source

WORDS = [word for word in english(20_000).split() if word.isalpha()]


def phrase(chance, most):
    return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))


def jsonl(path, rows):
    return written(path, "\n".join(map(json.dumps, rows)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    lmkiln.export(tiny_model("gpt2", context=128), folder := tmp_path_factory.mktemp("quizzed") / "model", format="hf")
    return folder


def harness(folder, rows, name):
    """With its own task of that name, on these rows."""
    lm_eval, data = optional("lm_eval"), optional("datasets").Dataset.from_list(rows)
    file = next(Path(lm_eval.__path__[0], "tasks", name.partition("_")[0]).glob(f"{name}.yaml"))
    config = {
        key: value for key, value in optional("lm_eval.tasks._yaml_loader").load_yaml(file).items() if key != "tag"
    }
    config["custom_dataset"] = lambda **_: dict.fromkeys(("train", "validation", "test"), data)
    model = optional("lm_eval.api.registry").get_model("hf")(pretrained=str(folder), device="cpu", batch_size=16)
    task = optional("lm_eval.api.task").ConfigurableTask(config=config)
    return lm_eval.evaluate(model, {name: task}, bootstrap_iters=0)["results"][name]


def test_hellaswag_as_it_is_published(folder, tmp_path):
    chance = random.Random(0)
    rows = [
        {"activity_label": "Roofing", "ctx_a": f"[header] {phrase(chance, 60)} [title] So.", "ctx_b": phrase(chance, 2)}
        | {"endings": [f"{phrase(chance, 3)} [step] now" for _ in range(4)], "label": str(chance.randrange(4))}
        for _ in range(60)
    ]
    ours = lmkiln.load(folder, precision="f32").evaluate(jsonl(tmp_path / "a.jsonl", rows), out=tmp_path / "rows.csv")
    theirs = harness(folder, rows, "hellaswag")
    expected = [theirs[f"{name},none"] for name in ("acc", "acc_norm")]
    assert [ours[name] for name in ("accuracy", "accuracy_normalised")] == pytest.approx(expected)
    graded = list(csv.DictReader((tmp_path / "rows.csv").open(encoding="utf-8-sig")))
    assert np.mean([row["correct"] == "TRUE" for row in graded]) == ours["accuracy"]
    assert sem([row["correct"] == "TRUE" for row in graded]) == pytest.approx(ours["standard_error"])


def test_lambada_by_its_last_words_unless_told_otherwise(folder, tmp_path, cli):
    chance = random.Random(1)
    rows = [{"text": f"{word} {phrase(chance, 20)}. And then {word}"} for word in WORDS[:40]]
    file = jsonl(tmp_path / "passages.jsonl", rows)
    ours, theirs = json.loads(cli("eval", folder, file, "--json")[1]), harness(folder, rows, "lambada_openai")
    assert (ours["accuracy"], ours["perplexity"]) == pytest.approx(
        (theirs["acc,none"], theirs["perplexity,none"]), rel=1e-3
    )
    assert "bits per byte" in cli("eval", folder, file, "--task", "lm")[1]
    chunks = [{"text": " ".join(english(9000).split()[at : at + 12])} for at in range(0, 1200, 12)]
    assert quiz_kind(Source.find(jsonl(tmp_path / "chunks.jsonl", chunks))) is None


def test_a_last_word_is_right_when_greedy_decoding_writes_it(tmp_path):
    written(tmp_path / "text.txt", "so the fox sees a dog and one owl eats my bat " * 300)
    model = lmkiln.train(tmp_path / "text.txt", tmp_path / "model", steps=60, model={"layers": 1}, train={"noise": 0})
    assert model.generate("so the fox sees a", max_tokens=8, temperature=0).text.startswith(" dog and")
    written(tmp_path / "a.txt", "so the fox sees a dog\nso the fox sees a bat\nso the fox sees a dog and\n")
    assert model.evaluate(tmp_path / "a.txt", task="last-word")["accuracy"] == 2 / 3


@pytest.mark.parametrize("settings", [{}, {"mixers": "window+conv+deltanet", "window": 4}])
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_endings_that_share_their_start_score_as_whole_texts_do(backend, settings):
    model, chance = tiny_model(context=40, **settings), np.random.default_rng(0)
    model = lmkiln.Model(model.checkpoint, model.runtime.choose(model.spec, "f32", "cpu", 2, backend))
    questions = [
        (chance.integers(200, size=length).tolist(), [chance.integers(200, size=size).tolist() for size in (1, 7, 3)])
        for length in (1, 2, 30, 9, 50, 12)
    ]
    for (start, endings), scores in zip(questions, score_choices(model.scheduler, questions, 40), strict=True):
        for ending, own in zip(endings, scores, strict=True):
            logits = model.logits((start + ending)[-41:-1])[-len(ending) :]
            np.testing.assert_allclose(own.logprobs, log_softmax(logits, -1)[range(len(ending)), ending], atol=1e-3)


ASKED = [("Two and two?", ["four", "five", "six"], 0), ("The sky is?", ["red", "low", "blue"], 2)]


@pytest.mark.parametrize(
    "content",
    [
        [{"question": q, "choices": {"text": c, "label": list("ABC")}, "answerKey": "ABC"[k]} for q, c, k in ASKED],
        [{"question": q, "choices": c, "answer": k} for q, c, k in ASKED],
        [{"question": q, "options": c, "answer": k + 1} for q, c, k in ASKED],
        [{"goal": q, "sol1": c[0], "sol2": c[1], "sol3": c[2], "label": k} for q, c, k in ASKED],
        delimited([["Question", "A", "B", "C", "D", "Answer"], *([q, *c, "", "abc"[k]] for q, c, k in ASKED)]),
        delimited([["question", "Option 1", "Option 2", "Option 3", "correct"], *([q, *c, c[k]] for q, c, k in ASKED)]),
        delimited([["question", "choices", "answer"], *([q, str(c), k] for q, c, k in ASKED)]),
    ],
)
def test_the_usual_layouts_read_alike(content, tmp_path):
    file = (
        written(tmp_path / "a.csv", content) if not isinstance(content, list) else jsonl(tmp_path / "a.jsonl", content)
    )
    assert quiz_kind(Source.find(file)) == "choices"
    assert [each[:3] for each in read_quizzes(Source.find(file))] == [
        (f"Question: {q}\nAnswer:", c, k) for q, c, k in ASKED
    ]


@pytest.mark.parametrize(
    ("keys", "message"), [("11", "from 0 or numbers from 1"), ("03", "row 3.*rows before it"), ("0x", "row 3.*'x'")]
)
def test_keys_that_name_no_choice_or_two_are_refused(keys, message, tmp_path):
    rows = [[question, *choices, key] for (question, choices, _), key in zip(ASKED, keys, strict=True)]
    file = written(tmp_path / "a.csv", delimited([["question", "option1", "option2", "option3", "answer"], *rows]))
    with pytest.raises(UserError, match=message):
        read_quizzes(Source.find(file))
