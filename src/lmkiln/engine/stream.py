"""Waiting for replies: one as an iterator of text, or many as a list."""

from collections.abc import Iterator, Sequence
from typing import Self

from lmkiln.engine.request import Generation, Request
from lmkiln.engine.scheduler import Scheduler


def complete(scheduler: Scheduler, requests: Sequence[Request]) -> list[Generation]:
    """Write the replies as one batch. They end if the caller is interrupted."""
    try:
        group = scheduler.submit(requests)
        for request in requests:
            while not request.done:
                scheduler.step(group)
        return [request.result() for request in requests]
    finally:
        for request in requests:
            request.cancel()


class Stream(Iterator[str]):
    """Yields pieces of text as they are written, without reasoning or calls. Closing or dropping it ends the reply."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._request = scheduler, request
        self._group = scheduler.submit([request])

    def __next__(self) -> str:
        request = self._request
        while not request.done or request.pieces:
            if not request.pieces:
                self._scheduler.step(self._group)
            elif isinstance(piece := request.pieces.popleft(), str):
                return piece
        if request.error:
            raise request.error
        raise StopIteration

    def result(self) -> Generation:
        """The whole reply, once it is finished."""
        while not self._request.done:
            self._scheduler.step(self._group)
        return self._request.result()

    def close(self) -> None:
        self._request.cancel()

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
