"""What a model is given to read, and to learn, from conversations as people publish them."""

import json

import pytest
from helpers import chat_tokenizer, optional, tiny_tokenizer
from saved_files import as_parquet, written

import lmkiln
from lmkiln import UserError
from lmkiln.readers.options import ReadOptions
from lmkiln.training.preview import describe

USER, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "Why?"), ("assistant", "Good"), ("assistant", "Bad"))
)
CALL = '<tool_call>\n{"name": "stock", "arguments": {"item": "mug"}}\n</tool_call>'
TOOL = {"name": "stock", "description": "Counts", "parameters": {"type": "object"}}


@pytest.fixture
def saved(tmp_path):
    return lambda *records: written(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)))


def seen(path, tokenizer=None, **options):
    """The replies that are learnt, all of the text, and the notes."""
    found = describe(path, ReadOptions.of(options), tokenizer, None, 1000)
    parts = [part for record in found["records"] for part in record["parts"]]
    learnt = [part["text"].removesuffix("<|im_end|>") for part in parts if part["learnt"]]
    return learnt, "".join(part["text"] for part in parts), " ".join(found["notes"])


@pytest.mark.parametrize(
    ("name", "learnt", "read"),
    [
        ("sharegpt_system.jsonl", ["Bonjour.", "Guten Tag."], "system\nReply in German.<|im_end|>"),
        ("weight0.jsonl", ["Sorry. We open at nine."], "Go away."),
        ("tool_empty.jsonl", [CALL, "Seven are left."], "<tool_response>\n7\n"),
        ("tool_null.jsonl", [CALL, "Seven are left."], "<tool_response>\n7\n"),
        ("function_call.jsonl", [CALL.replace('"item": "mug"', ""), "Seven."], "<tool_response>\n7\n"),
        ("trl_prompt_completion.jsonl", ["At nine."], "user\nWhen do you open?"),
        (
            "chatml_text.jsonl",
            ["We open at nine.", "On Mill Lane.", "Only within Europe.", "Yes, any card."] * 5,
            "shop?",
        ),
    ],
)
def test_files_that_are_easy_to_misread(name, learnt, read, fixtures):
    found, text, _ = seen(fixtures / "files" / name)
    assert found == learnt and read in text


def test_a_field_that_first_comes_late_counts(fixtures):
    last = json.loads((path := fixtures / "files/late_input.jsonl").read_text().splitlines()[-1])
    for options in ({}, {"context_column": "input"}):
        assert f"{last['instruction']}\n\n{last['input']}" in seen(path, **options)[1]


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", None])
def test_reasoning_is_learnt_where_the_template_has_a_place_for_it(field, fixtures, saved):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.FIELD %}({{ m.FIELD }}){% endif %}{{ m.content }}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    learnt, _, notes = seen(
        fixtures / "files/reasoning.jsonl", chat_tokenizer(template=template.replace("FIELD", field or "x"))
    )
    assert learnt == ["(Six sevens make forty-two.)42" if field else "42"]
    assert ("Not read: 'reasoning_content'" in notes) == (field is None)
    row = saved({"question": "Why?", "Reasoning": "Six sevens make forty-two.", "answer": "42"})
    assert seen(row, chat_tokenizer(template=template.replace("FIELD", field or "x")))[0] == learnt


def test_a_verdict_within_metadata_counts(saved):
    rows = [{"messages": [USER, reply], "metadata": {"rating": reply["content"], "id": 7}} for reply in (BAD, GOOD)]
    learnt, _, notes = seen(saved(*rows))
    assert learnt == ["Good"] and "Left out 1 row that 'rating' in 'metadata' marks" in notes
    assert seen(saved(*rows), ignore_column=["metadata"])[0] == ["Bad", "Good"]


