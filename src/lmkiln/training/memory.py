"""Fitting a batch to the machine: threads, micro-batches, and recomputing in place of keeping."""

from collections.abc import Mapping
from typing import Any

from lmkiln.core.spec import Spec
from lmkiln.errors import UserError
from lmkiln.system.progress import quantity
from lmkiln.training.machine import Machine

_MOST_WORKERS = 4  # more would queue for Python's lock
_WORKER_TOKENS = 512  # fewer would not keep one busy
_CACHED_TOKENS = 2048  # for each thread: past the size of its caches, a larger micro-batch is only slower
_USABLE_SHARE = 0.8  # a margin for the allocator's gaps, and for what the estimate below leaves out
_KEPT = {"attention": 1, "conv": 2, "deltanet": 10}  # for the backward pass, in multiples of a mixer's projection
_RUNTIME_BYTES = 1 << 30  # for Python, torch and the data; a small run's whole peak is about half of this


def fit_batch(
    machine: Machine, spec: Spec, length: int, trained: int, chosen: Mapping[str, Any], longest: int = 0
) -> dict[str, Any]:
    """Settings for batches of sequences of this `length`, with `trained` parameters that learn.

    A few batches may have sequences of up to `longest` tokens instead, of which a worker takes fewer at once.
    """
    batch_size, total = chosen["batch_size"], spec.num_parameters()
    if batch_size < machine.ranks:
        raise UserError(f"train.batch_size {batch_size} is too small to share between {machine.ranks} processes.")
    most = min(_MOST_WORKERS, batch_size, max(1, batch_size * length // _WORKER_TOKENS))
    workers = max(count for count in range(1, most + 1) if machine.threads % count == 0)
    # Each worker has a copy of the gradients, which for a large model costs more than it gains.
    workers = chosen.get("workers", workers if machine.device == "cpu" and machine.ranks == 1 and trained < 5e7 else 1)

    # Weights and their 16-bit copies; two moments, gradients, and what saving them takes.
    fixed = 6 * total + (16 + 4 * workers) * trained + _RUNTIME_BYTES
    value_bytes = 4 if machine.precision == "f32" else 2
    # What the widest layer keeps of a token for the backward pass: its projections, and the float32 residual stream.
    projections = max(
        sum(block.mixer.in_widths) * _KEPT[block.mixer.module] + block.mlp.up_width for block in spec.blocks
    )
    layer = 2 * value_bytes * (projections + spec.width) + 12 * spec.width

    def sequence_bytes(tokens: int, recompute: bool) -> int:
        # On a GPU, packed examples need a mask, which the layers share. mps has no fused attention to learn
        # through, and so keeps every head's weights and their gradient.
        mask = 0 if machine.device == "cpu" else (1 + value_bytes) * tokens
        whole_layer = layer + (2 * value_bytes * spec.heads * tokens if machine.device == "mps" else 0)
        kept = whole_layer + 8 * spec.layers * spec.width if recompute else spec.layers * whole_layer
        return int(workers) * tokens * (kept + mask)

    room, longest = _USABLE_SHARE * machine.memory - fixed, max(length, longest)
    recompute = chosen.get("recompute", sequence_bytes(longest, False) > room)
    if (needed := sequence_bytes(longest, recompute)) > room:
        raise UserError(
            f"Training {quantity(total)} parameters on sequences of {longest} takes "
            f"{quantity((fixed + needed) / _USABLE_SHARE)}B, and this {machine.device} has "
            f"{quantity(machine.memory)}B. Choose a smaller size, context or train.sequence_length."
        )
    fitting = min(batch_size, int(room * longest / length // needed))
    if machine.device == "cpu":
        fitting = min(fitting, max(1, _CACHED_TOKENS * machine.threads // workers // length))
    if chosen.get("kept_tokens"):
        fitting = min(fitting, max(1, chosen["kept_tokens"] // length))
    return {"micro_batch_size": fitting, "recompute": recompute, "workers": workers, "precision": machine.precision}
