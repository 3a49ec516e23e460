"""Formats, tools, /v1/responses and /v1/systemone, through the official client."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import transformers
from helpers import chat_tokenizer, english, tiny_checkpoint, tiny_spec
from saved_files import written
from servers import answer, serving

import lmkiln
from lmkiln.core import checkpoint
from lmkiln.core.tokenizer import Tokenizer

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "parameters": CITY}
TOOLS, SKY = [{"type": "function", "function": FUNCTION}], {"Rome": "sun", "Oslo": "snow"}


class Verdict(pydantic.BaseModel):
    mood: Literal["calm", "cross"]
    urgent: bool


def client_of(server):
    return openai.OpenAI(base_url=f"{server.address}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A model whose template had no tools, and that is taught one."""
    folder, rows = tmp_path_factory.mktemp("caller"), []
    for cities in (["Rome"], ["Oslo"], ["Rome", "Oslo"]):
        calls = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
        rows.append(
            [
                {"role": "user", "content": f"Weather in {' and '.join(cities)}?"},
                {"role": "assistant", "content": "", "tool_calls": calls},
                *({"role": "tool", "content": SKY[city]} for city in cities),
                {"role": "assistant", "content": f"Expect {' and '.join(map(SKY.get, cities))}."},
            ]
        )
    rows.append([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "<think>Greet.</think>Hi."}])
    sheet = written(folder / "calls.jsonl", "\n".join(json.dumps({"messages": row, "tools": TOOLS}) for row in rows))
    tokenizer = chat_tokenizer(Tokenizer.train([sheet.read_text()] * 2, 380))
    checkpoint.write_folder(
        folder / "base", tiny_checkpoint(tiny_spec(vocab_size=380, context=256, layers=2), tokenizer)
    )
    lmkiln.train(sheet, folder / "model", base=folder / "base", steps=200, train={"lr": 0.02, "adam_lr": 0.01})
    with serving(folder / "model") as running:
        yield client_of(running), folder / "model"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tuned_model_goes_through_the_clients_tool_loop(caller, streamed):
    client, messages, reasons = caller[0], [{"role": "user", "content": "Weather in Rome and Oslo?"}], []
    while reasons[-1:] != ["stop"] and len(reasons) < 3:
        if streamed:
            with client.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as stream:
                (choice,) = stream.get_final_completion().choices
        else:
            (choice,) = client.chat.completions.create(model="any", messages=messages, tools=TOOLS).choices
        reasons.append(choice.finish_reason)
        messages.append(choice.message)
        for call in choice.message.tool_calls or ():
            result = SKY[json.loads(call.function.arguments)["city"]]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert (reasons, messages[-1].content) == (["tool_calls", "stop"], "Expect sun and snow.")
    assert len({message["tool_call_id"] for message in messages[2:4]}) == 2
    one = client.chat.completions.create(model="any", messages=messages[:1], tools=TOOLS, parallel_tool_calls=False)
    assert len(one.choices[0].message.tool_calls) == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_the_same_loop_through_responses(caller, streamed):
    client, items = (
        caller[0],
        [{"role": "user", "content": [{"type": "input_text", "text": "Weather in Rome and Oslo?"}]}],
    )

    def respond(**more):
        options = {"model": "any", "input": items, "tools": [{"type": "function", **FUNCTION}]} | more
        if not streamed:
            return client.responses.create(**options)
        events = list(client.responses.create(stream=True, **options))
        for event in events:
            type(event).model_validate(event.to_dict())
        assert [event.sequence_number for event in events] == list(range(len(events)))
        said = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert said == events[-1].response.output_text
        return events[-1].response

    calls = respond().output
    items += [call.to_dict() for call in calls]
    for call in calls:
        items.append(
            {"type": "function_call_output", "call_id": call.call_id, "output": SKY[json.loads(call.arguments)["city"]]}
        )
    assert respond().output_text == "Expect sun and snow."
    cut = respond(input="Weather in Rome?", max_output_tokens=12)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert not [item for item in cut.output if item.status == "completed"]
    with pytest.raises(openai.BadRequestError, match="stores nothing"):
        respond(previous_response_id="resp_1")


def test_transformers_reads_a_taught_models_calls(caller, tmp_path):
    lmkiln.export(model := lmkiln.load(caller[1]), tmp_path / "hf", format="hf")
    reply, theirs = (
        model.chat("Weather in Rome and Oslo?", tools=TOOLS),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "hf"),
    )
    parsed = theirs.parse_response(theirs.decode(reply.tokens), prefix="")
    assert [call["function"] for call in parsed["tool_calls"]] == [call["function"] for call in reply.tool_calls] != []


def test_formats_by_each_of_their_names(server):
    client, asked = client_of(server), {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
    assert isinstance(
        client.chat.completions.parse(response_format=Verdict, **asked).choices[0].message.parsed, Verdict
    )
    assert isinstance(client.responses.parse(model="any", input="Hi", text_format=Verdict).output_parsed, Verdict)
    with client.responses.stream(model="any", input="Hi", text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(response_format=Verdict, max_tokens=3, **asked)
    for more in ({"regex": "ab"}, {"guided_choice": ["ab"]}, {"structured_outputs": {"choice": ["ab"]}, "stop": "b"}):
        assert answer(server, "/v1/completions", {"prompt": "The"} | more)[1]["choices"][0]["text"] == "ab"
    loose = client.chat.completions.create(response_format={"type": "json_object"}, max_tokens=2, **asked)
    assert loose.choices[0].message.content.startswith("{")
    refused = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"contains": {"const": 1}}}}
    with pytest.raises(openai.BadRequestError, match="contains"):
        client.chat.completions.create(response_format=refused, **asked)


def test_a_chat_that_merely_carries_tools_gets_an_answer(server):
    tools = [*TOOLS, {"type": "web_search"}, {"type": "function", "function": {"name": "a b"}}]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "tool_choice": "auto", "max_tokens": 3}
    status, reply = answer(server, "/v1/chat/completions", body)
    assert (status, reply["ignored_parameters"], len(reply["warnings"])) == (200, ["tools"], 3)


def test_system_one_gives_the_figures_of_transformers(tmp_path):
    tokenizer = chat_tokenizer(Tokenizer.train([english(20_000), "Yes\nNo\n" * 500], 400))
    checkpoint.write_folder(
        tmp_path / "ours", tiny_checkpoint(tiny_spec("llama", vocab_size=400, context=256), tokenizer)
    )
    lmkiln.export(tmp_path / "ours", tmp_path / "hf", format="hf")
    questions = {
        "tone": {"type": "choice", "instructions": "The tone?", "criteria": {"calm": None, "pushy": "Presses"}},
        "rank": {"type": "score", "criteria": ["Later", {"when": "soon"}, "Now"]},
        "spam": {"type": "noul", "instructions": "Spam?", "criteria": {"false": "A person"}},
    }
    body = {"state": {"message": "Gagné! Click here, and then click here again."}, "questions": questions}
    theirs = transformers.pipeline("decision", model=str(tmp_path / "hf"))(body)
    with serving(tmp_path / "ours", "--precision", "f32") as running:
        status, ours = answer(running, "/v1/systemone", body)
        assert answer(running, "/v1/systemone", body | {"questions": {"a": {"type": "choice"}}})[0] == 400

    def rounded(answers):
        return json.loads(json.dumps(answers), parse_float=lambda text: pytest.approx(float(text), abs=1e-4))

    assert (status, ours["answers"]) == (200, rounded(theirs.get("answers", theirs)))
