"""Training on sheets: to answer, from scratch or from a model, and to embed."""

import json
import random
import shutil
import signal

import numpy as np
import pytest
from helpers import english
from huggingface_hub import ModelCard
from saved_files import delimited, written

import lmkiln
from lmkiln.core import checkpoint
from lmkiln.training.step import StepRunner

SHAPE = {"layers": 2, "width": 64, "heads": 2}
PAIRS = {"Bệnh viện ở đâu?": "Ở phố Huế.", "What is the code?": "007", "Tem café?": "Sim, há.", "Say yes.": "yes"}


@pytest.fixture
def sheet(tmp_path):
    return written(tmp_path / "faq.csv", delimited([["Question", "Answer"], *PAIRS.items()]))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    written(folder / "text.txt", english(60_000))
    lmkiln.train(folder / "text.txt", folder / "model", steps=60, model=SHAPE | {"context": 128})
    return folder / "model"


def result(model):
    return model.checkpoint.manifest.training["result"]


def test_a_small_sheet_is_learnt_as_people_type_it_and_every_reply_ends(sheet, tmp_path):
    model = lmkiln.train(sheet, tmp_path / "model", steps=150, model=SHAPE)
    assert (result(model)["recalled"], result(model)["stored_answers"]) == (4, 4)
    earlier = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    for question, answer in PAIRS.items() | {"benh vien o dau": "Ở phố Huế.", "what is the code": "007"}.items():
        reply = model.chat([*earlier, {"role": "user", "content": question}])
        assert (reply.text, reply.finish_reason) == (answer, "stop")
    assert model.evaluate(sheet)["perplexity"] < 1.05
    early = lmkiln.train(sheet, tmp_path / "early", steps=1, model=SHAPE)
    assert (
        result(early)["recalled"] == sum(early.chat(question).text == answer for question, answer in PAIRS.items()) < 4
    )


@pytest.mark.parametrize("lora", [None, 8])
def test_a_model_is_tuned_in_full_or_with_adapters_that_are_merged(base, sheet, lora, tmp_path):
    model = lmkiln.train(sheet, tmp_path / "model", base=base, lora=lora, steps=200, train={"lr": 0.01} if lora else {})
    assert [model.chat(question).text for question in PAIRS] == list(PAIRS.values())
    before = lmkiln.load(base).checkpoint.weights
    changes = {name: model.checkpoint.weights[name] - before[name] for name in before}
    rank = np.linalg.matrix_rank(changes["layers.0.mlp.up.weight"], tol=1e-4)
    assert (rank == 8 and not changes["norm.weight"].any()) if lora else rank > 32


def test_a_large_sheet_holds_rows_out_and_resumes_to_the_same_weights(base, tmp_path, monkeypatch):
    rows = [{"prompt": f"Repeat {number}", "completion": f"It is {number}"} for number in range(1200)]
    data, options = (
        written(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows))),
        {"base": base, "lora": 4, "steps": 30},
    )
    whole, find = lmkiln.train(data, tmp_path / "whole", **options), StepRunner.find_gradients
    assert result(whole)["val_loss"] < result(whole)["first_val_loss"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            StepRunner,
            "find_gradients",
            lambda self, batch, step: (step == 16 and signal.raise_signal(signal.SIGINT), find(self, batch, step))[1],
        )
        lmkiln.train(data, tmp_path / "halves", **options)
    halves = lmkiln.train(data, tmp_path / "halves", resume=True, **options)
    assert all(
        np.array_equal(weight, halves.checkpoint.weights[name]) for name, weight in whole.checkpoint.weights.items()
    )


