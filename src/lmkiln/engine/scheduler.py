"""Continuous batching: requests join and leave between steps, and long prompts are prefilled in chunks.

Whoever waits for a reply runs the next step, for everybody. A step has three parts: schedule, run and update.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter, itemgetter

import numpy as np

from lmkiln.core.cache import KVCache
from lmkiln.core.executor import MOST_UNSURE, Chunk, Executor
from lmkiln.engine.batch import Batch, Group
from lmkiln.engine.prefix_cache import SHORTEST_PREFIX
from lmkiln.engine.request import Request
from lmkiln.engine.stand_in import stand_in_for
from lmkiln.system.processes import watch_forks

_PREFIX_CACHE_BYTES = 128 << 20  # a few chats, for a model in someone else's program; the server keeps more
_ROWS_BESIDE_DECODING = 256  # so that a long prompt does not stall the replies under way
_SHORT_PROMPT = 128  # tokens; a chat's question, with its template
_OLDEST_PROMPTS_SHARE = 1 / 4  # of a step's rows, so that a stream of short prompts cannot starve a long one

Scheduled = tuple[Request, Chunk, list[int]]  # with the guessed tokens that end the chunk
_chunk, _waiting = itemgetter(1), attrgetter("waiting")


class Scheduler:
    def __init__(self, executor: Executor, prefix_cache: bool = True) -> None:
        self._executor, spec = executor, executor.spec
        self._context, self.max_rows = spec.context, executor.max_rows
        self.choices = min(spec.vocab_size, spec.output_vocab_size)  # only what the model can read back
        self._guess_cost = executor.extra_token_cost
        self.batch = Batch(executor)
        self.keep_prefixes(_PREFIX_CACHE_BYTES if prefix_cache else 0)
        self._groups: list[Group] = []  # any thread appends, and only the stepping one removes
        self._set_up_threading()
        watch_forks(self)

    def _set_up_threading(self) -> None:
        self._stepping = threading.RLock()  # for its `release`, which knows the owner
        self._turnstile = threading.Lock()  # without it, a thread that steps in a loop would starve `exclusive`
        self._main_thread = threading.main_thread().ident

    def after_fork(self) -> None:
        """Another thread may have been in the middle of a step, and nobody here waits for its replies."""
        self._set_up_threading()
        self._main_thread = threading.get_ident()
        self.batch.restart()
        self._groups = [group for group in self._groups if group.thread == self._main_thread]

    def keep_prefixes(self, size: int) -> None:
        """Keep this many bytes of finished replies' caches."""
        self.batch.prefixes.limit = size

    @property
    def busy(self) -> bool:
        return bool(self._groups)

    @property
    def waiting(self) -> int:
        return sum(len(group.waiting) for group in self._groups[:])

    def submit(self, requests: Iterable[Request]) -> Group:
        group = Group(requests)
        self._groups.append(group)
        return group

    def step(self, own: Group | None = None) -> None:
        """Run one step, or wait a moment for the thread that is running one. `own` is what the caller waits for.

        Python runs signal handlers in the main thread, so any line there may raise an exception that is meant for
        its caller alone. That thread therefore steps only for its own group, and otherwise has a stand-in do it.
        """
        in_main = threading.get_ident() == self._main_thread
        try:
            with self._turnstile:
                if not self._stepping.acquire(True, 0.002):
                    return
            groups = self._groups[:]
            if not in_main or groups == [own]:
                self._step(groups, raising=in_main)
                return
        finally:
            try:  # noqa: SIM105  # `suppress` would leave a moment for a signal to come before the release
                self._stepping.release()
            except RuntimeError:
                pass
        stand_in_for(self.step)

    @contextmanager
    def exclusive(self) -> Iterator[Executor]:
        """The executor, between two steps."""
        with self._turnstile, self._stepping:
            yield self._executor

    def _step(self, groups: list[Group], raising: bool) -> None:
        """An error fails the requests that it concerns. If `raising`, they are all the caller's, who gets it now."""
        joining = any(map(_waiting, groups))
        try:
            if joining:
                self.batch.retire()
                self.batch.admit(groups)
            if scheduled := self._schedule():
                logits = self._executor.run(list(map(_chunk, scheduled)))
                self._update(scheduled, logits, raising)
        except Exception as error:
            for request in self.batch.running:
                if not request.done:
                    request.fail(error)
            if raising:
                raise
        finally:
            if self.batch.retire() or joining or not self.batch.running:
                self._drop_finished(groups)

    def _schedule(self) -> list[Scheduled]:
        """A token and any guesses for each reply under way, and the rows that are left for prompts."""
        decoding: list[Request] = []
        prefilling: list[Request] = []
        for request in list(self.batch.running):
            if request.constraint is not None and not request.tokens and request.cache is not None:
                request.fast_forward()  # what a reply must start with is read with its prompt
            if request.cache is not None and not request.done:
                if len(request.window) > self._context:
                    request.slide()
                elif len(request.window) > request.cache.capacity:
                    self.batch.grow(request)  # takes caches only from this request and from later ones
            cache, window = request.cache, request.window
            if cache is None or request.done:
                continue
            if cache.length >= len(window):
                cache.trim(len(window) - 1)  # guesses were wrong, or Ctrl-C came before the sampling
            (decoding if request.tokens and cache.length + 1 == len(window) else prefilling).append(request)

        scheduled: list[Scheduled] = []
        spare = (_ROWS_BESIDE_DECODING if decoding else self.max_rows) - len(decoding)
        least_chance = self._guess_cost * len(self.batch.running)  # a guess delays everyone, and helps one
        for request in decoding:
            guesses: list[int] = []
            if least_chance < 1 and request.proposer and request.cache:
                room = min(request.most_cached, request.cache.capacity) - len(request.window)
                guesses = request.proposer.propose(request.tokens, least_chance, min(spare, room))
                spare -= len(guesses)
            chunk = Chunk([request.window[-1], *guesses], request.cache, 1 + len(guesses), len(guesses), 0, request.top)
            scheduled.append((request, chunk, guesses))
        return scheduled + _prefill_chunks(prefilling, spare) if prefilling else scheduled

    def _update(self, scheduled: list[Scheduled], logits: np.ndarray, raising: bool) -> None:
        """Sample each request's next token, and go on for as long as its guesses were right."""
        row = 0
        for request, chunk, guesses in scheduled:
            try:
                if not request.tokens and chunk.cache and chunk.cache.forgets and self.batch.takes_snapshots:
                    _snapshot(request, chunk.cache)
                for place in range(chunk.outputs):
                    request.advance(logits[row + place, : self.choices])
                    if request.done or place == len(guesses) or request.tokens[-1] != guesses[place]:
                        break
                if request.constraint is not None and chunk.outputs:
                    request.fast_forward()
            except Exception as error:
                if raising:
                    raise
                request.fail(error)
            row += chunk.outputs

    def _drop_finished(self, groups: list[Group]) -> None:
        seated = set(self.batch.running.values())
        for group in groups:
            if not group.waiting and group not in seated:
                self._groups.remove(group)
        if not self._groups:
            self._executor.release_memory()


