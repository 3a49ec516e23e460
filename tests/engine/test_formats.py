"""Replies that are held to a schema, a regular expression or choices. jsonschema and re are the judges."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from helpers import chat_tokenizer, tiny_checkpoint, tiny_model, tiny_spec

from lmkiln import Model, UserError
from lmkiln.core import checkpoint
from lmkiln.engine.runtime import Runtime

WORD, DIGIT = {"type": "string", "maxLength": 4}, {"type": "integer", "minimum": 0, "maximum": 9}
PAIR = {"type": "object", "properties": {"a": DIGIT, "b": DIGIT}, "additionalProperties": False}
PERSON = {"type": "object", "properties": {"full name of the person": WORD, "age": DIGIT}}
PERSON["required"] = list(PERSON["properties"])
WILD = {"temperature": 3, "top_k": 0, "max_tokens": 200}


@pytest.fixture(scope="module")
def model():
    spec = tiny_spec(context=256)
    return Model(tiny_checkpoint(spec, chat_tokenizer()), Runtime.choose(spec, "int8", "cpu", 2))


@pytest.mark.parametrize(
    "schema",
    [
        PERSON,
        {"enum": ["<|im_end|>", "cafe\u0301", "你好", None]},
        {"type": "string", "format": "colour", "maxLength": 3},
        PAIR | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"oneOf": [PAIR, {"properties": {"c": DIGIT}, "additionalProperties": False}]},
        PAIR | {"not": {"required": ["a", "b"]}},
        PAIR | {"dependentRequired": {"a": ["b"]}},
        {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 1},
        {"type": "object", "propertyNames": {"enum": ["x", "y"]}, "additionalProperties": DIGIT},
        {"type": "object", "properties": {"next": {"$ref": "#"}, "n": DIGIT}},
    ],
    ids=json.dumps,
)
def test_every_finished_reply_fits_its_schema(model, schema):
    replies = [model.generate("The", schema=schema, seed=seed, **WILD) for seed in range(40)]
    finished = [reply for reply in replies if reply.finish_reason == "stop"]
    assert len(finished) > 30 and len({reply.text for reply in finished}) > 2
    for reply in finished:
        assert reply.parsed == json.loads(reply.text)
        jsonschema.validate(reply.parsed, schema)


def test_a_class_a_pattern_and_choices(model):
    class Ticket(pydantic.BaseModel):
        urgent: bool
        tags: set[Literal["a", "b"]] = pydantic.Field(max_length=2)

    assert isinstance(model.chat("Hi", schema=Ticket, seed=0).parsed, Ticket)
    pattern, choices = r"^\d{2}/[a-cé]+(x|\.)$", ["yes", "yes, please", '-"no"\n']
    for seed in range(10):
        assert re.fullmatch(pattern, model.generate("The", regex=pattern, seed=seed, **WILD).parsed)
    assert {model.chat("Hi", choices=choices, seed=seed, **WILD).parsed for seed in range(60)} == set(choices)


def test_a_reply_that_is_cut_short_is_not_parsed(model):
    assert model.generate("The", regex=r"\d{50,}|\d+", max_tokens=1).parsed is None
    reply = model.generate("The", schema=PERSON, max_tokens=5)
    assert (reply.finish_reason, reply.parsed, len(reply.tokens)) == ("length", None, 5)
    with model.stream("The", schema=PERSON) as stream:
        next(stream)
        stream.close()
        assert stream.result().parsed is None


def test_forced_tokens_share_a_step_and_change_nothing(model, monkeypatch):
    options, steps, run = (
        {"schema": PERSON, "seed": 1, "frequency_penalty": 1} | WILD,
        [],
        model.scheduler._executor.run,
    )
    monkeypatch.setattr(model.scheduler._executor, "run", lambda chunks: steps.append(0) or run(chunks))
    quick = model.generate("The", **options)
    assert len(steps) < len(quick.tokens) / 2
    scored = model.generate("The", logprobs=0, **options)
    assert scored.tokens == quick.tokens == [score.token for score in scored.scores]
    assert "".join(model.stream("The", **options)) == quick.text


def test_a_seeded_reply_is_the_same_in_a_batch_and_with_guesses(model, monkeypatch):
    schema = {"type": "array", "items": PERSON, "minItems": 4, "maxItems": 4}
    questions, options = [f"The fox {number}" for number in range(8)], {"schema": schema, "seed": 5, "max_tokens": 400}
    together = [reply.tokens for reply in model.chat(questions, **options)]
    monkeypatch.setattr(model.scheduler, "_guess_cost", 0.01)
    assert [model.chat(question, **options).tokens for question in questions] == together


def chain(length):
    links = {str(at): {"properties": {"a": {"$ref": f"#/$defs/{at + 1}"}}} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): DIGIT}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"not": {"const": 1}}}, "not"),
        ({"schema": {"oneOf": [{"type": "integer"}, {"minimum": 2}]}}, "oneOf"),
        ({"schema": {"if": DIGIT, "then": {"const": 1}}}, "if"),
        ({"schema": {"not": {"const": 1}, "x-guidance": {"lenient": True}}}, "not"),
        ({"schema": {"$ref": "#"}}, "no text fits"),
        ({"schema": {"properties": 3}}, "properties"),
        ({"schema": {"enum": ["x" * 100] * 20_000}}, "1 MiB"),
        ({"schema": nested(200)}, "100 levels"),
        ({"schema": chain(5000)}, r"\$ref"),
        ({"schema": "{}"}, "dict or a pydantic class"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"choices": "abc"}, "list"),
        ({"choices": ["a"], "regex": "a"}, "only one"),
        ({"choices": ["a"], "stop": "a"}, "stop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_its_cause(model, options, cause):
    with pytest.raises(UserError, match=cause):
        model.generate("The", **options)


def test_a_long_chain_of_references_does_not_overflow_the_stack():
    assert tiny_model(context=256).generate("The", schema=chain(1500), max_tokens=1).tokens


def test_the_command_line_holds_a_reply_and_fails_if_it_is_unfinished(model, cli, tmp_path):
    checkpoint.write_folder(tmp_path / "model", model.checkpoint)
    (schema := tmp_path / "schema.json").write_text(json.dumps(PERSON))
    status, output, _ = cli("generate", tmp_path / "model", "The", "--schema", schema)
    assert status == 0
    jsonschema.validate(json.loads(output), PERSON)
    assert cli("generate", tmp_path / "model", "The", "--choice", "-a", "--choice", "[b]")[1] in ("-a\n", "[b]\n")
    status, _, notice = cli("generate", tmp_path / "model", "The", "--schema", schema, "--max-tokens", 3)
    assert status == 2 and "--max-tokens" in notice