def test_rows_that_do_not_fit_are_counted_and_never_give_a_false_loss(tmp_path, caplog):
    digits, shape = "1234567890" * 4, SHAPE | {"context": 32}
    with pytest.raises(lmkiln.UserError, match="No row has an answer that starts within 32 tokens"):
        lmkiln.train(
            written(tmp_path / "a.csv", f"question,answer\n{digits},12\n"), tmp_path / "none", steps=3, model=shape
        )
    data = written(tmp_path / "b.csv", f"question,answer\n{digits},12\n1,{digits}\n2,3\n")
    model = lmkiln.train(data, tmp_path / "model", steps=3, model=shape)
    assert "1 of 3 rows were left out" in caplog.text and "1 of 3 rows were cut" in caplog.text
    losses = [json.loads(line)["loss"] for line in (tmp_path / "model" / "metrics.jsonl").read_text().splitlines()]
    assert all(0 < loss < 10 for loss in losses) and result(model)["stored_answers"] == 3


def test_what_cannot_change_in_a_trained_model_is_refused(base, sheet, tmp_path):
    for options, message in [
        ({"model": {"width": 32}}, r"model\.width is that of"),
        ({"preset": "gpt2"}, "Leave out --preset"),
    ]:
        with pytest.raises(lmkiln.UserError, match=message):
            lmkiln.train(sheet, tmp_path / "model", base=base, steps=1, **options)


TOPICS = [topic.split() for topic in ("cat kitten purr", "rain storm cloud", "bread flour oven", "ship sail harbour")]


def sentence(topic, random_):
    return " ".join(
        random_.sample([random_.choice(TOPICS[topic]), *random_.choices(["the", "my", "old", "new", "very"], k=3)], 4)
    )


@pytest.mark.parametrize("kind", ["labels", "pairs", "scores", "from a model"])
def test_embedding_learns_that_other_words_mean_the_same(kind, base, tmp_path):
    random_ = random.Random(0)
    topics = [(random_.randrange(4), random_.randrange(4)) for _ in range(400)]
    rows = {
        "pairs": [["anchor", "positive"], *([sentence(a, random_), sentence(a, random_)] for a, _ in topics)],
        "scores": [
            ["sentence1", "sentence2", "score"],
            *([sentence(a, random_), sentence(b, random_), 5 * (a == b)] for a, b in topics),
        ],
    }.get(kind, [["text", "category"], *([sentence(a, random_), f"topic {a}"] for a, _ in topics)])
    start = {"base": base, "model": {"causal": False}} if kind == "from a model" else {"model": SHAPE}
    model = lmkiln.train(
        written(tmp_path / "a.csv", delimited(rows)), tmp_path / "model", task="embed", steps=120, **start
    )
    vectors = model.embed([f"the old {word} my" for words in TOPICS for word in words], normalize=True)
    nearest = np.argsort(-(vectors @ vectors.T), axis=1)[:, :3]
    assert (nearest // 3 == np.arange(12)[:, None] // 3).all()
    scored = [
        ["sentence1", "sentence2", "score"],
        *([sentence(a, random_), sentence(b, random_), int(a == b)] for a, b in topics),
    ]
    assert model.evaluate(written(tmp_path / "b.csv", delimited(scored)))["spearman"] > 0.7


def test_only_as_many_rows_are_prepared_as_the_budget_can_read(tmp_path, caplog):
    words = english(200_000).split()
    rows = [[" ".join(words[at : at + 20]), " ".join(words[at + 20 : at + 80])] for at in range(20_000)]
    sheet = written(tmp_path / "a.csv", delimited([["question", "answer"], *rows]))
    caplog.set_level("INFO")
    model = lmkiln.train(sheet, tmp_path / "model", steps=2, model={"layers": 1, "width": 64, "vocab_size": 400})
    assert "from an even 1/4 of it" in caplog.text and model.checkpoint.manifest.training["data"]["share"] == 0.25


def test_in_packed_conversations_only_the_assistants_tokens_are_targets(tmp_path, monkeypatch):
    batches, find = [], StepRunner.find_gradients
    monkeypatch.setattr(StepRunner, "find_gradients", lambda *given: (batches.append(given[1]), find(*given))[1])
    sheet = written(tmp_path / "a.csv", "question,answer\nyes,yes\nyes yes,yes\n")
    model = lmkiln.train(sheet, tmp_path / "model", steps=1, model=SHAPE)
    for targets, counted in zip(batches[0].fields["targets"], batches[0].counted, strict=True):
        assert model.tokenizer.decode(targets[counted].tolist(), special=True) == "yes<|im_end|>" * 2


def conversations(path, rows, system=None):
    opening = [{"role": "system", "content": system}] if system else []
    chats = (
        [*opening, {"role": "user", "content": asked}, {"role": "assistant", "content": told}] for asked, told in rows
    )
    return written(path, "\n".join(json.dumps({"messages": chat}) for chat in chats))


@pytest.mark.parametrize("tuned", [False, True])
def test_single_questions_under_a_system_prompt_are_answered_anywhere_in_a_chat(tuned, base, tmp_path):
    data = conversations(tmp_path / "a.jsonl", PAIRS.items(), system='You are the "shop" bot.\nBe kind.')
    model = lmkiln.train(data, tmp_path / "model", steps=200, **{"base": base} if tuned else {"model": SHAPE})
    for history in ([], [{"role": "system", "content": 'You are the "shop" bot.\nBe kind.'}]):
        for question, answer in PAIRS.items():
            history += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
            assert model.chat(history[:-1]).text == answer
    assert model.chat(history[:-1]).messages_dropped == 6


def test_a_run_resumes_only_on_the_base_that_it_began_with(base, sheet, tmp_path, monkeypatch):
    first, other, moved = (shutil.copytree(base, tmp_path / name) for name in ("a/model", "b/model", "renamed"))
    weights = dict(lmkiln.load(base).checkpoint.weights)
    checkpoint.write_tensors(other / "model.safetensors", weights | {"norm.weight": weights["norm.weight"] + 1})
    options, find = {"lora": 4, "steps": 6}, StepRunner.find_gradients
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            StepRunner, "find_gradients", lambda *given: (signal.raise_signal(signal.SIGINT), find(*given))[1]
        )
        lmkiln.train(sheet, tmp_path / "tuned", base=first, **options)
    with pytest.raises(lmkiln.UserError, match="began with another --from"):
        lmkiln.train(sheet, tmp_path / "tuned", base=other, resume=True, **options)
    assert result(lmkiln.train(sheet, tmp_path / "tuned", base=moved, resume=True, **options))["steps"] == 6


