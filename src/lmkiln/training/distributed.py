"""The processes of a run that torchrun started. Alone, every method does the obvious thing."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lmkiln.errors import UserError
from lmkiln.nn.devices import resolve_device
from lmkiln.system.progress import counted

Result = TypeVar("Result")


@dataclass(frozen=True)
class World:
    rank: int = 0
    count: int = 1
    local_count: int = 1  # on this machine

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, decide: Callable[[], Result]) -> Result:
        """Run `decide` in the first process. All get its result, or its complaint."""
        if self.count == 1:
            return decide()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [decide()]
            except UserError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        result: Result = outcome[0]
        return result

    def total(self, values: torch.Tensor) -> torch.Tensor:
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def greatest(self, *values: float) -> list[float]:
        """On the CPU, so that a GPU is not waited for."""
        if self.count == 1:
            return list(values)
        agreed = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(agreed, dist.ReduceOp.MAX)
        return agreed.tolist()


def own_device(name: str) -> torch.device:
    """This process's part of what the user named. NCCL needs a card for each process, and gloo cannot serve mps."""
    device, processes = resolve_device(name), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or device.type == "cpu":
        return device
    if device.type == "mps":
        if name != "auto":
            raise UserError("Several processes cannot train on mps. Run without torchrun, or use --device cpu.")
        return torch.device("cpu")
    if device.index is not None and processes == 1:
        return device
    if device.index is not None:
        raise UserError(f"{processes} processes cannot share {name}. Choose their cards with CUDA_VISIBLE_DEVICES.")
    if processes > (cards := torch.cuda.device_count()):
        raise UserError(
            f"This machine has {counted(cards, 'GPU')} for {processes} processes, and each needs its own. "
            f"Use --nproc-per-node {cards}, or --device cpu."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def joined(device_name: str) -> Iterator[tuple[World, torch.device]]:
    """Join the other processes, if there are any, and take this one's device."""
    count, device = int(os.environ.get("WORLD_SIZE", 1)), own_device(device_name)
    if count == 1:
        yield World(), device
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # Gloo's threads end with the last reference to their group, and one that outlives the interpreter aborts the
    # process. This module would keep the group in its default arguments, if it were first imported while there is one.
    import_module("torch.distributed.nn")
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield World(dist.get_rank(), count, int(os.environ.get("LOCAL_WORLD_SIZE", 1))), device
    finally:
        gc.collect()  # DDP's reducer holds the group too
        dist.destroy_process_group()
