"""A study's runs, one at a time on each device, and each in a new process so that its speed and memory are its own.

A worker reads a job a line on stdin, and answers with a line when it has ended. It imports torch once, and on Linux
forks for each run. multiprocessing starts in the worker because in our process it would run a user's script again.
"""

import json
import multiprocessing
import os
import queue
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from subprocess import PIPE
from typing import Any

import torch

from lmkiln.errors import UserError
from lmkiln.study import runner
from lmkiln.study.runner import Job
from lmkiln.system.processes import python_module


def run_jobs(
    jobs: Sequence[Callable[[str, int], Job]], device: torch.device, threads: int
) -> Generator[tuple[int, str], None, None]:
    """Each job is made for a device and a number of threads. When it ends, yields its index and what it printed.

    Closing the iterator, or Ctrl-C, makes the runs under way save and stop.
    """
    every_card = device.type == "cuda" and device.index is None
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if every_card else [str(device)]
    waiting, ended = iter(enumerate(jobs)), queue.SimpleQueue[tuple[str, int, str]]()
    with ExitStack() as stack:
        workers = {name: stack.enter_context(_worker()) for name in devices[: len(jobs)]}

        def start_next(name: str) -> None:
            for index, make in islice(waiting, 1):
                job = make(name, max(1, threads // len(devices)))
                threading.Thread(target=wait_for, args=(name, index, job), daemon=True).start()

        def wait_for(name: str, index: int, job: Job) -> None:
            ended.put((name, index, workers[name](job)))

        for name in workers:
            start_next(name)
        left = len(jobs)
        while left:
            with suppress(queue.Empty):
                name, index, printed = ended.get(timeout=0.2)  # Windows sees Ctrl-C only between waits
                yield index, printed
                start_next(name)
                left -= 1


@contextmanager
def _worker() -> Iterator[Callable[[Job], str]]:
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
    with (
        tempfile.TemporaryFile() as printed,
        python_module(__name__, stdin=PIPE, stdout=PIPE, stderr=printed, environment=environment) as process,
    ):

        def carry_out(job: Job) -> str:
            assert process.stdin and process.stdout
            with suppress(OSError, ValueError):  # it is gone, or has been closed
                start = printed.tell()
                process.stdin.write(json.dumps(job.model_dump(mode="json")).encode() + b"\n")
                process.stdin.flush()
                process.stdout.readline()
                printed.seek(start)
                return printed.read().decode(errors="replace").strip()
            return ""

        try:
            yield carry_out
        except BaseException:
            if sys.platform != "win32":  # there it would kill, and the console passes Ctrl-C on itself
                process.terminate()
                process.wait()
            raise


def _run(line: bytes) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        runner.run(Job.model_validate(json.loads(line)))
    except (UserError, OSError, KeyboardInterrupt) as error:
        sys.exit(str(error))


def _serve() -> None:
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # on the way out, a daemon is sent SIGTERM and waited for
    answers = os.dup(1)
    os.dup2(2, 1)  # what a plug-in prints is not an answer
    for line in sys.stdin.buffer:
        child = context.Process(target=_run, args=(line,), daemon=True)
        child.start()
        child.join()
        os.write(answers, b"\n")


if __name__ == "__main__":
    _serve()
