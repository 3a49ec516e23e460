"""The adapter against the harness's own transformers back end."""

import pytest
import tokenizers
from helpers import CHATML, edit_json, english, optional, tiny_model

import lmkiln

optional("lmkiln.harness")
Instance, get_model = optional("lm_eval.api.instance").Instance, optional("lm_eval.api.registry").get_model


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harness") / "model"
    lmkiln.export(tiny_model("gpt2", context=600), folder, format="hf")
    ours = get_model("lmkiln").create_from_arg_string(
        f"pretrained={folder},precision=f32", {"batch_size": 1, "device": "cuda:0"}
    )
    return ours, get_model("hf")(pretrained=str(folder), device="cpu")


def asked(kind, *arguments):
    return [Instance(kind, {}, each, index) for index, each in enumerate(arguments)]


def test_likelihoods(both):
    text = english(3000)
    replies = both[0].model.generate(
        starts := [f"Number {number}" for number in range(20)], max_tokens=1, temperature=0
    )
    likeliest = [(start, reply.text) for start, reply in zip(starts, replies, strict=True) if reply.text.strip()]
    pairs = [
        ("", "The"),
        *likeliest,
        ("The fox", " sees"),
        ("The ", "dog sees"),
        (text, " end"),
        (text[:50], text[50:400]),
    ]
    requests = asked("loglikelihood", *pairs, *((text[:at], text[at : at + 19]) for at in range(1, 300, 20)))
    ours, theirs = (each.loglikelihood(requests) for each in both)
    assert [logprob for logprob, _ in ours] == pytest.approx([logprob for logprob, _ in theirs], rel=1e-4)
    assert any(is_greedy for _, is_greedy in ours)
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
    requests = asked("loglikelihood_rolling", (text,), ("short",))
    assert both[0].loglikelihood_rolling(requests) == pytest.approx(both[1].loglikelihood_rolling(requests), rel=1e-4)


def test_generation(both):
    requests = asked(
        "generate_until",
        *((prompt, {"until": ["e"], "max_gen_toks": 12}) for prompt in ("The fox", "A dog", english(900))),
    )
    ours, theirs = (each.generate_until(requests) for each in both)
    # A reply that ends within a character leaves it out, where transformers shows a replacement character.
    assert [text.rstrip("\ufffd") for text in ours] == [text.rstrip("\ufffd") for text in theirs]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """Its tokenizer adds a BOS, and its template spells one and trims each message."""
    folder = tmp_path_factory.mktemp("harness") / "chat"
    lmkiln.export(tiny_model("llama", context=200), folder, format="hf")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    backend.save(str(folder / "tokenizer.json"))
    template = "{{ bos_token }}{{ 'Think.' if enable_thinking }}" + CHATML.replace(
        "message.content", "message.content | trim"
    )
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


@pytest.mark.parametrize(
    "arguments",
    ["", "max_length=20", "add_bos_token=False", "add_bos_token=True", "enable_thinking=True,think_end_token=zz"],
)
def test_chat_templates_and_the_usual_arguments_work_as_in_the_harnesss_own_back_end(arguments, chat_model):
    given = f"pretrained={chat_model},dtype=float32,{arguments}".rstrip(",")
    ours, theirs = (get_model(name).create_from_arg_string(given, {"device": "cpu"}) for name in ("lmkiln", "hf"))
    question = [{"role": "user", "content": "The fox sees the dog."}]
    prompts = ["The fox likes the café."]
    for chat in ((question, True), ([*question, {"role": "assistant", "content": "The answer is "}], False)):
        prompts.append(theirs.apply_chat_template(*chat))
        assert ours.apply_chat_template(*chat) == prompts[-1]
    if "thinking" in arguments:  # the harness refuses to score with it
        return
    requests = asked("loglikelihood", *((prompt, " the fox") for prompt in prompts))
    ours, theirs = ([logprob for logprob, _ in each.loglikelihood(requests)] for each in (ours, theirs))
    assert ours == pytest.approx(theirs, rel=1e-4)
