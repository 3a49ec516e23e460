"""Sheets whose answers are JSON: their schema, extractors, models that write within it, and their measures."""

import csv
import itertools
import json
import random

import jsonschema
import numpy as np
import pytest
from helpers import tiny_tokenizer
from saved_files import delimited, written
from servers import answer, serving

import lmkiln
from lmkiln import UserError
from lmkiln.core.answers import Fields, SpanField
from lmkiln.core.chat import Conversation
from lmkiln.core.spans import occurrences
from lmkiln.engine.constraints import GrammarCompiler
from lmkiln.engine.grammars.lark import Rules
from lmkiln.engine.grammars.learnt import LearntRules, fits
from lmkiln.engine.span_search import SpanSearch, _spans
from lmkiln.evaluation import prediction
from lmkiln.evaluation.fields import Outcome, measure_answers
from lmkiln.training.data.answers import infer_answers

SMALL = {"layers": 2, "width": 64}


def order(choose):
    def name():
        return "".join(choose.choice(["ka", "lo", "mi", "ré", "tu", "zen"]) for _ in range(3))

    who, count, rushed = f"{name().title()} {name().title()}", choose.randrange(1, 500), choose.random() < 0.5
    things, city = [name() for _ in range(choose.randrange(3))], choose.choice([None, "北京", "上海市", "广州"])
    text = f"{'Hurry: ' * rushed}send {count} boxes{''.join(f' with {each}' for each in things)} to {who}"
    fields = {"rushed": rushed, "count": count, "things": things, "to": {"name": who, "city": city}}
    return text + (f" 在{city}那里" if city else ""), fields


def orders(count, seed=0):
    choose = random.Random(seed)
    return [order(choose) for _ in range(count)]


def sheet_of(path, rows):
    return written(path, "\n".join(json.dumps({"input": text, "output": fields}) for text, fields in rows))


def conversations(rows):
    return [
        Conversation([{"role": "user", "content": text}, {"role": "assistant", "content": json.dumps(fields)}])
        for text, fields in rows
    ]


@pytest.fixture(scope="module")
def extractor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extractor")
    lmkiln.train(sheet_of(folder / "orders.jsonl", orders(600)), folder / "model", steps=250, model=SMALL)
    return folder / "model"


def test_a_span_starts_and_ends_between_units():
    assert occurrences("art", "cart art's arts 5art") == [5, 17]
    assert occurrences("北京", "在北京那里") == [1] and occurrences("कि", "किताब") == occurrences("1", "12") == []


def test_the_schema_that_is_inferred_takes_the_answers_and_no_stranger():
    rows = orders(300)
    schema = infer_answers(conversations(rows), exact=True).json_schema
    for _, fields in rows:
        jsonschema.validate(fields, schema)
    for wrong in ({"count": "3"}, {"extra": 1}, {"to": {}}, {"rushed": None}):
        assert not jsonschema.Draft202012Validator(schema).is_valid(rows[0][1] | wrong)
    assert schema["properties"]["count"]["x-span"] and "x-span" not in schema["properties"]["rushed"]


def test_a_few_answers_that_are_not_json_are_named_and_leave_the_model_free(caplog):
    rows = conversations(orders(30))
    rows[7].messages[1]["content"] = "I cannot say."
    assert infer_answers(rows, exact=True) is None and "I cannot say." in caplog.text


def test_an_extractor_fills_in_the_fields_of_texts_that_it_has_not_seen(extractor, tmp_path):
    model, rows = lmkiln.load(extractor), orders(100, seed=1)
    replies = model.chat([text for text, _ in rows])
    right = sum(reply.parsed == fields for reply, (_, fields) in zip(replies, rows, strict=True))
    assert right >= 95 and model.checkpoint.manifest.extracts
    assert model.evaluate(sheet_of(tmp_path / "test.jsonl", rows))["exact_match"] == pytest.approx(right / 100)
    assert "".join(model.chat(rows[0][0], stream=True)) == replies[0].text == model.generate(rows[0][0]).text
    assert model.checkpoint.manifest.training["result"]["val_exact_match"] > 0.9
    for odd in ("7", "nothing 3 here", "with 9 " * 2000 + rows[0][0]):
        jsonschema.validate(model.chat(odd).parsed, model.schema)
    with pytest.raises(UserError, match="--task lm"):
        model.chat("a", regex="a")