def _snapshot(request: Request, cache: KVCache) -> None:
    """Where another prompt has parted from this one, and at its end, where a chat's next turn may."""
    if cache.length in request.branches or cache.length == len(request.window) >= SHORTEST_PREFIX:
        cache.snapshot()


def _prefill_chunks(requests: list[Request], rows: int) -> list[Scheduled]:
    """Share out rows between prompts, which come oldest first. The one with the least left to read is served first."""
    unread = {request: len(request.window) - request.cache.length for request in requests if request.cache}
    if min(unread.values()) <= _SHORT_PROMPT and max(unread.values()) > rows:
        rows = min(rows, _ROWS_BESIDE_DECODING)  # its first token comes at the end of this step
    shares = dict.fromkeys(unread, 0)
    shares[requests[0]] = min(unread[requests[0]], int(rows * _OLDEST_PROMPTS_SHARE))
    rows -= shares[requests[0]]
    for request in sorted(unread, key=unread.__getitem__):
        more = min(rows, unread[request] - shares[request])
        shares[request], rows = shares[request] + more, rows - more
    scheduled: list[Scheduled] = []
    for request, count in shares.items():
        if count:
            start = len(request.window) - unread[request]
            if request.cache and request.cache.forgets:
                count = min([count, *(branch - start for branch in request.branches if branch > start)])
            last = count == unread[request]
            # Some templates write a prompt's last few tokens otherwise once they are history.
            unsure = min(count, MOST_UNSURE) if last and not request.tokens else 0
            chunk = Chunk(request.window[start : start + count], request.cache, int(last), unsure, 0, request.top)
            scheduled.append((request, chunk, []))
    return scheduled
