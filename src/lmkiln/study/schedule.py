"""Hands a study's runs to this process's workers until all have a result, whoever made it."""

import logging
import queue
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from lmkiln.errors import UserError
from lmkiln.study.runner import Job, read_score
from lmkiln.study.sharing import Alone
from lmkiln.study.workers import Worker

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2  # Windows sees Ctrl-C only between waits


class Pending(NamedTuple):
    title: str
    place: Path  # the run's folder
    unit: str  # of its score
    job: Callable[[Path, str, int], Job]  # for a folder, a device and a number of threads


@contextmanager
def workers_on(device: torch.device, threads: int) -> Iterator[list[Worker]]:
    """One for each card, unless one is named. Leaving the block makes the runs under way save and stop."""
    every_card = device.type == "cuda" and device.index is None
    devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if every_card else [str(device)]
    with ExitStack() as stack:
        workers = []
        for name in devices:
            workers.append(Worker(name, max(1, threads // len(devices)), stack.enter_context(tempfile.TemporaryFile())))
            stack.callback(workers[-1].stop)
        yield workers


def carry_out(groups: Sequence[list[Pending]], workers: Sequence[Worker], claims: Alone) -> None:
    """One worker does all the runs of a group. A run that is killed is resumed once."""
    runs = [run for group in groups for run in group]
    left = {run.place: run for run in runs if read_score(run.place) is None}
    # Each worker's runs, with the folders to train them in. While it is busy, that is with the first.
    lines = {worker: deque[tuple[Pending, Path]]() for worker in workers}
    busy, killed, ended = set[Worker](), set[Path](), queue.SimpleQueue[tuple[Worker, str]]()

    def take_group() -> list[tuple[Pending, Path]]:
        for group in (group for group in groups if any(run.place in left for run in group)):
            if folders := claims.claim([run.place for run in group]):
                return [(run, folder) for run, folder in zip(group, folders, strict=True) if run.place in left]
        return []

    def on_end(worker: Worker, complaint: str) -> None:
        ended.put((worker, complaint))

    def settle(worker: Worker, complaint: str) -> None:
        busy.remove(worker)
        run, folder = lines[worker][0]
        if read_score(folder) is not None:
            claims.publish(folder, run.place)
        if read_score(run.place) is not None:
            lines[worker].popleft()
        elif complaint or run.place in killed:
            raise UserError(f"The run {run.title} stopped: {complaint or 'it was killed twice. Is memory short?'}")
        else:
            log.warning(f"The run {run.title} was killed, and is resumed.")
            killed.add(run.place)

    while left:
        for worker in (worker for worker in workers if worker not in busy):
            lines[worker] = deque([each for each in lines[worker] if each[0].place in left] or take_group())
            if lines[worker]:
                run, folder = lines[worker][0]
                worker.start(run.job(folder, worker.device, worker.threads), partial(on_end, worker))
                busy.add(worker)
        with suppress(queue.Empty):
            settle(*ended.get(timeout=_POLL_SECONDS if len(busy) < len(workers) else 5 * _POLL_SECONDS))
        if len(busy) < len(workers):  # looking through the folders would take time from a run
            for run, result in [(run, result) for run in left.values() if (result := read_score(run.place))]:
                del left[run.place]
                score = "diverged" if result.score is None else f"{result.score:.4f} {run.unit}"
                log.info(f"[{len(runs) - len(left)}/{len(runs)}] {run.title}: {score}")
    for worker in busy:  # another process has finished the same run
        worker.stop()
