"""One step of learning, shared between threads, micro-batches and processes.

On a CPU, each worker thread takes its own share of the batch through a replica of the model. A small model's
activations then stay in one core's cache, where splitting every operation would move them between cores.
"""

import copy
import ctypes
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from lmkiln.data.batches import Batch
from lmkiln.nn import ops
from lmkiln.nn.devices import DTYPES, autocast, compiled
from lmkiln.nn.fused.ops import FusedOps, fully_fused
from lmkiln.spec import IGNORED
from lmkiln.training.objective import Objective
from lmkiln.training.optimizer import make_groups
from lmkiln.training.ranks import Ranks
from lmkiln.training.settings import TrainSettings

Result = TypeVar("Result")


class Learner:
    """Use it in a `with` block, inside which it owns torch's threads and random numbers."""

    def __init__(
        self, objective: Objective, settings: TrainSettings, device: torch.device, threads: int, ranks: Ranks
    ) -> None:
        self.objective, self.settings, self.device, self.ranks = objective.to(device), settings, device, ranks
        spec = objective.model.spec
        objective.model.recompute = settings.recompute
        self._fusing = device.type == "cpu" and settings.precision != "f16" and not settings.compile
        # torch's own dropout draws from one generator, in whatever order threads reach it.
        repeatable = not spec.dropout or fully_fused(objective.model)
        workers = settings.workers if self._fusing and ranks.count == 1 and repeatable else 1
        self._threads_each = max(1, threads // workers)
        self._replicas = [objective, *(_replicate(objective) for _ in range(workers - 1))]
        self._groups = make_groups(self._replicas, settings)
        self._fused = [FusedOps(DTYPES[settings.precision]) for _ in range(workers) if self._fusing]
        self._trainers: list[Any] = list(self._replicas)
        if settings.compile:
            objective.forward = compiled(objective.forward, device)  # type: ignore[method-assign]
        if ranks.count > 1:
            self._trainers = [nn.parallel.DistributedDataParallel(objective, broadcast_buffers=False)]
        self._loss_scale = torch.tensor(2.0**14 if settings.precision == "f16" else 1.0, device=device)

    def __enter__(self) -> "Learner":
        self._exit = ExitStack()
        self._exit.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
        self._exit.callback(torch.set_num_threads, torch.get_num_threads())
        self._exit.enter_context(_memory_kept())
        torch.set_num_threads(self._threads_each)
        self._pools = [  # one for each, so that a replica stays with its thread and core
            self._exit.enter_context(
                ThreadPoolExecutor(1, "lmkiln-worker", torch.set_num_threads, (self._threads_each,))
            )
            for _ in self._replicas[1:]
        ]
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def _each(self, work: Callable[[int], Result]) -> list[Result]:
        others = [pool.submit(work, worker) for worker, pool in enumerate(self._pools, 1)]
        try:
            return [work(0), *(other.result() for other in others)]
        except BaseException:
            wait(others)
            raise

    def _micro_batches(self, batch: Batch, worker: int) -> Iterator[tuple[int, list[Any]]]:
        """This worker's rows on the device, with the number of the first in the whole batch."""
        rows, time = batch.tokens.shape
        share, shares = self.ranks.rank * len(self._replicas) + worker, self.ranks.count * len(self._replicas)
        start, end = rows * share // shares, rows * (share + 1) // shares
        most = max(
            1,
            self.settings.micro_batch_size
            * (self.settings.sequence_length or self.objective.model.spec.context)
            // time,
        )
        count = -(-(end - start) // most)
        for number in range(count):
            first, last = (start + (end - start) * part // count for part in (number, number + 1))
            yield (first, [None if part is None else self._upload(part) for part in batch.rows(slice(first, last))])

    def _upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    def _ops(self, worker: int, precision: str) -> ops.Ops:
        """A timed run starts on plain torch rather than wait for the kernels to compile."""
        if not self._fusing or precision != self.settings.precision:
            return ops.PLAIN
        fused = self._fused[worker]
        return fused if self.settings.seconds is None or fused.library.ready else ops.PLAIN

    def warm_up(self, batch: Batch) -> None:
        """Compile whatever a step needs, and change nothing that is learnt."""
        for fused in self._fused:
            fused.library.load()
        self.find_gradients(batch, 0)

    def find_gradients(self, batch: Batch, step: int) -> Tensor:
        """Return this process's part of the batch's mean loss."""
        seed, count = xxhash.xxh3_64_intdigest(str(step).encode(), self.settings.seed), max(1, batch.counted)
        if self.objective.model.spec.dropout or self.objective.model.spec.plugins:
            torch.manual_seed(seed ^ self.ranks.rank)
        weight = self._loss_scale * (self.ranks.count / count)  # DDP takes the mean over processes

        def work(worker: int) -> Tensor:
            trainer, backend = self._trainers[worker], self._ops(worker, self.settings.precision)
            for group in (group for groups in self._groups for group in groups):
                group.gradients[worker].zero_()
            total, parts = torch.zeros((), device=self.device), list(self._micro_batches(batch, worker))
            for first, inputs in parts:
                backend.seed_dropout(seed, first)
                quiet = trainer.no_sync() if self.ranks.count > 1 and first != parts[-1][0] else nullcontext()
                with quiet, ops.using(backend):
                    with autocast(self.device, self.settings.precision):
                        objective, plain = trainer(*inputs)
                    (objective * weight).backward()
                total += plain.detach()
            return total

        return torch.stack(self._each(work)).sum() / count

    @torch.no_grad()
    def update(self, step: int, schedule: float) -> None:
        """Apply the gradients. Nothing here waits for a GPU."""
        squares = self._each(lambda worker: [group.gather() for group in self._groups[worker]])
        norm = torch.stack([square for each in squares for square in each]).sum().sqrt() / self._loss_scale
        scale = (self.settings.clip / (norm + 1e-12)).clamp(max=1) if self.settings.clip else torch.ones_like(norm)
        scale /= self._loss_scale
        if self.settings.precision == "f16":  # an overflow costs this step's gradient, and halves the scale
            scale = torch.where(norm.isfinite(), scale, 0)
            self._loss_scale *= torch.where(norm.isfinite(), 2 ** (1 / 500), 0.5)
            for group in self._groups[0]:
                group.gradients[0].nan_to_num_(0, 0, 0)
        self._each(lambda worker: [group.update(step, schedule, scale) for group in self._groups[worker]])  # type: ignore[func-returns-value]

    def total_loss(self, batch: Batch, precision: str | None = None) -> float:
        """The summed loss, without dropout or label smoothing."""
        precision = precision or self.settings.precision

        @torch.no_grad()
        def work(worker: int) -> Tensor:
            replica = self._replicas[worker].eval()
            with ops.using(self._ops(worker, precision)), autocast(self.device, precision):
                losses = [replica.forward(*inputs)[1].cpu() for _, inputs in self._micro_batches(batch, worker)]
            replica.train()
            return torch.tensor(losses, dtype=torch.float64).sum()

        return float(self.ranks.total(torch.stack(self._each(work)).sum()))

    @torch.no_grad()
    def recited(self, batch: Batch) -> int:
        """How many of the packed examples greedy decoding would give exactly: each target is the likeliest token."""
        model, right = self.objective.model.eval(), 0
        for rows in np.array_split(np.arange(len(batch.tokens)), -(-batch.tokens.size // 2048)):
            tokens, targets, segments = (self._upload(part[rows]) for part in batch if part is not None)
            counted = targets != IGNORED
            with ops.using(self._ops(0, self.settings.precision)), autocast(self.device, self.settings.precision):
                chosen = (model.hidden(tokens, segments=segments)[counted] @ model.head_weight.T).argmax(-1)
            examples = (segments + tokens.shape[1] * torch.arange(len(rows), device=self.device)[:, None])[counted]
            right += len(examples.unique()) - len(examples[chosen != targets[counted]].unique())
        model.train()
        return right

    def state(self) -> dict[str, Tensor]:
        """Live tensors: everything that the next steps depend on."""
        state = {name: weight.detach() for name, weight in self.objective.named_parameters() if weight.requires_grad}
        for group in (group for groups in self._groups for group in groups):
            state |= group.state()
        return state | {"loss_scale": self._loss_scale}


def _replicate(objective: Objective) -> Objective:
    """The same weights, with gradients of its own."""
    shared: dict[int, Any] = {id(buffer): buffer for buffer in objective.buffers()}
    shared |= {id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in objective.parameters()}
    return copy.deepcopy(objective, shared)


@contextmanager
def _memory_kept() -> Iterator[None]:
    """Stop glibc from giving each step's tensors back to the system, to fault them in again in the next."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, trim_threshold, top_pad, mmap_max = ctypes.CDLL(None), -1, -2, -4
    for option, value in ((trim_threshold, 2**31 - 1), (top_pad, 64 << 20), (mmap_max, 0)):
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in ((trim_threshold, 64 << 20), (top_pad, 128 << 10), (mmap_max, 65536)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)
