"""Which requests are running, and the memory of their KV caches."""

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from operator import attrgetter

from lmkiln.core.executor import CACHE_BLOCK, Executor
from lmkiln.engine.prefix_cache import SHORTEST_PREFIX, Entry, Found, PrefixCache, shared_length
from lmkiln.engine.request import Request
from lmkiln.errors import UserError
from lmkiln.jit.abi import round_up

MAX_BATCH = 64  # requests; a step of this many is bound by arithmetic, so more would only slow each reply
_RESERVED_SEATS = 32  # beyond the batch, for the first request of a group: a large call cannot shut others out
_RUNNING_CACHE_BYTES = 4 << 30  # half the memory of a small laptop
_REPLY_ROOM = 512  # tokens; most replies are shorter, whatever their limit, and a cache that fills up is doubled
_CHAT_ROOM = 1024  # the least for a chat that has come back, so that its next turns need no copy
_SMALL_SHARE = 1 / 32  # of the caches' memory. Twice that is kept free for requests that need no more
_is_done = attrgetter("done")


class Group:
    """The requests of one call. Groups take turns to join the batch."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self.waiting = deque(requests)
        self.thread = threading.get_ident()


class Batch:
    """Caches count at their capacity. Together they stay within `limit` bytes, unless one request runs alone."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.limit = _RUNNING_CACHE_BYTES
        self.prefixes = PrefixCache()
        self.running: dict[Request, Group] = {}  # the oldest first

    def _free_bytes(self) -> int:
        return self.limit - sum(request.cache.nbytes for request in self.running if request.cache)

    @property
    def takes_snapshots(self) -> bool:
        """Only for the sake of later prompts, and only with memory to spare."""
        return bool(self.prefixes.limit) and self._free_bytes() > self.limit // 2

    def _capacity(self, tokens: int) -> int:
        return round_up(min(tokens, self._executor.spec.context), CACHE_BLOCK)

    def admit(self, groups: Sequence[Group]) -> None:
        """Take one request from each group in turn, for as long as there are seats and memory."""
        seated = set(self.running.values())
        turns = deque(sorted((group for group in groups if group.waiting), key=seated.__contains__))
        large_must_wait = False  # behind an earlier one, or that one might never find room
        while turns:
            group = turns.popleft()
            if len(self.running) >= MAX_BATCH + (0 if group in seated else _RESERVED_SEATS):
                return
            request = group.waiting[0]
            if not request.done and request not in self.running:  # Ctrl-C may have come just after it joined
                capacity = self._capacity(min(request.most_cached, len(request.window) + _REPLY_ROOM))
                size = self._executor.cache_bytes(capacity)
                large, free = size > _SMALL_SHARE * self.limit, self._free_bytes()
                if large:
                    free = 0 if large_must_wait else free - int(2 * _SMALL_SHARE * self.limit)
                if self.running and size > free:
                    large_must_wait = True
                    continue
                if self._follows(request):
                    continue
                self.running[request] = group
                seated.add(group)
                self._give_cache(request, capacity, free)
            group.waiting.popleft()
            if group.waiting:
                turns.append(group)

    def _follows(self, request: Request) -> bool:
        """Whether another request is still reading a long prefix that this one could then copy."""
        for other in self.running if self.prefixes.limit else ():
            if other.cache and other.cache.length + 1 < len(other.window):
                shared = min(shared_length(other.window, request.window), len(request.window) - 1)
                if shared - other.cache.length > (SHORTEST_PREFIX if other.cache.forgets else 4 * SHORTEST_PREFIX):
                    other.branches.add(shared)
                    return True
        return False

    def _give_cache(self, request: Request, capacity: int, free: int) -> None:
        """One that starts with as much of the request's window as another cache holds."""
        others = (Entry(other.window, other.cache, 0) for other in self.running if other.cache)
        found = self.prefixes.find(request.window, others)
        if found and found.shared >= found.length + SHORTEST_PREFIX:
            request.branches.add(found.shared)  # a third prompt may well part there too
        if found and found.continued:
            if capacity == found.cache.capacity or (capacity < found.cache.capacity and found.cache.nbytes <= free):
                found.cache.trim(found.length)
                request.cache = found.cache
                return
            roomy = self._capacity(max(_CHAT_ROOM, 2 * capacity))
            if self._executor.cache_bytes(roomy) <= min(free, self.prefixes.limit):
                capacity = roomy
        self._allocate(request, capacity, found)

    def _allocate(self, request: Request, capacity: int, start: Found | None) -> None:
        try:
            cache = self._executor.new_cache(capacity)
        except (MemoryError, UserError) as error:
            request.fail(error)
            return
        if start:
            cache.copy_from(start.cache, start.length)
        request.cache = cache

    def grow(self, request: Request) -> None:
        """Double a full cache. For want of memory, the newest requests go back to wait, and are read again later."""
        old = request.cache
        assert old is not None
        capacity = self._capacity(min(request.most_cached, 2 * old.capacity))
        while self._executor.cache_bytes(capacity) - old.nbytes > self._free_bytes() and len(self.running) > 1:
            newest, group = next(reversed(self.running.items()))
            group.waiting.appendleft(newest)
            newest.cache = None
            del self.running[newest]
            if newest is request:
                return
        self._allocate(request, capacity, Found(old, old.length, old.length, continued=True))

    def retire(self) -> bool:
        """Let the finished requests go, and say whether there were any."""
        finished = list(filter(_is_done, self.running))
        for request in finished:
            if request.cache is not None and request.error is None:
                prompt_length = len(request.window) - len(request.tokens)
                self.prefixes.keep(Entry(request.window, request.cache, prompt_length))
            request.cache = None
            del self.running[request]
        return bool(finished)

    def restart(self) -> None:
        """Forget every cache, and let the running requests join again."""
        for request, group in reversed(self.running.items()):
            request.cache = None
            group.waiting.appendleft(request)
        self.running = {}
        self.prefixes.clear()
