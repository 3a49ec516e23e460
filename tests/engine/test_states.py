"""Windows and recurrent layers forget. Replies must be the same all the same."""

import numpy as np
import pytest
import torch
from helpers import random_model, random_tokens, tiny_model, tiny_spec
from hypothesis import given, settings
from hypothesis import strategies as st

import lmkiln
from lmkiln.core.executor import Chunk
from lmkiln.engine.proposers import PromptLookup
from lmkiln.engine.scoring import next_logits
from lmkiln.nn import Cache

MIXERS = ["window+attention", "conv+attention", "deltanet+window+conv", "window"]
OPTIONS = {"temperature": 1, "seed": 1, "max_tokens": 24, "ignore_eos": True}


def make(mixers, backend="numba", **options):
    precision = "int8" if backend == "numba" else "f32"
    return tiny_model(precision=precision, backend=backend, mixers=mixers, window=70, context=2048, **options)


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 300, count).tolist()


def counted(model, monkeypatch):
    """A list that gets the number of tokens in each run."""
    with model.scheduler.exclusive() as executor:
        run, sizes = executor.run, []
    monkeypatch.setattr(
        executor, "run", lambda chunks: sizes.append(sum(len(each[0]) for each in chunks)) or run(chunks)
    )
    return sizes


@pytest.mark.parametrize("mixers", MIXERS)
def test_far_past_the_window_the_logits_are_those_of_torch(mixers):
    model, text = tiny_model(mixers=mixers, window=70, context=2048), tokens(1500)
    np.testing.assert_allclose(model.logits(text), model.module(torch.tensor([text]))[0].detach(), atol=2e-4)


STEPS = st.lists(
    st.tuples(
        st.sampled_from([1, 1, 5, 12, 63, 200, 512]), st.integers(0, 12), st.sampled_from("rrstc"), st.floats(0, 1)
    ),
    min_size=3,
    max_size=12,
)


@pytest.mark.parametrize("mixers", MIXERS)
def test_whatever_is_done_to_a_cache_its_logits_are_the_same_to_the_bit(mixers):
    with make(mixers).scheduler.exclusive() as executor:
        pass

    def read(cache, text):
        while cache.length < len(text):
            logits = executor.run([Chunk(text[cache.length : cache.length + 512], cache)]).copy()
        return logits

    @given(STEPS)
    @settings(max_examples=25)
    def check(steps):
        cache, text = executor.new_cache(2048), []
        for number, (count, unsure, action, share) in enumerate(steps):
            new = tokens(min(count, 2000 - len(text)) or 1, number)
            executor.run([Chunk(tokens(9), None), Chunk(new[:-9] or new, cache, 1, min(unsure, len(new[:-9] or new)))])
            text += new[:-9] or new
            back = len(text) - min(unsure, len(new[:-9] or new))
            if action == "s":
                cache.snapshot()
            elif action == "r":
                cache.trim(wanted := back + int(share * (len(text) - back)))
                assert cache.length == wanted
            elif action == "t":
                cache.trim(int(share * len(text)))
            else:
                cache, old = executor.new_cache(2048), cache
                cache.copy_from(old, int(share**0.2 * len(text)))
            del text[cache.length :]
        np.testing.assert_array_equal(read(cache, [*text, 5]), read(executor.new_cache(len(text) + 1), [*text, 5]))

    check()


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("mixers", MIXERS[:3])
def test_batches_and_reused_prefixes_change_no_reply(mixers, backend, monkeypatch):
    system = tokens(100)
    prompts = [system + tokens(900 + seed, seed) for seed in (1, 2)] + [system + tokens(30, seed) for seed in (3, 4)]
    alone, model = make(mixers, backend, prefix_cache=False), make(mixers, backend)
    expected, sizes = [alone.generate(each, **OPTIONS).tokens for each in prompts], counted(model, monkeypatch)
    assert [each.tokens for each in model.generate(prompts, **OPTIONS)] == expected
    assert sum(sizes) < sum(map(len, prompts)) + 4 * 24 - 280  # the system prompt was read once

    # A next turn; one whose template wrote the end of the last prompt otherwise; and another question.
    turns = [prompts[0] + expected[0] + [7] * 20, prompts[1][:-4] + [8] * 20, system + tokens(20, 9)]
    for prompt in turns:
        sizes.clear()
        assert model.generate(prompt, **OPTIONS).tokens == alone.generate(prompt, **OPTIONS).tokens
        assert sizes[0] <= 22 or (backend == "torch" and prompt is turns[1])


@pytest.mark.parametrize("mixers", MIXERS[:3])
def test_wrong_guesses_are_taken_back_without_reading_anything_again(mixers, monkeypatch):
    prompt = tokens(800)
    expected = make(mixers).generate(prompt, **OPTIONS).tokens

    def some_right(self, reply, least_chance, most):
        return [*expected[len(reply) : len(reply) + len(reply) % 3 + 1], 0, 1, 2][:most]

    monkeypatch.setattr(PromptLookup, "propose", some_right)
    model = make(mixers)
    model.scheduler._guess_cost, sizes = 0.1, counted(model, monkeypatch)
    assert model.generate(prompt, **OPTIONS).tokens == expected
    assert len(sizes) < 14 and max(sizes[2:]) <= 7


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_long_text_takes_no_more_memory_than_a_shorter_one(backend):
    with make("deltanet+window+conv", backend).scheduler.exclusive() as executor:
        assert executor.new_cache(1024).nbytes == executor.new_cache(2048).nbytes == executor.cache_bytes(2048)


def test_a_step_that_is_interrupted_leaves_no_state_that_is_taken_for_whole(monkeypatch):
    model, prompt = make("deltanet+conv"), tokens(40)
    expected, stream = make("deltanet+conv").generate(prompt, **OPTIONS).tokens, model.stream(prompt, **OPTIONS)
    next(stream)

    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(lmkiln.core.cache.KVCache, "end_run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(stream)
    assert model.generate(prompt + expected[:5], **OPTIONS | {"temperature": 0}).tokens == (
        make("deltanet+conv").generate(prompt + expected[:5], **OPTIONS | {"temperature": 0}).tokens
    )


def test_prompts_that_share_a_start_are_scored_without_reading_it_again(monkeypatch):
    model = make("deltanet+conv")
    prompts = [tokens(200) + tokens(10, seed) for seed in range(1, 5)]
    expected, sizes = [model.logits(each)[-1] for each in prompts], counted(model, monkeypatch)
    np.testing.assert_array_equal(list(next_logits(model.scheduler, prompts)), expected)
    assert sum(sizes) == 240


@torch.no_grad()
def test_packed_texts_do_not_see_each_other_and_a_torch_cache_goes_back_only_to_the_start():
    spec = tiny_spec(mixers="deltanet+window+conv", window=5, context=256)
    model, text, lengths = random_model(spec), random_tokens(spec, 2, 200), [3, 61, 70, 1, 65]
    segments = torch.arange(5).repeat_interleave(torch.tensor(lengths)).expand(2, -1)
    apart = torch.cat([model(each) for each in text.split(lengths, dim=1)], dim=1)
    torch.testing.assert_close(model(text, segments=segments), apart, atol=1e-4, rtol=1e-4)
    cache = Cache(spec, batch=2)
    pieces = torch.cat([model(each, cache=cache) for each in text.split(lengths, dim=1)], dim=1)
    torch.testing.assert_close(pieces, model(text), atol=1e-4, rtol=1e-4)
    cache.length = 10
    with pytest.raises(lmkiln.UserError, match="cannot go back"):
        model(text[:, :1], cache=cache)
