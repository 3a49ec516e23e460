"""Shares a kernel's tasks out between the threads that call it with the same job."""

from collections.abc import Callable
from typing import Any

from lmkiln.jit.atomics import atomic_add
from lmkiln.jit.vector import view


def team_member(work: Callable[..., None], decode: Callable[[int], Any]) -> Callable[[int], int]:
    def run(job: int) -> int:
        header = view(job, "i64")  # the next task, the next thread's number, the number of tasks
        op, thread = decode(job + 24), atomic_add(header + 1, 1)
        while True:
            task = atomic_add(header, 1)
            if task >= header[2]:
                return 0
            work(op, task, header[2], thread)

    return run
