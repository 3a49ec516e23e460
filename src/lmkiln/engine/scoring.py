"""Runs of the model that write nothing: logits, final states and scores for tokens that are given."""

import operator
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from lmkiln.core.executor import MAX_LOGIT_ROWS, Chunk
from lmkiln.engine.prefix_cache import shared_length
from lmkiln.engine.sampler import log_normalisers
from lmkiln.engine.scheduler import Scheduler


class Scores(NamedTuple):
    logprobs: np.ndarray
    likeliest: np.ndarray  # whether no other token was likelier


def prefill(scheduler: Scheduler, tokens: Sequence[int], first: int = 0, hidden: bool = False) -> Iterator[np.ndarray]:
    """The outputs at positions from `first` on, some rows at a time. Others may use the model in between."""
    with scheduler.exclusive() as executor:
        cache = executor.new_cache(len(tokens))
    start = 0
    while start < len(tokens):
        end = min(len(tokens), start + executor.max_rows)
        if not hidden:
            end = min(end, max(start, first) + MAX_LOGIT_ROWS)
        with scheduler.exclusive():
            chunk = Chunk(tokens[start:end], cache, max(0, end - max(start, first)))
            outputs = executor.run([chunk], hidden).copy()
        yield outputs
        start = end


def next_logits(scheduler: Scheduler, prompts: Sequence[list[int]]) -> Iterator[np.ndarray]:
    """The logits after each prompt. What one shares with the one before is not read again."""
    with scheduler.exclusive() as executor:
        cache = executor.new_cache(max(map(len, prompts)))
    shared = [min(shared_length(earlier, tokens), len(tokens) - 1) for earlier, tokens in pairwise([[], *prompts])]
    for tokens, start, branch in zip(prompts, shared, [*shared[1:], 0], strict=True):
        with scheduler.exclusive():
            cache.trim(start)
        for stop in (branch if cache.forgets else 0, len(tokens)):
            while (end := min(stop, cache.length + executor.max_rows)) > cache.length:
                with scheduler.exclusive():
                    logits = executor.run([Chunk(tokens[cache.length : end], cache, int(end == len(tokens)))]).copy()
                    if end == branch:
                        cache.snapshot()
        yield logits[0]


def _scored(logits: np.ndarray, targets: Sequence[int]) -> Scores:
    logprobs = logits[np.arange(len(logits)), targets] - log_normalisers(logits)
    return Scores(logprobs, logits.argmax(axis=1) == targets)


def score_endings(scheduler: Scheduler, texts: Sequence[tuple[list[int], int]]) -> Iterator[Scores]:
    """For each text's tokens and a count, the scores of that many last ones. Short texts share a run."""
    sizes = [(len(tokens) - 1, count) for tokens, count in texts]
    for start, end in runs_that_fit(sizes, (scheduler.max_rows, MAX_LOGIT_ROWS)):
        some = texts[start:end]
        targets = [token for tokens, count in some for token in tokens[len(tokens) - count :]]
        if len(some) > 1:
            with scheduler.exclusive() as executor:
                parts = [_scored(executor.run([Chunk(tokens[:-1], None, count) for tokens, count in some]), targets)]
        else:
            (tokens, count), left = some[0], iter(targets)
            rows = prefill(scheduler, tokens[:-1], len(tokens) - 1 - count)
            parts = [_scored(logits, list(islice(left, len(logits)))) for logits in rows]
        bounds = np.cumsum([count for _, count in some])[:-1]
        yield from map(Scores, *(np.split(np.concatenate(column), bounds) for column in zip(*parts, strict=True)))


def score_choices(
    scheduler: Scheduler, questions: Sequence[tuple[list[int], list[list[int]]]], context: int
) -> list[list[Scores]]:
    """For each start, the scores of each of its endings. A text that outgrows `context` loses its first tokens."""

    def shares_its_start(start: list[int], endings: list[list[int]]) -> bool:
        longest = max(map(len, endings))
        fits = longest <= MAX_LOGIT_ROWS // len(endings) and len(start) + longest <= min(context, scheduler.max_rows)
        return fits and len(endings) > 1 and len(start) > 1

    sharing = [number for number, question in enumerate(questions) if shares_its_start(*question)]
    scores: dict[int, list[Scores]] = {}
    sizes = [
        (max(len(questions[at][0]), sum(map(len, questions[at][1]))), sum(map(len, questions[at][1]))) for at in sharing
    ]
    for first, last in runs_that_fit(sizes, (scheduler.max_rows, MAX_LOGIT_ROWS)):
        some = [questions[number] for number in sharing[first:last]]
        scores |= zip(sharing[first:last], _after_shared_starts(scheduler, some), strict=True)
    rest = [question for number, question in enumerate(questions) if number not in scores]
    whole = score_endings(
        scheduler, [((start + end)[-context - 1 :], len(end)) for start, ends in rest for end in ends]
    )
    return [scores.get(at) or list(islice(whole, len(endings))) for at, (_, endings) in enumerate(questions)]


def _after_shared_starts(
    scheduler: Scheduler, questions: Sequence[tuple[list[int], list[list[int]]]]
) -> Iterator[list[Scores]]:
    """One run reads each start but its last token, and another all the endings, on copies of those caches."""
    with scheduler.exclusive() as executor:
        caches = [[executor.new_cache(len(start) + len(end)) for end in endings] for start, endings in questions]
        executor.run([Chunk(start[:-1], own[0], 0) for (start, _), own in zip(questions, caches, strict=True)])
        chunks = []
        for (start, endings), (first, *others) in zip(questions, caches, strict=True):
            for cache in others:
                cache.copy_from(first, first.length)
            chunks += [
                Chunk([start[-1], *end[:-1]], cache, len(end))
                for end, cache in zip(endings, (first, *others), strict=True)
            ]
        ends = [end for _, endings in questions for end in endings]
        scored = _scored(executor.run(chunks), [token for end in ends for token in end])
    split = map(Scores, *(np.split(column, np.cumsum(list(map(len, ends)))[:-1]) for column in scored))
    return (list(islice(split, len(endings))) for _, endings in questions)


def runs_that_fit(sizes: Sequence[tuple[int, ...]], limits: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """The bounds of runs of items whose sizes sum to within the limits. One that is too large stands alone."""
    start, room = 0, limits
    for index, size in enumerate(sizes):
        if index > start and any(map(operator.gt, size, room)):
            yield start, index
            start, room = index, limits
        room = tuple(map(operator.sub, room, size))
    if sizes:
        yield start, len(sizes)
