"""Continuous batching: requests join and leave between steps, and long prompts are read in chunks.

There is no thread of its own. Whoever waits for a reply runs the next step, for everybody.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from lmkiln.engine.prefixes import SHORTEST_PREFIX, Entry, Prefixes, shared_length
from lmkiln.engine.request import Request
from lmkiln.executor import Chunk, Executor

MAX_BATCH = 64
_RUNNING_CACHE_BYTES = 4 << 30  # a request waits for room, unless it would run alone
_PREFIX_CACHE_BYTES = 128 << 20
_ROWS_BESIDE_DECODING = 256  # so that a long prompt does not stall the replies under way


class Scheduler:
    def __init__(self, executor: Executor, prefix_cache: bool = True, prompt_lookup: bool = True) -> None:
        self._executor, spec = executor, executor.spec
        self._context, self.max_rows = spec.context, executor.max_rows
        self.choices = min(spec.vocab_size, spec.output_vocab_size)  # only what the model can read back
        self.max_batch = MAX_BATCH
        self._guess_cost = executor.extra_token_cost if prompt_lookup else float("inf")
        self.token_limit = _RUNNING_CACHE_BYTES // executor.cache_bytes_per_token
        self.prefixes = Prefixes(executor)
        self.keep_prefixes(_PREFIX_CACHE_BYTES if prefix_cache else 0)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self._stepping = threading.Lock()
        self._turnstile = threading.Lock()  # without it, a thread that steps in a loop would starve `exclusive`

    def keep_prefixes(self, size: int) -> None:
        """Keep this many bytes of finished replies' caches."""
        self.prefixes.token_limit = -(-size // self._executor.cache_bytes_per_token)

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def step(self) -> None:
        """Run one step, or wait a moment for the thread that is running one."""
        with self._turnstile:
            if not self._stepping.acquire(timeout=0.002):
                return
        try:
            if self.waiting:
                self._admit()
            self._run()
        finally:
            self._stepping.release()

    @contextmanager
    def exclusive(self) -> Iterator[Executor]:
        """The executor, between two steps."""
        with self._turnstile, self._stepping:
            yield self._executor

    def _admit(self) -> None:
        self._retire()
        while self.waiting and len(self.running) < self.max_batch:
            request = self.waiting[0]
            if not request.done and request not in self.running:  # Ctrl-C may have come just after it joined
                used = sum(other.capacity for other in self.running)
                if (used and used + request.capacity > self.token_limit) or self._follows(request):
                    return
                try:
                    known = [Entry(other.window, other.cache, 0) for other in self.running if other.cache]
                    request.cache = self.prefixes.cache_for(request.window, request.capacity, known)
                except Exception as error:
                    request.fail(error)
                self.running.append(request)
            self.waiting.popleft()

    def _follows(self, request: Request) -> bool:
        """Whether another request is still reading a long prefix that this one could then copy."""
        return bool(self.prefixes.token_limit) and any(
            shared_length(other.window, request.window) - other.cache.length > 4 * SHORTEST_PREFIX
            for other in self.running
            if other.cache and not other.tokens
        )

    def _run(self) -> None:
        chunks: list[Chunk] = []
        sampling: list[tuple[Request, list[int]]] = []
        decoding = bool(self.running and self.running[0].tokens)
        spare = (_ROWS_BESIDE_DECODING if decoding else self.max_rows) - len(self.running)
        least_chance = self._guess_cost * len(self.running)  # a guess delays everyone, and helps one
        for request in self.running:
            cache, window = request.cache, request.window
            if request.done or cache is None:
                continue
            if len(window) > self._context:
                # Every cached key has seen the tokens that go, so the rest is read again. Dropping half
                # at once makes that one token read for each token written.
                del window[: len(window) - self._context // 2]
                cache.length = 0
            elif cache.length >= len(window):
                cache.length = len(window) - 1  # guesses were wrong, or Ctrl-C came before the sampling
            tokens, guesses = window[cache.length : cache.length + 1 + spare], []
            last = cache.length + len(tokens) == len(window)
            if least_chance < 1 and request.tokens and len(tokens) == 1 and last:
                guesses = request.lookup.guess(request.tokens, least_chance, min(spare, request.capacity - len(window)))
            spare -= len(tokens) + len(guesses) - 1
            chunks.append(Chunk(tokens + guesses, cache, last + len(guesses)))
            if last:
                sampling.append((request, guesses))
        try:
            logits = self._executor.run(chunks)[:, : self.choices] if chunks else None
        except Exception as error:
            for request in self.running:
                request.fail(error)
        else:
            row = 0
            for request, guesses in sampling:
                try:
                    for place in range(len(guesses) + 1):
                        request.advance(logits[row + place])  # type: ignore[index]
                        if request.done or place == len(guesses) or request.tokens[-1] != guesses[place]:
                            break
                except Exception as error:
                    request.fail(error)
                row += len(guesses) + 1
        self._retire()

    def _retire(self) -> None:
        for request in [request for request in self.running if request.done]:
            if request.cache is not None and request.error is None:
                self.prefixes.keep(Entry(request.window, request.cache, len(request.window) - len(request.tokens)))
            request.cache = None
            self.running.remove(request)