@pytest.mark.parametrize("task", ["embed", "lm"])
def test_tuning_that_only_does_harm_leaves_the_bases_weights(task, base, tmp_path, caplog):
    random_ = random.Random(0)
    rows = [["text", "category"], *([sentence(row % 4, random_), f"topic {row % 4}"] for row in range(400))]
    data = written(tmp_path / "a.csv", delimited(rows)) if task == "embed" else base.parent / "text.txt"
    if task == "embed":
        lmkiln.train(data, base := tmp_path / "base", task=task, steps=60, model=SHAPE)
    harmful = {"lr": 0.3, "adam_lr": 0.3, "warmup_steps": 0, "weight_decay": 3, "cooldown": 0}
    tuned = lmkiln.train(data, tmp_path / "tuned", task=task, base=base, steps=4, train=harmful).checkpoint.weights
    assert all(np.array_equal(weight, tuned[name]) for name, weight in lmkiln.load(base).checkpoint.weights.items())
    assert "the base's weights are kept" in caplog.text


def test_a_trained_encoder_is_not_taught_that_all_other_classes_are_equally_far(base, tmp_path):
    rows = [["text", "category"], *([sentence(row % 4, random.Random(row)), row % 4] for row in range(80))]
    model = lmkiln.train(
        written(tmp_path / "a.csv", delimited(rows)), tmp_path / "model", task="embed", base=base, steps=30
    )
    assert model.checkpoint.manifest.training["settings"]["label_smoothing"] == 0
    assert result(model)["val_accuracy"] >= result(model)["first_val_accuracy"]


