"""The threads that run programs. They spin between the steps of a reply, and sleep between replies."""

import atexit
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache

import numpy as np

from lmkiln.cpu import instructions as words
from lmkiln.jit.abi import aligned_zeros
from lmkiln.jit.library import Library


def _yield_address() -> int:
    """The system call that offers this core to another thread."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Team:
    """The thread that calls `run` is one of its members."""

    def __init__(self, work: Callable[[int], int], threads: int) -> None:
        self._work = work
        control = aligned_zeros(words.LANES_AT + threads * words.LANE_WORDS, np.int64)
        self._control = control.data
        self._control[words.THREADS], self._control[words.YIELD] = threads, _yield_address()
        self._members = np.array([(control.ctypes.data, thread) for thread in range(threads)], np.int64)
        self._leader = self._members.ctypes.data
        self._running = threading.Lock()
        self._wake = threading.Event()
        self._helpers = [
            threading.Thread(target=self._help, args=(member.ctypes.data,), name="lmkiln-cpu", daemon=True)
            for member in self._members[1:]
        ]
        for helper in self._helpers:
            helper.start()
        atexit.register(self._stop)

    def run(self, program: int, length: int, finely: bool) -> None:
        """Run `length` instructions from this address. `finely` evens out long ones, at more cost for each."""
        with self._running:
            control = self._control
            control[words.PROGRAM], control[words.LENGTH] = program, length
            control[words.CLAIM_SIZE] = 1 if finely else words.SLOTS
            if not self._wake.is_set():
                self._wake.set()
            self._work(self._leader)

    def _help(self, member: int) -> None:
        control = self._control
        while not control[words.STOP]:
            self._wake.wait()
            self._work(member)
            self._wake.clear()
            if control[words.DONE] < control[words.LIMIT] * words.SLOTS * control[words.THREADS]:
                self._wake.set()  # a step began while this thread was on its way out

    def _stop(self) -> None:
        """No helper may be in compiled code while the interpreter frees what it reads."""
        self._control[words.STOP] = 1
        for helper in self._helpers:
            while helper.is_alive():
                self._wake.set()
                helper.join(0.01)


@cache
def get_team(library: Library, threads: int) -> Team:
    """Models share a team, and so take turns at the cores instead of fighting over them."""
    return Team(library.kernel("work"), threads)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=get_team.cache_clear)
