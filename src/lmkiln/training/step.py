"""One step of learning, shared between threads, micro-batches and processes.

On a CPU, each worker thread takes its own share of the batch through a replica of the model. A small model's
activations then stay in one core's cache, where splitting every operation would move them between cores.
"""

import copy
import ctypes
import gc
import platform
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from lmkiln.errors import UserError
from lmkiln.jit.target import current_target
from lmkiln.nn import ops
from lmkiln.nn.devices import DTYPES, autocast, compiled
from lmkiln.nn.fused.int16 import Int16Ops
from lmkiln.nn.fused.ops import FusedOps, fully_fused
from lmkiln.nn.plugins import MakeOptimizer
from lmkiln.training.data.batches import Batch
from lmkiln.training.distributed import World
from lmkiln.training.objective import JointObjective, Objective
from lmkiln.training.optimizer import Plugged, make_groups
from lmkiln.training.settings import TrainSettings

Result = TypeVar("Result")
Inputs = dict[str, Tensor]
MicroBatchWork = Callable[[int, int, Inputs], Tensor]  # of a worker, the first row's number, and the rows


class StepRunner:
    """Use it in a `with` block, inside which it owns torch's threads and random numbers."""

    def __init__(
        self,
        objective: Objective,
        settings: TrainSettings,
        device: torch.device,
        threads: int,
        world: World,
        optimizer: MakeOptimizer | None = None,
    ) -> None:
        self.objective, self.settings, self.device, self.world = objective.to(device), settings, device, world
        spec = objective.model.spec
        objective.model.recompute, objective.model.kept_tokens = settings.recompute, settings.kept_tokens
        self._fusing = device.type == "cpu" and settings.precision != "f16" and not settings.compile
        # torch's own dropout draws from one generator, in whatever order threads reach it.
        repeatable = not spec.dropout or fully_fused(objective.model)
        workers = settings.workers if self._fusing and world.count == 1 and repeatable else 1
        self._threads_each = max(1, threads // workers)
        self._replicas = [objective, *(_replicate(objective) for _ in range(workers - 1))]
        self._groups = make_groups(self._replicas, settings, optimizer)
        self._fused = [_fused_ops(settings) for _ in range(workers) if self._fusing]
        self._modules: list[Any] = list(self._replicas)
        if settings.compile:
            objective.forward = compiled(objective.forward, device)
        if world.count > 1:
            with warnings.catch_warnings(
                action="ignore", category=FutureWarning
            ):  # older torch has no other name for it
                self._modules = [nn.parallel.DistributedDataParallel(objective, broadcast_buffers=False)]
        # Small gradients would round to zero in float16. This start is a quarter of torch's own.
        self._loss_scale = torch.tensor(2.0**14 if settings.precision == "f16" else 1.0, device=device)

    @property
    def arithmetic(self) -> str:
        """What the products are taken in."""
        return "int16" if any(isinstance(each, Int16Ops) for each in self._fused) else self.settings.precision

    def __enter__(self) -> "StepRunner":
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

    def _micro_batches(self, batch: Batch, worker: int) -> list[tuple[int, Inputs]]:
        """This worker's rows on the device, each part with the number of its first row in the whole batch."""
        batch = batch.padded(self.world.count)  # DDP waits for a gradient from every process
        rows, time = batch.tokens.shape
        share, shares = self.world.rank * len(self._replicas) + worker, self.world.count * len(self._replicas)
        start, end = rows * share // shares, rows * (share + 1) // shares
        usual_time = self.settings.sequence_length or self.objective.model.spec.context
        count = -(-(end - start) // max(1, self.settings.micro_batch_size * usual_time // time))
        parts = []
        for number in range(count):
            first, last = (start + (end - start) * part // count for part in (number, number + 1))
            arrays = batch.rows(slice(first, last)).arrays()
            parts.append((first, {name: self._upload(array) for name, array in arrays.items()}))
        return parts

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
        seed, terms = xxhash.xxh3_64_intdigest(str(step).encode(), self.settings.seed), max(1, batch.terms)
        weight = self._loss_scale * (self.world.count / terms)  # DDP takes the mean over processes
        backends = [self._ops(worker, self.settings.precision) for worker in range(len(self._replicas))]

        def forward(worker: int, first: int, inputs: Inputs) -> Any:
            backends[worker].seed_dropout(seed, first)
            with ops.using(backends[worker]), autocast(self.device, self.settings.precision):
                return self._modules[worker](**inputs)

        def each_backward(backward: MicroBatchWork) -> Tensor:
            """Run it on every micro-batch, and sum what it returns."""

            def work(worker: int) -> Tensor:
                for group in (group for groups in self._groups for group in groups):
                    group.gradients[worker].zero_()
                total, parts = torch.zeros((), device=self.device), self._micro_batches(batch, worker)
                for first, inputs in parts:
                    syncing = self.world.count == 1 or first == parts[-1][0]
                    with nullcontext() if syncing else self._modules[worker].no_sync(), ops.using(backends[worker]):
                        total += backward(worker, first, inputs)
                return total

            self._seed_torch(seed)
            return torch.stack(self._each(work)).sum()

        def learn(worker: int, first: int, inputs: Inputs) -> Tensor:
            loss, reported = forward(worker, first, inputs)
            (loss * weight).backward()
            return cast(Tensor, reported.detach())

        if not isinstance(self.objective, JointObjective):
            return each_backward(learn) / terms

        # The outputs come first, then the loss's gradient for each, and only then the backward passes (Gao et al.,
        # 2021, "gradient caching"). Those run the model again, unless one micro-batch could keep its graph.
        self._seed_torch(seed)
        graphs: dict[int, Tensor] = {}
        outputs, places = self._gather(batch, forward, self.objective.output_shape, graphs)
        loss = self.objective.joint_loss(outputs.requires_grad_())
        (gradients,) = torch.autograd.grad(loss * weight, outputs)

        def pass_back(worker: int, first: int, inputs: Inputs) -> Tensor:
            own = graphs.pop(first) if first in graphs else forward(worker, first, inputs)
            own.backward(gradients[places[first] : places[first] + len(own)])
            return torch.zeros((), device=self.device)

        each_backward(pass_back)
        return loss.detach() / terms / self.world.count

    def _seed_torch(self, seed: int) -> None:
        """For dropout outside the fused kernels, and for whatever a plug-in draws."""
        if self.objective.model.spec.dropout or self.objective.model.spec.plugins:
            torch.manual_seed(seed ^ self.world.rank)

    def _gather(
        self, batch: Batch, forward: MicroBatchWork, shape: tuple[int, ...], graphs: dict[int, Tensor] | None = None
    ) -> tuple[Tensor, np.ndarray]:
        """The output of this shape for each counted place, over all processes, and where each row's first one is.

        A worker with only one micro-batch leaves its graph in `graphs`, by its first row.
        """
        places = np.r_[0, batch.padded(self.world.count).counted.sum(axis=1).cumsum()]
        outputs = torch.zeros(int(places[-1]), *shape, device=self.device)

        def work(worker: int) -> None:
            parts = self._micro_batches(batch, worker)
            for first, inputs in parts:
                with torch.set_grad_enabled(graphs is not None and len(parts) == 1):
                    own = forward(worker, first, inputs)
                outputs[places[first] : places[first] + len(own)] = own.detach()
                if graphs is not None and own.requires_grad:
                    graphs[first] = own

        self._each(work)
        return self.world.total(outputs), places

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

    def evaluate(self, batch: Batch, function: Callable[..., Tensor], shape: tuple[int, ...]) -> Tensor:
        """What `function(objective, **arrays)` gives for each counted place, as floats of this shape."""

        def forward(worker: int, first: int, inputs: Inputs) -> Tensor:
            with self._evaluating(worker, self.settings.precision) as replica:
                return function(replica, **inputs)

        return self._gather(batch, forward, shape)[0]

    def total_loss(self, batch: Batch, precision: str | None = None) -> float:
        """The summed loss, without dropout or label smoothing."""
        if isinstance(objective := self.objective, JointObjective):
            outputs = self.evaluate(batch, lambda replica, **inputs: replica.forward(**inputs), objective.output_shape)
            return float(objective.joint_loss(outputs))

        def work(worker: int) -> Tensor:
            with self._evaluating(worker, precision or self.settings.precision) as replica:
                losses = [replica.forward(**inputs)[1].cpu() for _, inputs in self._micro_batches(batch, worker)]
            return torch.tensor(losses, dtype=torch.float64).sum()

        return float(self.world.total(torch.stack(self._each(work)).sum()))

    def state(self) -> dict[str, Tensor]:
        """Everything that the next steps depend on."""
        state = {name: weight.detach() for name, weight in self.objective.named_parameters() if weight.requires_grad}
        for group in (group for groups in self._groups for group in groups):
            state |= group.state()
        return state | {"loss_scale": self._loss_scale}

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        """From what `state` gave. It uses `saved` up."""
        plugged = next((group for groups in self._groups for group in groups if isinstance(group, Plugged)), None)
        for name, tensor in self.state().items():
            if plugged and name == Plugged.STATE and name in saved:
                plugged.restore(saved.pop(name))
            elif name in saved and saved[name].size == tensor.numel():
                tensor.copy_(torch.tensor(saved.pop(name)).view_as(tensor))
            else:
                raise UserError(f"The saved state does not match the model at {name}. Train on from it with --from.")


def _fused_ops(settings: TrainSettings) -> FusedOps:
    """A run that began in int16 may go on where that is no gain."""
    if settings.products == "int16" and settings.precision == "f32" and current_target().gains_by_int16:
        return Int16Ops()
    return FusedOps(DTYPES[settings.precision])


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


def give_memory_back() -> None:
    gc.collect()
    with _memory_kept():
        pass
