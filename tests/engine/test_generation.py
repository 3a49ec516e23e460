import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import random_model, random_tokens, tiny_checkpoint, tiny_model, tiny_spec, tiny_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

import lmkiln
from lmkiln import UserError
from lmkiln.core import checkpoint
from lmkiln.core.presets import PRESETS
from lmkiln.core.tokenizer import TextStream, Tokenizer
from lmkiln.engine.runtime import Runtime
from lmkiln.engine.stopping import StopFilter

GREEDY = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True}


@torch.no_grad()
def greedy_by_hand(spec, prompt, count):
    """With no cache. When the window is full, its older half goes."""
    module, window, new = random_model(spec), prompt[-spec.context :], []
    for _ in range(count):
        window = window if len(window) <= spec.context else window[-(spec.context // 2) :]
        new.append(int(module(torch.tensor([window]))[0, -1].argmax()))
        window = [*window, new[-1]]
    return new


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("preset", PRESETS)
def test_the_window_slides_and_a_cut_prompt_is_reported(preset, backend, caplog):
    model = tiny_model(preset, backend=backend, context=16)
    prompts = [random_tokens(model.spec, length).tolist() for length in (15, 16, 17)]
    results = model.generate(prompts, max_tokens=40, **GREEDY)
    assert [result.tokens for result in results] == [greedy_by_hand(model.spec, prompt, 40) for prompt in prompts]
    assert [result.prompt_tokens_cut for result in results] == [0, 0, 1]
    assert [record.message for record in caplog.records if "cut" in record.message] == [
        "The prompt has 17 tokens and the context is 16, so its first 1 were cut."
    ]


@pytest.mark.parametrize("preset", ["kiln", "gpt2"])
def test_seeded_replies_are_the_same_alone_batched_streamed_and_from_threads(preset):
    model = tiny_model(preset, "int8", context=1400)
    prompts = [random_tokens(model.spec, length, seed=length).tolist() for length in (1, 20, 1200, *range(2, 70))]
    options = {"max_tokens": 12, "seed": 5, "ignore_eos": True, "temperature": 1.5}
    fresh = tiny_model(preset, "int8", context=1400, prefix_cache=False)
    alone = [fresh.generate(prompt, **options) for prompt in prompts]
    assert model.generate(prompts, **options) == alone
    with ThreadPoolExecutor(8) as pool:
        streamed = pool.map(lambda prompt: "".join(model.stream(prompt, **options)), prompts)
        logits = pool.map(model.logits, prompts[:8])
        assert list(streamed) == [result.text for result in alone]
        assert all((rows == fresh.logits(prompt)).all() for rows, prompt in zip(logits, prompts, strict=False))
    assert fresh.generate(prompts[1], **options | {"seed": 6}) != alone[1]


@pytest.fixture
def counted(monkeypatch):
    """A model, and the number of tokens that it has read in each run."""
    model, sizes = tiny_model(context=1400), []
    with model.scheduler.exclusive() as executor:
        run = executor.run
    monkeypatch.setattr(
        executor, "run", lambda chunks: sizes.append(sum(len(each.inputs) for each in chunks)) or run(chunks)
    )
    return model, sizes


def test_a_shared_prefix_is_read_once(counted):
    model, sizes = counted
    history = random_tokens(model.spec, 700).tolist()
    first, _ = model.generate([[*history, 1], [*history, 2]], max_tokens=3, **GREEDY)
    assert sum(sizes) == 700 + 2 * 3
    sizes.clear()
    longer = [*history[:650], 9, 9]
    assert model.generate(longer, max_tokens=4, **GREEDY).tokens == greedy_by_hand(model.spec, longer, 4)
    assert sizes == [2, 1, 1, 1]
    assert first.tokens == greedy_by_hand(model.spec, [*history, 1], 3)


def test_a_long_prompt_does_not_hold_up_a_reply_and_a_closed_stream_leaves(counted):
    model, sizes = counted
    running = model.stream([5], max_tokens=1000, **GREEDY)
    next(running)
    model.generate(random_tokens(model.spec, 1200).tolist(), max_tokens=1)
    assert max(sizes) <= 256
    running.close()
    assert len(running.result().tokens) >= 5
    model.generate([5], max_tokens=2, **GREEDY)
    assert sizes[-2:] == [1, 1]
    assert not model.scheduler.busy


def test_the_end_marker_stops_a_reply():
    model = tiny_model()
    free = model.generate([7], max_tokens=20, **GREEDY)
    tokenizer = Tokenizer.from_json(
        model.tokenizer.to_json(), model.tokenizer.special_tokens.model_copy(update={"ends": (free.tokens[0],)})
    )
    model = type(model)(replace(model.checkpoint, tokenizer=tokenizer), model.runtime)
    ended = model.generate([7], max_tokens=20, temperature=0)
    assert (free.finish_reason, ended.finish_reason, ended.tokens, ended.text) == (
        "length",
        "stop",
        free.tokens[:1],
        "",
    )


def test_a_stop_string_that_spells_a_special_token_stops_at_it():
    model, options = tiny_model(), {"max_tokens": 50, "seed": 0, "top_k": 0, "ignore_eos": True}
    prompt = next([token] for token in range(300) if 2 in model.generate([token], **options).tokens[3:])
    free = model.generate(prompt, **options)
    stopped = model.generate(prompt, stop="<|im_end|>", **options)
    assert (stopped.tokens, stopped.finish_reason) == (free.tokens[: free.tokens.index(2) + 1], "stop")
    assert free.text.startswith(stopped.text)
    assert model.generate(prompt, stop=["<|im_end|>\0never", ""], **options) == free


def test_a_sliding_context_keeps_the_bos_token_and_says_what_it_forgot():
    spec, tokenizer = tiny_spec(context=16), Tokenizer.from_json(tiny_tokenizer().to_json())
    tokenizer.backend.post_processor = TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    model = lmkiln.Model(tiny_checkpoint(spec, tokenizer), Runtime.choose(spec, "f32", "cpu", 1))
    prompt, module = [0, *range(40, 60)], random_model(spec)
    window, expected, forgotten = [0, *prompt[-15:]], [], 0
    for _ in range(30):
        if len(window) > 16:
            window, forgotten = [0, *window[-7:]], forgotten + 9
        expected.append(int(module(torch.tensor([window]))[0, -1].argmax()))
        window.append(expected[-1])
    reply = model.generate(prompt, max_tokens=30, **GREEDY)
    assert reply.tokens == expected
    assert (reply.prompt_tokens_cut, reply.tokens_forgotten) == (5, forgotten)


def test_penalties_and_biases_follow_openais_formula():
    model, biases, tokens = tiny_model(), {5: 4.0, 9: 3.5, 77: -100}, [5, 9, 5]
    for _ in range(25):
        counts = np.bincount(tokens[3:], minlength=300)
        logits = model.logits(tokens)[-1] - 0.3 * counts - 0.9 * (counts > 0)
        logits[list(biases)] += list(biases.values())
        tokens.append(int(logits.argmax()))
    options = {"frequency_penalty": 0.3, "presence_penalty": 0.9, "logit_bias": biases}
    assert model.generate([5, 9, 5], max_tokens=25, **options, **GREEDY).tokens == tokens[3:]
    assert 2 < tokens[3:].count(5) < 20


def test_a_stop_string_cuts_the_text():
    model = tiny_model()
    text = model.generate("The fox", max_tokens=60, seed=1, ignore_eos=True).text
    stop = text[20:23]
    result = model.generate("The fox", max_tokens=60, seed=1, ignore_eos=True, stop=stop)
    assert (result.text, result.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize(
    ("pieces", "shown", "held"), [(["aE", "N", "Db"], "a", ""), (["aE", "N"], "a", "EN"), (["E", "NEx"], "ENEx", "")]
)
def test_the_start_of_a_stop_string_is_held_back(pieces, shown, held):
    stops = StopFilter("END")
    assert ("".join(map(stops.add, pieces)), stops.held) == (shown, held)


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3))
def test_stopping_does_not_depend_on_how_the_text_arrives(pieces, strings):
    whole, parts = StopFilter(strings), StopFilter(strings)
    expected = whole.add("".join(pieces))
    assert "".join(map(parts.add, itertools.takewhile(lambda _: not parts.stopped, pieces))) == expected
    assert not any(stop in expected + whole.held for stop in strings)


def test_characters_that_come_a_byte_at_a_time_stream_whole():
    tokens, stream = tiny_tokenizer().encode("ệ你🌍"), TextStream(tiny_tokenizer())
    assert [stream.add(token) for token in tokens] == ["", "", "ệ", "", "", "你", "", "", "", "🌍"]


@pytest.mark.parametrize("options", [{"temperature": 1e-4}, {"top_p": 1e-4}, {"top_k": 1}, {"top_k": 0, "min_p": 1}])
def test_extreme_settings_on_an_empty_prompt_are_greedy(options):
    model = tiny_model()
    assert model.generate("", max_tokens=8, ignore_eos=True, **options).tokens == greedy_by_hand(model.spec, [0], 8)


def test_logprobs_are_the_models_own():
    model = tiny_model()
    (score,) = model.generate([4, 5], max_tokens=1, logprobs=3, seed=0).scores
    expected = random_model(model.spec)(torch.tensor([[4, 5]]))[0, -1].log_softmax(-1)
    assert score.logprob == pytest.approx(expected[score.token].item(), abs=1e-4)
    assert [token for token, _ in score.top] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, 300], {}, "300 is outside"),
        ([1, 2.5], {}, "whole token ids"),
        (None, {}, "whole token ids"),
        ("\ud800", {}, "not valid Unicode"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": float("nan")}, "top_p"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"max_token": 1}, "Did you mean 'max_tokens'"),
        ("a", {"stop": ["a"] * 65}, "stop strings"),
    ],
)
def test_bad_requests_are_refused(prompt, options, message):
    with pytest.raises(UserError, match=message):
        tiny_model().generate(prompt, **options)


