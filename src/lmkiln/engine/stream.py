"""A reply as an iterator of text."""

from collections.abc import Iterator
from typing import Self

from lmkiln.engine.request import Generation, Request
from lmkiln.engine.scheduler import Scheduler


class Stream(Iterator[str]):
    """Yields pieces of text as they are written. Closing or dropping it ends the reply."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._request = scheduler, request
        scheduler.submit(request)

    def __next__(self) -> str:
        request = self._request
        while not (request.pieces or request.done):
            self._scheduler.step()
        if request.pieces:
            return request.pieces.popleft()
        if request.error:
            raise request.error
        raise StopIteration

    def result(self) -> Generation:
        """The whole reply, once it is finished."""
        while not self._request.done:
            self._scheduler.step()
        return self._request.result()

    def close(self) -> None:
        self._request.cancel()

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
