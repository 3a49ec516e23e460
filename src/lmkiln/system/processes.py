"""Child processes: those that run a module of this package, and those that a user's program forks."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result")


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Called in a forked child, where only the thread that forked is left."""


_fork_aware: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def watch_forks(watcher: ForkAware) -> None:
    _fork_aware.add(watcher)


def _tell_of_fork() -> None:
    for watcher in list(_fork_aware):
        watcher.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_tell_of_fork)


class ForkSafeLock:
    """A lock that is free in a forked child. A plain one stays held there, by a thread that no longer exists."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        watch_forks(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def python_module(
    name: str, *arguments: str, environment: Mapping[str, str] = os.environ, **options: Any
) -> "subprocess.Popen[bytes]":
    """It finds modules where this process does, but none in the current folder. `options` are Popen's."""
    search_path = os.pathsep.join(filter(None, sys.path))
    command = [sys.executable, "-P", "-m", name, *arguments]
    return subprocess.Popen(command, env={**environment, "PYTHONPATH": search_path}, **options)


@contextmanager
def collector_paused() -> Iterator[None]:
    """While many small objects are made and kept, Python's cycle collector would visit them all again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


_stack_size_lock = ForkSafeLock()


def on_large_stack(work: Callable[[], Result], size: int = 255 << 20) -> Result:
    """For a library that recurses as deep as its input goes. Only the pages that it touches take memory."""
    with ThreadPoolExecutor(1) as pool:
        with _stack_size_lock:
            usual = threading.stack_size(size)  # Windows takes less than 256 MiB
            try:
                running = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return running.result()