def test_ctrl_c_interrupts_and_the_model_goes_on_working():
    model = tiny_model()
    before = model.generate([3], max_tokens=50, **GREEDY)
    for delay in (0.01, 0.013, 0.017, 0.021):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(delay, signal.raise_signal, [signal.SIGINT]).start()
            model.generate([3], max_tokens=10**7, **GREEDY)
        assert model.generate([3], max_tokens=50, **GREEDY) == before


def test_idle_threads_sleep():
    tiny_model().generate([3], max_tokens=20)
    time.sleep(0.2)
    stacks = [sys._current_frames()[thread.ident] for thread in threading.enumerate() if thread.name == "lmkiln-cpu"]
    assert stacks and all(frame.f_code.co_name == "wait" for frame in stacks)


def test_generating_on_a_cpu_imports_neither_torch_nor_numba(tmp_path):
    checkpoint.write_folder(tmp_path / "model", tiny_checkpoint(tiny_spec()))
    script = "import sys, lmkiln; lmkiln.load(sys.argv[1]).generate('a'); "
    script += "print({'torch', 'numba', 'ml_dtypes'} & set(sys.modules))"
    lmkiln.load(tmp_path / "model")  # packing does need ml_dtypes
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "model"], text=True) == "set()\n"


def test_a_continued_reply_is_the_rest_of_the_whole_one(tmp_path):
    (tmp_path / "faq.csv").write_text("question,answer\nWhere?,Behind the old mill by the river.\nWhen?,At nine.\n")
    model = lmkiln.train(tmp_path / "faq.csv", tmp_path / "bot", steps=80, model={"layers": 1, "width": 64})
    question, begun = {"role": "user", "content": "Where?"}, model.chat("Where?", max_tokens=2).text
    rest = model.chat([question, {"role": "assistant", "content": begun}], continue_final_message=True).text
    assert begun and rest and begun + rest == "Behind the old mill by the river."
    with pytest.raises(lmkiln.UserError, match="reply so far"):
        model.chat([question], continue_final_message=True)
    with pytest.raises(lmkiln.UserError, match="cannot be continued"):
        model.chat([question, {"role": "assistant", "content": "a"}], continue_final_message=True, choices=["ab"])