def test_an_extractor_is_served_as_a_chat(extractor):
    text, fields = orders(1, seed=2)[0]
    body = {"messages": [{"role": "user", "content": text}], "response_format": {"type": "json_object"}}
    with serving(extractor) as server:
        assert json.loads(answer(server, "/v1/chat/completions", body)[1]["choices"][0]["message"]["content"]) == fields


def test_lists_of_entities_and_of_labels(tmp_path):
    def labelled(text, fields):
        entities = [{"text": each, "type": "thing"} for each in fields["things"]]
        tags = ["rushed"] * fields["rushed"] + ["abroad"] * bool(fields["to"]["city"])
        return text, {"entities": [*entities, {"text": fields["to"]["name"], "type": "person"}], "tags": tags}

    rows = [labelled(*row) for row in orders(400)]
    model = lmkiln.train(sheet_of(tmp_path / "a.jsonl", rows[:350]), tmp_path / "model", steps=200, model=SMALL)
    assert (
        model.checkpoint.manifest.extracts and model.evaluate(sheet_of(tmp_path / "b.jsonl", rows[350:]))["f1"] > 0.95
    )


def test_the_search_finds_the_best_tags_that_give_each_field_once():
    search = SpanSearch(Fields([SpanField(("a",), ("string",)), SpanField(("b",), ("string",), True)], []), [])
    allowed = {}
    for tags in itertools.product(range(9), repeat=4):
        if (spans := _spans(tags)) is not None and sum(span.field == 0 for span in spans) <= 1:
            allowed[tags] = spans
    for scores in np.random.default_rng(0).standard_normal((100, 4, 9)):
        best = max(allowed, key=lambda tags: scores[range(4), tags].sum())
        assert search.best(scores, lambda span: True) == allowed[best]


def test_a_model_that_writes_keeps_to_its_schema_and_its_spans(tmp_path):
    def shuffled(number, text, fields):
        return text, dict(sorted(fields.items(), reverse=number % 2 == 0)) | {"note": f"Order {number}"}

    rows = [shuffled(number, *row) for number, row in enumerate(orders(250))]
    model = lmkiln.train(sheet_of(tmp_path / "a.jsonl", rows), tmp_path / "model", steps=60, model=SMALL)
    assert model.spec.causal and model.checkpoint.manifest.sampling.temperature == 0
    texts = [text.replace(" to ", ' to "Zoë\\ ') for text, _ in orders(40, seed=3)]
    finished = [pair for pair in zip(texts, model.chat(texts, temperature=1, seed=0), strict=True) if pair[1].parsed]
    assert len(finished) > 20
    for text, reply in finished:
        jsonschema.validate(fields := reply.parsed, model.schema)
        assert all(occurrences(str(span), text) for span in (fields["count"], fields["to"]["name"], *fields["things"]))
    known = [text for text, _ in rows[:40]]
    assert [reply.text for reply in model.chat(known)] == ["".join(model.chat(text, stream=True)) for text in known]
    assert model.chat(texts[0], schema=False).parsed is None
    lmkiln.export(model, tmp_path / "hf", format="hf")
    assert lmkiln.load(tmp_path / "hf").chat(texts[0]).text == model.chat(texts[0]).text


