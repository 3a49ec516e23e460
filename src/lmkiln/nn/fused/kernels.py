"""The entry points of the training kernels. Every thread of a team calls one with the same job."""

from collections.abc import Callable
from typing import Any

from lmkiln.jit.atomics import atomic_add
from lmkiln.jit.vector import decoder, view
from lmkiln.nn.fused import arguments, attention_kernels, row_kernels


def _team_member(work: Callable[..., None], decode: Callable[[int], Any]) -> Callable[[int], int]:
    def run(job: int) -> int:
        header = view(job, "i64")  # the next task, the next thread's number, the number of tasks
        op, thread = decode(job + 24), atomic_add(header + 1, 1)
        while True:
            task = atomic_add(header, 1)
            if task >= header[2]:
                return 0
            work(op, task, header[2], thread)

    return run


def entry_points(real: str) -> dict[str, Callable[[int], int]]:
    kernels: dict[type, Callable[..., None]] = {
        arguments.Norm: row_kernels.norm,
        arguments.Activation: row_kernels.activation,
        arguments.Add: row_kernels.add,
        arguments.Mix: row_kernels.mix,
        arguments.Loss: row_kernels.loss,
        arguments.Attention: attention_kernels.attention,
    }
    return {kind.__name__: _team_member(work, decoder(kind, real)) for kind, work in kernels.items()}
