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
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from lmkiln.data.batches import Batch
from lmkiln.nn import ops
from lmkiln.nn.devices import DTYPES, autocast, compiled
from lmkiln.nn.fused.ops import FusedOps, fully_fused
from lmkiln.spec import IGNORED
from lmkiln.training.objective import Likeness, Objective, contrastive_loss
from lmkiln.training.optimizer import make_groups
from lmkiln.training.ranks import Ranks
from lmkiln.training.settings import TrainSettings

Result = TypeVar("Result")
Forward = Callable[[int, int, list[Any]], tuple[Tensor, Tensor]]  # of a worker, a first row, and a micro-batch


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
        batch = batch.padded(self.ranks.count)  # DDP waits for a gradient from every process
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
        """Only a copy from pinned memory may be left to run on: torch keeps that alive until the copy is done."""
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor.to(self.device)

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
        draws = self.objective.model.spec.dropout or self.objective.model.spec.plugins
        if draws:
            torch.manual_seed(seed ^ self.ranks.rank)
        weight = self._loss_scale * (self.ranks.count / count)  # DDP takes the mean over processes
        backends = [self._ops(worker, self.settings.precision) for worker in range(len(self._replicas))]

        def forward(worker: int, first: int, inputs: list[Any]) -> tuple[Tensor, Tensor]:
            backends[worker].seed_dropout(seed, first)
            with ops.using(backends[worker]), autocast(self.device, self.settings.precision):
                outputs: tuple[Tensor, Tensor] = self._trainers[worker](*inputs)
            return outputs

        def learn(worker: int, backward: Callable[[int, list[Any]], Tensor]) -> Tensor:
            for group in (group for groups in self._groups for group in groups):
                group.gradients[worker].zero_()
            total, parts = torch.zeros((), device=self.device), list(self._micro_batches(batch, worker))
            for first, inputs in parts:
                syncing = self.ranks.count == 1 or first == parts[-1][0]
                with nullcontext() if syncing else self._trainers[worker].no_sync(), ops.using(backends[worker]):
                    total += backward(first, inputs)
            return total

        def separately(worker: int, first: int, inputs: list[Any]) -> Tensor:
            objective, plain = forward(worker, first, inputs)
            (objective * weight).backward()
            return plain.detach()

        if not self.objective.contrastive:
            return torch.stack(self._each(lambda worker: learn(worker, partial(separately, worker)))).sum() / count

        # Every pair's loss depends on all the others. So the vectors come first, then the loss's gradient for each,
        # and only then the backward passes (Gao et al., 2021, "gradient caching").
        graphs: dict[int, Tensor] = {}
        pairs, places = self._pair_vectors(batch, forward, graphs)
        loss = contrastive_loss(pairs.requires_grad_())
        (gradients,) = torch.autograd.grad(loss * weight, pairs)
        if draws:
            torch.manual_seed(seed ^ self.ranks.rank)  # the second forward pass must drop what the first did

        def jointly(worker: int, first: int, inputs: list[Any]) -> Tensor:
            vectors = graphs.pop(first) if first in graphs else torch.stack(forward(worker, first, inputs), dim=1)
            vectors.backward(gradients[places[first] : places[first] + len(vectors)])
            return torch.zeros((), device=self.device)

        self._each(lambda worker: learn(worker, partial(jointly, worker)))
        return loss.detach() / count / self.ranks.count

    def _pair_vectors(
        self, batch: Batch, forward: Forward, graphs: dict[int, Tensor] | None = None
    ) -> tuple[Tensor, np.ndarray]:
        """(pairs, 2, width) for the whole batch, over all processes, and the place of each row's first pair.

        A worker with one micro-batch leaves its graph in `graphs`, by its first row, and need not run it again.
        """
        places = np.r_[0, (batch.padded(self.ranks.count).targets != IGNORED).sum(axis=1).cumsum()]
        pairs = torch.zeros(int(places[-1]), 2, self.objective.model.spec.width, device=self.device)

        def work(worker: int) -> None:
            parts = list(self._micro_batches(batch, worker))
            for first, inputs in parts:
                with torch.set_grad_enabled(graphs is not None and len(parts) == 1):
                    vectors = torch.stack(forward(worker, first, inputs), dim=1)
                pairs[places[first] : places[first] + len(vectors)] = vectors.detach()
                if graphs is not None and vectors.requires_grad:
                    graphs[first] = vectors

        self._each(work)
        return self.ranks.total(pairs), places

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

    @contextmanager
    def _evaluating(self, worker: int, precision: str) -> Iterator[Objective]:
        """The worker's replica, without dropout or gradients."""
        with torch.no_grad(), ops.using(self._ops(worker, precision)), autocast(self.device, precision):
            yield self._replicas[worker].eval()
        self._replicas[worker].train()

    def total_loss(self, batch: Batch, precision: str | None = None) -> float:
        """The summed loss, without dropout or label smoothing."""

        def forward(worker: int, first: int, inputs: list[Any]) -> tuple[Tensor, Tensor]:
            with self._evaluating(worker, precision or self.settings.precision) as replica:
                return replica.forward(*inputs)

        def work(worker: int) -> Tensor:
            losses = [forward(worker, *part)[1].cpu() for part in self._micro_batches(batch, worker)]
            return torch.tensor(losses, dtype=torch.float64).sum()

        if self.objective.contrastive:
            return float(contrastive_loss(self._pair_vectors(batch, forward)[0]))
        return float(self.ranks.total(torch.stack(self._each(work)).sum()))

    def text_vectors(self, batch: Batch) -> Tensor:
        """(texts, width), in the order of their targets, for a model that is learning to embed."""
        places = np.r_[0, (batch.padded(self.ranks.count).targets != IGNORED).sum(axis=1).cumsum()]
        found = torch.zeros(int(places[-1]), self.objective.model.spec.width, device=self.device)

        def work(worker: int) -> None:
            with self._evaluating(worker, self.settings.precision) as replica:
                for first, (tokens, targets, segments) in self._micro_batches(batch, worker):
                    vectors, firsts = cast(Likeness, replica).vectors(tokens, segments)
                    vectors = vectors[targets.flatten()[firsts] != IGNORED]
                    found[places[first] : places[first] + len(vectors)] = vectors

        self._each(work)
        return self.ranks.total(found)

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
