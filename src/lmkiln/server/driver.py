"""The one thread that steps the engine for every client."""

import asyncio
import threading
import time
from collections.abc import Sequence

from lmkiln.engine.request import Request
from lmkiln.engine.scheduler import Scheduler
from lmkiln.server import limits
from lmkiln.server.errors import busy

# Text is sent this often, not at each token: a network write takes a core from the engine for a moment.
_SEND_SECONDS = 0.04


class Ticket:
    """One HTTP request's sequences. `news` is set when they are finished, or have text to stream."""

    def __init__(self, requests: Sequence[Request], streaming: bool) -> None:
        self.requests, self.streaming = requests, streaming
        self.news = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self.told = 0.0
        if self.done:
            self.news.set()

    @property
    def done(self) -> bool:
        return all(request.done for request in self.requests)

    def cancel(self) -> None:
        for request in self.requests:
            request.cancel()


class Driver:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        scheduler.keep_prefixes(limits.PREFIX_CACHE_BYTES)
        self._tickets: set[Ticket] = set()
        self._work = threading.Event()
        threading.Thread(target=self._drive, name="lmkiln-engine", daemon=True).start()

    def check_room(self, count: int) -> None:
        if sum(len(ticket.requests) for ticket in self._tickets.copy()) + count > limits.QUEUE:
            raise busy()

    def submit(self, requests: Sequence[Request], streaming: bool) -> Ticket:
        self.check_room(len(requests))
        ticket = Ticket(requests, streaming)
        self.scheduler.submit(requests)
        self._tickets.add(ticket)
        self._work.set()
        return ticket

    def _drive(self) -> None:
        while self._work.wait():
            self._work.clear()
            while self._tickets or self.scheduler.busy:
                self.scheduler.step()
                self._tell()

    def _tell(self) -> None:
        now = time.monotonic()
        for ticket in self._tickets.copy():
            if done := ticket.done:
                self._tickets.discard(ticket)
            due = ticket.streaming and now - ticket.told > _SEND_SECONDS
            if done or (due and any(request.pieces for request in ticket.requests)):
                ticket.told = now
                if not ticket.loop.is_closed():
                    ticket.loop.call_soon_threadsafe(ticket.news.set)
