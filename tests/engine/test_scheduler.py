"""Sharing one model: fairness, memory, signals and forks."""

import os
import signal
import threading
from weakref import WeakSet

import pytest
from helpers import random_tokens, tiny_model

GREEDY = {"temperature": 0, "ignore_eos": True}
needs_posix = pytest.mark.skipif(os.name == "nt", reason="needs fork and SIGALRM")


def prompts(model, count, length):
    return [random_tokens(model.spec, length, seed=seed).tolist() for seed in range(count)]


def watched(model, monkeypatch):
    """The tokens in each run, and a function that gives the bytes that caches have allocated now."""
    with model.scheduler.exclusive() as executor:
        run, new_cache, sizes, caches = executor.run, executor.new_cache, [], WeakSet()
    monkeypatch.setattr(
        executor, "run", lambda chunks: sizes.append(sum(len(each[0]) for each in chunks)) or run(chunks)
    )
    monkeypatch.setattr(executor, "new_cache", lambda size: (caches.add(cache := new_cache(size)), cache)[1])
    if model.runtime.backend == "torch":
        return sizes, lambda: executor._pool.nbytes
    return sizes, lambda: sum(cache.nbytes for cache in caches)


@pytest.mark.parametrize("shared", [0, 1000])
def test_a_short_prompt_is_answered_in_its_first_step_behind_long_ones(shared, monkeypatch):
    model = tiny_model(context=2000, layers=1)
    sizes, _ = watched(model, monkeypatch)
    waiting = [model.stream([7] * shared + prompt[shared:], max_tokens=1) for prompt in prompts(model, 16, 1500)]
    model.generate([1, 2, 3], max_tokens=1)
    assert len(sizes) == 1
    assert all(stream.result().prompt_tokens == 1500 for stream in waiting)


def test_a_call_that_fills_the_batch_does_not_shut_out_the_next(monkeypatch):
    model, stop = tiny_model(context=64, layers=1), threading.Event()
    sizes, _ = watched(model, monkeypatch)
    large = threading.Thread(target=lambda: (model.generate([[1]] * 200, max_tokens=150, **GREEDY), stop.set()))
    large.start()
    while not sizes:
        stop.wait(0.001)
    model.generate([2], max_tokens=2, **GREEDY)
    assert len(sizes) < 150
    large.join()


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_kept_prefixes_stay_within_the_bytes_that_they_are_allowed(backend, monkeypatch):
    model, budget = tiny_model(backend=backend, context=2000), 2 << 20
    sizes, allocated = watched(model, monkeypatch)
    model.scheduler.keep_prefixes(budget)
    for prompt in prompts(model, 70, 20):
        model.generate(prompt, max_tokens=2, **GREEDY)
        assert allocated() <= 1.01 * budget
    model.generate(prompts(model, 64, 300), max_tokens=2, **GREEDY)
    assert budget / 2 < allocated() <= 1.01 * budget
    for _ in range(2):
        model.generate([7] * 100, max_tokens=1)
    assert sizes[-1] == 1  # so the cache is in use


def test_a_generous_limit_on_tokens_reserves_nothing(monkeypatch):
    model = tiny_model(context=32_768, layers=1)
    _, allocated = watched(model, monkeypatch)
    next(stream := model.stream([1], max_tokens=32_000, **GREEDY))
    assert 0 < allocated() < 1 << 20
    stream.close()


def test_replies_that_outgrow_the_memory_take_turns_and_come_out_the_same(monkeypatch):
    model, options = (
        tiny_model(precision="int8", context=1400, layers=1),
        {"max_tokens": 1200, "seed": 1, "ignore_eos": True},
    )
    expected = model.generate(asked := prompts(model, 4, 20), **options)
    model = tiny_model(precision="int8", context=1400, layers=1, prefix_cache=False)
    _, allocated = watched(model, monkeypatch)
    with model.scheduler.exclusive() as executor:
        run, limit = executor.run, executor.cache_bytes(2560)
    model.scheduler.batch.limit, peaks = limit, []
    monkeypatch.setattr(executor, "run", lambda chunks: peaks.append((allocated(), len(chunks))) or run(chunks))
    assert model.generate(asked, **options) == expected
    assert max(peaks)[0] <= limit and {count for _, count in peaks} >= {1, 2, 4}


@needs_posix
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_child_that_is_forked_while_a_thread_generates_can_generate(backend, monkeypatch):
    model, inside, forked = tiny_model(backend=backend), threading.Event(), threading.Event()
    expected = model.generate([3], max_tokens=20, **GREEDY)
    with model.scheduler.exclusive() as executor:
        run, parent = executor.run, os.getpid()

    def run_after_the_fork(chunks):
        if os.getpid() == parent:
            inside.set()
            forked.wait()
        return run(chunks)

    monkeypatch.setattr(executor, "run", run_after_the_fork)
    other = threading.Thread(target=lambda: model.generate([4], max_tokens=5, **GREEDY))
    other.start()
    inside.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(model.generate([3], max_tokens=20, **GREEDY) != expected)
        finally:
            os._exit(2)
    forked.set()
    other.join()
    assert os.waitpid(child, 0)[1] == 0


@needs_posix
@pytest.mark.parametrize("company", [True, False])
def test_an_exception_from_a_signal_handler_reaches_its_own_caller_alone(company):
    def give_up(*_):
        raise TimeoutError

    model, options = tiny_model(layers=1), GREEDY | {"max_tokens": 6000}
    expected, others = model.generate([4], **options), []
    before = signal.signal(signal.SIGALRM, give_up)
    try:
        if company:  # a reply that another thread has begun, and will come back for
            begin = threading.Thread(target=lambda: others.append(model.stream([4], **options)))
            begin.start()
            begin.join()
        for delay in range(30):
            with pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, 0.002 + delay / 7000)
                model.generate([3], max_tokens=50_000, **GREEDY)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert (others[0].result() if company else model.generate([4], **options)) == expected