@pytest.mark.parametrize(
    "records",
    [
        [{"prompt": "Why?", "chosen": "Good", "rejected": "Bad"}],
        [{"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]}],
        [{"chosen": [USER, GOOD], "rejected": [USER, BAD]}],
        [{"prompt": "Why?", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]}],
        [{"chosen": "\n\nHuman: Why?\n\nAssistant: Good", "rejected": "\n\nHuman: Why?\n\nAssistant: Bad"}],
        [{"conversations": [USER, BAD, USER], "chosen": {"from": "gpt", "value": "Good"}, "rejected": BAD}],
        [{"prompt": [USER, BAD, USER], "completion": [GOOD]}],
        [{"prompt": "Why?", "completion": text, "label": text == "Good"} for text in ("Bad", "Good")],
        [{"instruction": "Why?", "output": text, "kto_tag": text == "Good"} for text in ("Bad", "Good")],
        [{"messages": [USER, reply], "label": int(reply is GOOD)} for reply in (GOOD, BAD)],
        [
            {"question": "Why?", "answer": "Good", "Status": "published"},
            {"question": "Why?", "answer": "Bad", "Status": "Draft"},
        ],
        [{"question": "Why?", "answer": "Good"}, {"question": "Why?", "answer": "Bad", "is_flagged": "yes"}],
        [{"prompt": "Why?", "completions": [text], "labels": [text == "Good"]} for text in ("Bad", "Good")],
        *(
            [{"messages": [USER, BAD | {key: value}, USER, GOOD]}]
            for key, value in (("train", False), ("loss_weight", 0.0), ("mask", True))
        ),
        [{"messages": [USER, BAD | {"content": [{"type": "text", "text": "Bad", "train": False}]}, USER, GOOD]}],
        [
            {
                "messages": [
                    USER,
                    BAD | {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]},
                    USER,
                    GOOD,
                ]
            }
        ],
        [{"messages": [USER, BAD | {"content": ""}, USER, GOOD]}],
        [{"messages": [USER, BAD], "images": ["a.png"]}, {"messages": [USER, GOOD]}],
        [{"messages": [USER | {"content": [{"type": "image_url", "image_url": {}}]}, BAD]}, {"messages": [USER, GOOD]}],
        [{"contents": [{"role": "user", "parts": [{"text": "Why?"}]}, {"role": "model", "parts": [{"text": "Good"}]}]}],
        [{"dialog": [USER, GOOD]}],
        [{"conversation": [{"human": "Why?", "assistant": "Good"}]}],
        [{"conversations": {"from": ["human", "gpt"], "value": ["Why?", "Good"]}}],
        [{"text": "<s>[INST] Why? [/INST] Good </s>"}],
        [{"text": "### Human: Why?### Assistant: Good"}],
        [{"prompt": "<|user|>\nWhy?<|end|>\n<|assistant|>\n", "completion": "Good<|end|>"}],
    ],
    ids=lambda records: json.dumps(records[-1])[:60],
)
def test_only_the_good_reply_is_learnt(records, saved):
    learnt, text, _ = seen(saved(*records))
    assert learnt == ["Good"] and text.startswith("<|im_start|>user\nWhy?<|im_end|>")


def test_graded_answers_stop_the_run_until_the_user_says_what_to_do(saved):
    path = saved(*({"prompt": "Why?", "response": text, "rating": stars} for text, stars in (("Bad", 1), ("Good", 5))))
    with pytest.raises(UserError, match=r"row 2: 'rating' .* --min-score N.* --ignore-column 'rating'"):
        seen(path)
    assert seen(path, min_score=4)[0] == seen(path, label_values={1: "bad", 5: "good"})[0] == ["Good"]
    assert seen(path, ignore_column="rating")[::2] == (["Bad", "Good"], "Not read: 'rating' (2 rows).")


def test_alpaca_with_a_system_prompt_and_history(saved):
    record = {"instruction": "Add", "input": "1, 2", "output": "3", "system": "Be brief", "history": [["Hi", "Ho"]]}
    turns = zip(
        ["system", "user", "assistant", "user", "assistant"], ["Be brief", "Hi", "Ho", "Add\n\n1, 2", "3"], strict=True
    )
    assert seen(saved(record))[:2] == (
        ["Ho", "3"],
        "\n".join(f"<|im_start|>{role}\n{text}<|im_end|>" for role, text in turns),
    )


