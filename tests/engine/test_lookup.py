import pytest
from helpers import tiny_model
from hypothesis import given
from hypothesis import strategies as st

from lmkiln.cpu import executor
from lmkiln.engine.proposers import PromptLookup
from lmkiln.jit.target import current_target


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.lists(st.integers(0, 2), min_size=1, max_size=10))
def test_a_guess_continues_the_latest_of_the_longest_matches(prompt, reply):
    text = prompt + reply
    matches = [
        (length, end)
        for length in range(1, 9)
        for end in range(length, len(text))
        if text[end - length : end] == text[-length:]
    ]
    expected = (text[max(matches)[1] :] * 5)[:5] if matches else []
    assert PromptLookup(prompt).propose(reply, 0.0, 5) == expected


def test_guesses_that_keep_failing_stop():
    lookup, reply = PromptLookup([0, 1]), [0]
    assert lookup.propose(reply, 0.15, 5) == [1]
    for token in range(2, 8):
        last = lookup.propose(reply := [*reply, token, 0], 0.15, 5)
    assert last == []


@pytest.mark.parametrize("precision", ["int8", "f32"])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"top_k": 2, "repetition_penalty": 1.01, "stop": "zz"}])
def test_replies_and_scores_are_the_same_to_the_bit_in_fewer_steps(precision, sampling, monkeypatch):
    plain = tiny_model("llama", precision, prefix_cache=False, context=100, layers=1)
    plain.logits([1])
    monkeypatch.setattr(executor, "_CACHED_PARAMETERS", 0)
    monkeypatch.setitem(executor._EXTRA_TOKEN_COSTS, current_target().name, 0.02)
    guessing, runs, run = tiny_model("llama", precision, context=100, layers=1), [], executor.CpuExecutor.run
    monkeypatch.setattr(executor.CpuExecutor, "run", lambda self, chunks: (runs.append(self), run(self, chunks))[1])
    prompts = [[5, 6, 7] * count for count in (1, 6, 7, 40)]
    for turn in range(12):  # each turn starts from caches that end in wrong guesses, and the window slides
        options = sampling | {
            "max_tokens": 150 if turn == 11 else 3 + turn,
            "seed": turn,
            "logprobs": 2,
            "ignore_eos": True,
        }
        expected = plain.generate(prompts, **options)
        assert (
            guessing.generate(prompts, **options)
            if turn % 2
            else [guessing.generate(each, **options) for each in prompts]
        ) == expected
        prompts = [[*prompt, *reply.tokens, 5] for prompt, reply in zip(prompts, expected, strict=True)]
    runs.clear()
    assert plain.generate([5], **options) == guessing.generate([5], **options)
    assert runs.count(runs[-1]) < runs.count(runs[0])


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"top_k": 5},
        {"top_k": 0},
        {"repetition_penalty": 5},
        {"logit_bias": {9: 8}},
        {"logprobs": 3},
    ],
    ids=str,
)
def test_a_draft_of_the_head_changes_no_reply(options, monkeypatch):
    options = {"seed": 1, "max_tokens": 60, "ignore_eos": True} | options
    expected = tiny_model(precision="int8", vocab_size=9000).generate([5, 6], **options)
    monkeypatch.setattr("lmkiln.cpu.packing._DRAFTED_HEAD", 0)
    assert tiny_model(precision="int8", vocab_size=9000).generate([5, 6], **options) == expected