def test_the_quick_check_agrees_with_the_grammar():
    (text, fields), tokenizer = (rows := orders(300))[5], tiny_tokenizer()
    answers, rules = infer_answers(conversations(rows), exact=True), Rules({})
    grammar = rules.grammar(LearntRules(rules, answers, text).value(answers.json_schema))
    compiler, verdicts = GrammarCompiler(tokenizer, tokenizer.size), []
    changes = [
        {},
        {"things": ["boxes"]},
        {"things": ["box"]},
        {"things": [""]},
        {"things": ["boxes "]},
        {"count": 9999},
    ]
    for value in [
        *(fields | each for each in [*changes, {"rushed": 1}, {"more": 1}]),
        dict(reversed(fields.items())),
        {},
    ]:
        constraint, reply = compiler.constraint(grammar), json.dumps(value, ensure_ascii=False)
        verdicts.append(all(map(constraint.accept, tokenizer.encode(reply))) and constraint.exhausted())
        assert fits(answers, reply, text) == verdicts[-1], reply
    assert verdicts == [True, True] + [False] * 8


def test_the_measures_by_hand():
    scores = measure_answers(
        [
            Outcome("same", '{"kind": "a", "n": 2, "to": ["x", "y"]}', '{"to":["x","y"],"n":2.0,"kind":"a"}'),
            Outcome("near", '{"kind": "a", "to": ["x"]}', '{"kind": "b", "to": ["x", "z"]}'),
            Outcome("broken", '{"kind": "a"}', '{"kind": '),
        ]
    )
    fields = {each["field"]: each for each in scores["fields"]}
    assert [scores[name] for name in ("exact_match", "valid_json", "f1")] == pytest.approx([1 / 3, 2 / 3, 10 / 14])
    assert fields["kind"]["accuracy"] == pytest.approx(1 / 3)
    assert (fields["to[]"]["precision"], fields["to[]"]["recall"]) == (3 / 4, 1)
    assert [row["question"] for row in scores["worst"]] == ["near", "broken"]


def test_predict_goes_on_after_an_interruption_and_its_file_can_be_learnt_from(extractor, tmp_path, monkeypatch, cli):
    rows, model, asked = orders(50, seed=4), lmkiln.load(extractor), []
    data = written(tmp_path / "in.csv", delimited([["id", "text"], *enumerate(text for text, _ in rows), [50, ""]]))
    answers = prediction._answers

    def interrupted(model, some, *rest):
        asked.append(len(some))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return answers(model, some, *rest)

    monkeypatch.setattr(prediction, "batch_size", lambda model: 20)
    monkeypatch.setattr(prediction, "_answers", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.predict(data, out := tmp_path / "out.csv")
    with (tmp_path / "out.csv.progress").open("a") as file:
        file.write('[{"predic')
    with pytest.raises(UserError, match="other options"):
        model.predict(data, out, max_tokens=9)
    assert cli("predict", extractor, data, "--out", out)[0] == 0
    assert asked == [20, 20, 11, 11] and sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]
    saved = list(csv.DictReader(out.read_text("utf-8-sig").splitlines()))
    assert [row["prediction"] for row in saved] == [reply.text for reply in model.chat([text for text, _ in rows])] + [
        ""
    ]
    assert saved[0]["prediction.count"] == str(rows[0][1]["count"])
    assert lmkiln.describe_data(out)["schema"]["required"] == list(rows[0][1])


def test_predict_asks_as_training_would_and_keeps_unfinished_replies_apart(babbler, tmp_path, caplog):
    rows = [{"instruction": "The fox", "input": "sees 3", "system": "Be"}, {"instruction": "The dog"}]
    data, model = written(tmp_path / "in.jsonl", "\n".join(map(json.dumps, rows))), lmkiln.load(babbler)
    model.predict(data, tmp_path / "a.jsonl", system="Now", regex="[a-z]{9}")
    chat = [{"role": "system", "content": "Now\n\nBe"}, {"role": "user", "content": "The fox\n\nsees 3"}]
    expected = rows[0] | {"prediction": model.chat(chat, regex="[a-z]{9}", temperature=0).text}
    assert json.loads((tmp_path / "a.jsonl").read_text().splitlines()[0]) == expected
    model.predict(data, tmp_path / "b.jsonl", regex="[a-z]{90}", max_tokens=2)
    cut = json.loads((tmp_path / "b.jsonl").read_text().splitlines()[0])
    assert cut["prediction"] is None and cut["unfinished"] and "2 of 2 replies ran out" in caplog.text