@pytest.mark.parametrize(
    ("answer", "temperature"),
    [
        (lambda words, row: json.dumps({"intent": words[row], "slots": words[row : row + 5]}), 0),
        (lambda words, row: f"This belongs to the department number {row % 7}, on the ground floor.", 0),
        (lambda words, row: " ".join(words[3 * row + 5000 :][:12]), 0.8),
    ],
    ids=["json", "labels", "prose"],
)
def test_answers_with_one_right_form_are_decoded_greedily(answer, temperature, base, tmp_path):
    words = english(200_000).split()
    data = conversations(tmp_path / "a.jsonl", [(f"Row {row}?", answer(words, row)) for row in range(1100)])
    assert (
        lmkiln.train(data, tmp_path / "model", base=base, steps=2).checkpoint.manifest.sampling.temperature
        == temperature
    )


@pytest.mark.parametrize("tuned", [False, True])
def test_no_row_that_fits_the_context_is_cut_and_the_epochs_are_counted_truly(tuned, base, tmp_path, monkeypatch):
    rows = [(f"Say {row}", str(row)) for row in range(1500)] + [("Say a lot", "1234567890" * 30)]
    batches, find = [], StepRunner.find_gradients
    monkeypatch.setattr(StepRunner, "find_gradients", lambda *given: (batches.append(given[1]), find(*given))[1])
    start = {"base": base, "model": {"context": 512}} if tuned else {"model": SHAPE}
    data, held_out = conversations(tmp_path / "a.jsonl", rows), conversations(tmp_path / "b.jsonl", rows[:3])
    model = lmkiln.train(data, tmp_path / "model", val=held_out, steps=60, **start)
    learnt = "".join(
        model.tokenizer.decode(each.fields["targets"][each.counted].tolist(), special=True) for each in batches
    )
    assert "1234567890" * 30 + "<|im_end|>" in learnt
    assert result(model)["epochs"] == pytest.approx(learnt.count("<|im_end|>") / len(rows), rel=0.03)
    assert np.median([each.tokens.shape[1] for each in batches]) == 128


def test_a_model_names_its_base_its_licence_and_every_run_but_no_data_file(base, tmp_path):
    lmkiln.export(base, pretrained := tmp_path / "Tiny-Base", format="hf")
    (pretrained / "README.md").write_text("---\nlanguage: en\nlicense: apache-2.0\n---\n# Tiny\n")
    secret = written(tmp_path / "layoffs-2027.csv", delimited([["Question", "Answer"], *PAIRS.items()]))
    lmkiln.train(secret, tmp_path / "first", base=pretrained, steps=7)
    lmkiln.export(tmp_path / "first", tmp_path / "between", format="hf")
    lmkiln.train(secret, tmp_path / "second", base=tmp_path / "between", lora=4, steps=9)
    lmkiln.export(tmp_path / "second", tmp_path / "hf", format="hf")
    lmkiln.export(tmp_path / "second", tmp_path / "model.gguf", format="gguf")
    for path in [*(tmp_path / "second").iterdir(), *(tmp_path / "hf").iterdir(), tmp_path / "model.gguf"]:
        assert b"layoffs" not in path.read_bytes() and str(tmp_path).encode() not in path.read_bytes()
    card = ModelCard.load(tmp_path / "hf" / "README.md")
    assert card.data.license == "apache-2.0"
    for text in (card.text, (tmp_path / "model.gguf").read_bytes().decode(errors="ignore")):
        assert all(fact in text for fact in ("Tiny-Base", "apache-2.0", "in 7 steps", "in 9 steps", "LoRA of rank 4"))


def test_an_encoder_that_cannot_be_checked_stays_halfway_to_its_base(base, tmp_path):
    rows = [["question", "answer"], *([sentence(row, random.Random(row)), f"Answer {row}"] for row in range(4))]
    sheet, start = written(tmp_path / "a.csv", delimited(rows)), lmkiln.load(base).checkpoint.weights
    saved, last = (
        lmkiln.train(sheet, tmp_path / name, task="embed", base=base, steps=10, train=train).checkpoint.weights
        for name, train in (("default", {}), ("last", {"keep": "last"}))
    )
    assert not np.allclose(last["layers.0.mlp.up.weight"], start["layers.0.mlp.up.weight"], atol=1e-4)
    for name, weight in start.items():
        np.testing.assert_allclose(saved[name], (weight + last[name]) / 2, atol=1e-6)
