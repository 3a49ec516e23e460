"""A study's runs, each in a new process so that its speed and memory are its own.

A worker reads a job a line on stdin, and answers with a line when it has ended. It imports torch once, and on Linux
forks for each run. multiprocessing starts in the worker because in our process it would run a user's script again.
"""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from subprocess import PIPE
from typing import IO, Any

from lmkiln.errors import UserError
from lmkiln.study import runner
from lmkiln.study.runner import Job
from lmkiln.system.processes import python_module
from lmkiln.training.tasks import task_class


class Worker:
    """Does one job at a time on its device. Its process starts with the first, and again if it has died."""

    def __init__(self, device: str, threads: int, printed: IO[bytes]) -> None:
        self.device, self.threads, self._printed = device, threads, printed
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, job: Job, on_end: Callable[[str], None]) -> None:
        """Another thread calls `on_end` with the run's complaint: none if it finished, or was killed."""
        if self._process is None or self._process.poll() is not None:
            self.stop()
            environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
            self._process = python_module(
                __name__, stdin=PIPE, stdout=PIPE, stderr=self._printed, environment=environment
            )
        process = self._process
        threading.Thread(target=lambda: on_end(self._carry_out(process, job)), daemon=True).start()

    def _carry_out(self, process: "subprocess.Popen[bytes]", job: Job) -> str:
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError):  # it is gone, or has been stopped
            start = self._printed.tell()
            process.stdin.write(json.dumps(job.model_dump(mode="json")).encode() + b"\n")
            process.stdin.flush()
            failed = process.stdout.readline() == b"failed\n"
            self._printed.seek(start)
            printed = self._printed.read().decode(errors="replace").strip()
            return printed if failed else ""
        return ""

    def stop(self) -> None:
        """A run that is under way saves itself first."""
        if process := self._process:
            if sys.platform != "win32":  # there it would kill, and the console passes Ctrl-C on itself
                process.terminate()
                process.wait()
            with suppress(OSError), process:
                self._process = None


def _run(job: Job) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        runner.run(job)
    except (UserError, OSError, KeyboardInterrupt) as error:
        sys.exit(str(error))


def _serve() -> None:
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # on the way out, a daemon is sent SIGTERM and waited for
    answers = os.dup(1)
    os.dup2(2, 1)  # what a plug-in prints is not an answer
    for line in sys.stdin.buffer:
        job = Job.model_validate(json.loads(line))
        task_class((job.manifest.training or {})["task"])  # imported once, before the fork
        child = context.Process(target=_run, args=(job,), daemon=True)
        child.start()
        child.join()
        os.write(answers, b"failed\n" if child.exitcode > 0 else b"ended\n")


if __name__ == "__main__":
    _serve()
