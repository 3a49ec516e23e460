"""The adapter against the harness's own transformers back end."""

import pytest
from helpers import english, optional, tiny_model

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