def test_answers_may_be_json_and_questions_may_have_choices(saved, tmp_path):
    fields = {"city": "Huế", "price": 1.5, "days": [1, 2], "ok": True}
    assert seen(saved({"input": "Go", "output": fields}))[0] == [json.dumps(fields, ensure_ascii=False)]
    assert seen(written(tmp_path / "b.jsonl", '{"input": "Price", "output": 1.50}'))[0] == ["1.50"]
    assert (
        "Which?\n\nA. red\nB. blue" in seen(saved({"question": "Which?", "choices": ["red", "blue"], "answer": "B"}))[1]
    )
    with pytest.raises(UserError, match="from 0 or from 1"):
        seen(saved({"question": "Which?", "choices": ["red", "blue"], "answer": 1}))


def with_tools():
    call = {"type": "function", "function": {"name": "stock", "arguments": {"item": "mug"}}}
    result = {"role": "tool", "content": "7"}
    return [USER, {"role": "assistant", "content": "", "tool_calls": [call, call]}, result, result, GOOD]


def test_tools_are_shown_from_json_and_from_parquet(saved, tmp_path):
    record = {"messages": with_tools(), "tools": json.dumps([TOOL])}
    mixed = record | {"messages": list(map(json.dumps, with_tools()))}
    learnt, text, notes = seen(saved(record))
    assert learnt == [f"{CALL}\n{CALL}", "Good"] and json.dumps({"type": "function", "function": TOOL}) in text
    for each in (record, mixed):
        assert seen(written(tmp_path / "a.parquet", as_parquet([each]))) == (learnt, text, notes)


def test_a_template_that_knows_tool_calls_writes_them_its_own_way(saved):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
        "[{{ c.function.name }} {{ c.function.arguments.item }}]{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    assert seen(saved({"messages": with_tools()}), chat_tokenizer(template=template))[0] == [
        "[stock mug][stock mug]",
        "Good",
    ]


def test_a_model_learns_a_call_and_transformers_renders_its_template_alike(saved, tmp_path):
    transformers, tools = optional("transformers"), [{"type": "function", "function": TOOL}]
    shape = {"layers": 2, "width": 64, "heads": 2}
    path = saved({"messages": with_tools(), "tools": tools})
    model = lmkiln.train(path, tmp_path / "model", steps=120, model=shape, train={"batch_size": 2})
    assert model.chat("Why?", chat_template_kwargs={"tools": tools}).text == f"{CALL}\n{CALL}"
    assert model.chat(with_tools()[:-1], chat_template_kwargs={"tools": tools}).text == "Good"
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer().backend)
    template = model.tokenizer.special_tokens.chat_template
    expected = theirs.apply_chat_template(with_tools(), tools=tools, chat_template=template, tokenize=False)
    assert model.chat_format.render(with_tools(), False, {"tools": tools}) == expected


def test_a_run_that_would_use_a_sliver_of_the_rows_does_not_start(saved, tmp_path):
    path = saved({"question": "Why?", "answer": "Good"}, *[{"question": "Why?", "solved": "Like this"}] * 30)
    with pytest.raises(UserError, match="30 of 31 rows lack"):
        lmkiln.train(path, tmp_path / "model", steps=1)
    assert seen(path, answer_column="answer")[0] == ["Good"]


def test_the_data_command_shows_the_layout_the_counts_and_what_is_learnt(cli, saved):
    path = saved({"messages": [USER, GOOD], "topic": "life"}, {"messages": [USER, BAD], "label": False})
    status, shown, _ = cli("data", path)
    for part in (
        "conversations: 1",
        "in 'messages'",
        "Left out 1 row that 'label'",
        "Not read: 'topic'",
        "⟦Good<|im_end|>⟧",
    ):
        assert status == 0 and part in shown
    assert json.loads(cli("data", path, "--json")[1]) == lmkiln.describe_data(path)
