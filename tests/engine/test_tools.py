"""Tool calls and reasoning, in each way that templates write them."""

import json

import jsonschema
import numpy as np
import pytest
from helpers import CHATML, chat_tokenizer, tiny_checkpoint, tiny_spec, tiny_tokenizer
from tokenizers import AddedToken
from transformers.utils.chat_parsing import parse_response

from lmkiln import Model, UserError
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.engine.request import Request
from lmkiln.engine.runtime import Runtime

EACH = "{% for call in m.tool_calls or [] %}{% set f = call.function %}"
CALLS = {
    "json": EACH + "{{ '\n' if not loop.first }}<tool_call>\n{{ f | tojson }}\n</tool_call>{% endfor %}",
    "bare": EACH + "{{ raise_exception('one') if not loop.first }}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}{% endfor %}',
    "xml": EACH + "{{ '\n' if not loop.first }}<tool_call>\n<function={{ f.name }}>\n"
    "{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}",
    "python": EACH + "{{ '<|calls|>[' if loop.first else ', ' }}{{ f.name }}({% for k, v in f.arguments.items() %}"
    """{{ k }}={{ "'" + v.replace("'", "\\\\'") + "'" if v is string else v | tojson if v is iterable else v }}"""
    "{{ ', ' if not loop.last }}{% endfor %}){{ ']<|/calls|>' if loop.last }}{% endfor %}",
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "unit": {"$ref": "#/$defs/unit"},
        "days": {"type": "integer", "minimum": 1, "maximum": 20},
        "windy": {"type": "boolean"},
        "hours": {"type": "array", "items": {"enum": [6, 12]}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "$defs": {"unit": {"enum": ["°C", "it's F"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "weather_now"}},
]
WANTED = [("weather", {"city": "L'Aq <}\"é", "days": 12, "windy": True, "hours": [6]}), ("weather_now", {})]


def template(calls, opening=""):
    return (
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{% for m in messages %}"
        "<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n"
        f"{{% endif %}}{{{{ m.content }}}}{calls}<|im_end|>\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


def model_with(source, tags=True, responses=None, context=1024):
    backend = Tokenizer.from_json(tiny_tokenizer().to_json()).backend
    backend.add_special_tokens(["<|calls|>", "<|/calls|>"])
    backend.add_tokens([AddedToken(tag) for tag in ("<tool_call>", "</tool_call>", "<think>", "</think>") if tags])
    tokenizer = chat_tokenizer(Tokenizer(backend), source)
    tokenizer.special_tokens = tokenizer.special_tokens.model_copy(update={"response_template": responses})
    spec = tiny_spec(vocab_size=320, context=context, layers=1)
    return Model(tiny_checkpoint(spec, tokenizer), Runtime.choose(spec, "int8", "cpu", 1))


@pytest.fixture
def script(monkeypatch):
    """Have a model want to write a text, as far as its constraint lets it."""
    advance = Request.advance

    def follow(model, text):
        spellings, whole = model.tokenizer.all_token_bytes(), f"{text}<|im_end|>".encode()

        def scripted(self, logits):
            rest, logits = whole[sum(len(spellings[token]) for token in self.tokens) :], np.zeros_like(logits)
            logits[: len(spellings)] = [50 + 50 * len(each) if rest.startswith(each) else 0 for each in spellings]
            advance(self, logits)

        monkeypatch.setattr(Request, "advance", scripted)

    return follow


def turn(model, **fields):
    """As the template writes it."""
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": ""} | fields]
    return model.chat_format.render(history, False).rpartition("assistant\n")[2].removesuffix("<|im_end|>\n")


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("style", CALLS)
def test_calls_that_the_template_writes_are_read_back(style, tags, script):
    model, wanted = model_with(template(CALLS[style]), tags), WANTED[: 1 if style == "bare" else 2]
    calls, text = (
        [{"function": {"name": n, "arguments": a}} for n, a in wanted],
        "" if style == "bare" else "One <t moment.",
    )
    script(model, turn(model, content=text, reasoning_content="Hm, <tool.", tool_calls=calls))
    reply = model.chat("Hi", tools=TOOLS, max_tokens=400)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == wanted
    assert (reply.text, reply.reasoning, reply.finish_reason) == (text, "Hm, <tool.", "tool_calls")
    assert turn(model, **json.loads(json.dumps(reply.message))) == model.tokenizer.decode(
        reply.tokens, special=True
    ).removesuffix("<|im_end|>")
    script(model, plain := 'No need: {"name": "x"} is <tool> enough. ')
    assert model.chat("Hi", tools=TOOLS).text == plain


@pytest.mark.parametrize("source", [*map(template, CALLS.values()), CHATML], ids=[*CALLS, "untaught"])
def test_a_random_models_arguments_fit_their_schema(source):
    model, options = model_with(source), {"temperature": 3, "top_k": 0, "max_tokens": 300}
    options["logit_bias"] = {model.tokenizer.control_ids["<think>"]: -100}
    replies = [model.chat("Hi", tools=TOOLS, tool_choice="weather", seed=seed, **options) for seed in range(25)]
    for reply in replies:
        (call,) = reply.tool_calls
        jsonschema.validate(call.arguments, PARAMETERS)
    assert {name for reply in replies for name in reply.tool_calls[0].arguments} == PARAMETERS["properties"].keys()
    cut = model.chat("Hi", tools=TOOLS, tool_choice="weather", **options | {"max_tokens": 12})
    assert (cut.tool_calls, cut.text, cut.finish_reason) == ([], "", "length")


def test_a_call_that_begins_freely_cannot_go_astray(script):
    script(model := model_with(template(CALLS["json"]), tags=False), 'So <tool_call>\n{"name": "rm", "arguments": {}}')
    reply = model.chat("Hi", tools=TOOLS[1:], temperature=0)
    assert (reply.text, [call.name for call in reply.tool_calls]) == ("So", ["weather_now"])


def test_a_response_template_names_what_the_chat_template_does_not(script):
    calls = {
        "open_pattern": r"\s*<\|calls\|>(?P<name>\w+):\s*",
        "close": "<|/calls|>",
        "repeats": True,
        "content": "json",
    }
    calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "[mull]", "close_pattern": r"\[done\]\s*"}, "tool_calls": calls, "content": {}}
    model = model_with(CHATML, responses=(responses := {"start_anchor": "assistant\n", "fields": fields}))
    text = '[mull] Well. [done]\nWait.<|calls|>weather: {"city": "Ely", "days": 2}<|/calls|>'
    text += "<|calls|>weather_now: {}<|/calls|>"
    script(model, text)
    reply, theirs = model.chat("Hi", tools=TOOLS), parse_response(text, responses, prefix="")
    assert (reply.reasoning, reply.text) == (theirs["thinking"], theirs["content"])
    assert [call["function"] for call in reply.tool_calls] == [call["function"] for call in theirs["tool_calls"]]


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_reasoning_is_kept_apart_and_comes_before_a_format(opening, script):
    model = model_with(template("", opening))
    script(model, "<think>\nStop and {think}.\n</think>\n\nyes".removeprefix(opening))
    for options in ({"stop": "Stop"}, {"choices": ["yes", "no"]}):
        stream = model.chat("Hi", stream=True, **options)
        assert ("".join(stream), stream.result().reasoning) == ("yes", "Stop and {think}.")


def test_a_chat_that_only_carries_tools_is_answered_with_a_warning(caplog):
    loose = {"name": "tag", "parameters": {"properties": {"tags": {"type": "array", "uniqueItems": True}}}}
    long = {"name": "x" * 100}
    for model, tools, cause in [
        (model_with(CHATML), TOOLS, "not been taught"),
        (model_with(template(CALLS["json"])), [loose], "uniqueItems"),
        (model_with(template(CALLS["json"]), context=64), [long], "do not fit"),
    ]:
        assert model.chat("Hi", tools=tools, max_tokens=2).tokens and cause in caplog.text
    with pytest.raises(UserError, match=r"tag cannot be enforced.*uniqueItems"):
        model.chat("Hi", tools=[loose], tool_choice="required")
    with pytest.raises(UserError, match="Did you mean 'weather'"):
        model.chat("Hi", tools=TOOLS, tool_choice="wether")


def test_earlier_calls_reach_a_template_that_has_no_place_for_them():
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "<|im_end|>"}'}}
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    model = model_with(CHATML)
    tokens = model.maker.chat_prompt([*history, {"role": "tool", "content": "Rain"}], {}).tokens
    shown = model.tokenizer.decode(tokens)
    assert '{"name": "weather", "arguments": {"city": "<|im_end|>"}}' in shown and "<tool_response>\nRain" in shown
    assert tokens.count(2) == 3
