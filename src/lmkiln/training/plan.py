"""The one rule that picks a run's size and settings from the data, the device and the budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, gcd, log2
from typing import Any

from lmkiln.errors import UserError, validated
from lmkiln.presets import get_preset, get_size, make_spec
from lmkiln.progress import quantity
from lmkiln.spec import Spec
from lmkiln.training.settings import TrainSettings

BYTES_PER_TOKEN = 3.2  # a guess, for before there is a tokenizer
# (layers, width), each about half as large again as the one before.
_LADDER = (
    *((1, 64), (2, 64), (1, 128), (2, 128), (3, 128), (4, 128), (3, 192), (4, 192), (6, 192), (5, 256), (8, 256)),
    *((6, 384), (9, 384), (8, 512), (12, 512), (12, 640), (12, 768), (18, 768), (16, 1024), (24, 1024)),
)
_MOST_WORKERS = 4  # more would queue for Python's lock
_WORKER_TOKENS = 512  # fewer would not keep one busy
_START_SECONDS = 3.0


@dataclass(frozen=True)
class Machine:
    device: str
    precision: str
    threads: int
    ranks: int
    memory: int
    peak_flops: float | None  # of one process; None when no setting may depend on a timing


@dataclass(frozen=True)
class Brief:
    """The budget, the machine, and whatever the user has fixed."""

    machine: Machine
    seconds: float | None
    preset: str
    model: Mapping[str, Any]
    train: Mapping[str, Any]
    size: str | None = None

    def batch_size(self, spec: Spec) -> int:
        """Larger models learn well from larger batches, and a GPU needs them to be busy."""
        tokens = 2048 * 2 ** max(0, round(log2(body_size(spec) / 1e6) / 2))
        tokens = tokens * 8 if self.machine.device != "cpu" else tokens
        return int(self.train.get("batch_size") or max(self.machine.ranks, tokens // spec.context))

    def steps(self, spec: Spec) -> int:
        """How many steps the budget should buy."""
        machine, fixed = self.machine, self.train.get("steps")
        if self.seconds is None or machine.peak_flops is None:
            return int(fixed or 1)
        tokens = self.batch_size(spec) * spec.context / machine.ranks
        weights = body_size(spec) + spec.width * spec.output_vocab_size
        flops = tokens * (6 * weights + 8 * spec.layers * spec.width * spec.context) + 12 * body_size(spec) * spec.width
        if machine.device == "cpu":
            seconds = flops / (0.65 * machine.peak_flops) + 0.0008 * spec.layers
        else:
            seconds = max(flops / (0.25 * machine.peak_flops), 0.0015 * spec.layers + 0.004)
        steps = ceil(max(self.seconds - _START_SECONDS, self.seconds / 3) / seconds)
        return min(steps, fixed or steps)

    def tokens(self, spec: Spec) -> int:
        return self.steps(spec) * self.batch_size(spec) * spec.context


def body_size(spec: Spec) -> int:
    """The parameters of the layers."""
    return spec.num_parameters(non_embedding=True) - (0 if spec.tied else spec.width * spec.output_vocab_size)


def choose_spec(brief: Brief, data_bytes: int, vocab_size: int | None = None, **defaults: Any) -> Spec:
    """The largest model that the budget can feed enough tokens to, and that the data can support."""
    data_tokens, chosen = data_bytes / BYTES_PER_TOKEN, None
    for layers, width in _LADDER:
        shape = defaults | {"layers": layers, "width": width} | get_size(brief.size)
        spec = _spec_at(brief, shape, data_tokens, vocab_size)
        size = body_size(spec)
        enough = size * 2.5 * (size / 5e5) ** 0.3
        if chosen and (brief.tokens(spec) < enough or size > 4e5 + 8 * data_tokens):
            break
        chosen = spec
    assert chosen is not None
    return chosen


def _spec_at(brief: Brief, shape: dict[str, Any], data_tokens: float, vocab_size: int | None) -> Spec:
    """Fill in around a shape, and around what the user has fixed."""
    given = dict(brief.model)
    sizes = {name: _whole(given[name], name) for name in ("width", "heads", "kv_heads", "head_size") if name in given}
    kv_heads, width = sizes.get("kv_heads", 1), sizes.get("width", shape["width"])
    if "heads" not in sizes and ("heads" not in shape or sizes):
        size = sizes.get("head_size") or gcd(64, width // kv_heads)
        shape["heads"] = max(1, width // size // kv_heads) * kv_heads if size >= 8 else kv_heads
    heads = sizes.get("heads", shape.get("heads", 1))
    if "width" not in sizes and width % (2 * heads):
        shape["width"] = max(1, round(width / heads / 32)) * 32 * heads
    scale = shape["layers"] * width**2 / (3 * 128**2)
    shape.setdefault("context", 256 if scale < 8 else 512 if scale < 100 else 1024)
    if vocab_size is None:
        # A token should occur often enough to be learnt, and the head should not outweigh the layers.
        vocab_size = 2 ** round(log2(min(max(512, data_tokens / 150), 2900 * scale**0.35, 32768)))
        given.setdefault("vocab_size", vocab_size)
    elif _whole(given.setdefault("vocab_size", vocab_size), "vocab_size") < vocab_size:
        raise UserError(f"The tokenizer has {vocab_size} ids, which model.vocab_size {given['vocab_size']} cannot hold.")
    spec = make_spec(brief.preset, **shape | given)
    if vocab_size > spec.output_vocab_size < spec.vocab_size:
        raise UserError(f"model.output_vocab_size must be at least the tokenizer's size, {spec.vocab_size}.")
    return spec


def _whole(value: Any, name: str) -> int:
    if not str(value).isdigit() or int(value) < 1:
        raise UserError(f"The setting model.{name} cannot be {value!r}: it must be a whole number from 1.")
    return int(value)


def most_epochs(data_tokens: int) -> float:
    """Past this many passes, even a model that is kept from memorising has nothing left to learn."""
    return min(120.0, max(30.0, 60 * (data_tokens / 3e5) ** 0.2))


def choose_settings(brief: Brief, spec: Spec, data_tokens: int, **defaults: Any) -> TrainSettings:
    """The more often the data will be seen, the harder the model is kept from memorising it."""
    batch_size, steps = brief.batch_size(spec), brief.steps(spec)
    epoch_steps = data_tokens / (batch_size * spec.context)
    chosen: dict[str, Any] = {"seconds": brief.seconds, "early_stop": brief.seconds is not None}
    if brief.seconds is not None:
        chosen["steps"] = max(100, ceil(most_epochs(data_tokens) * epoch_steps))
        steps = min(steps, chosen["steps"])
    epochs = steps / epoch_steps
    adamw = (defaults | dict(brief.train)).get("optimizer") == "adamw"
    lr = 0.002 * 128 / spec.width if adamw else 0.015
    chosen |= {
        "lr": lr,
        "adam_lr": round(0.01 * (128 / spec.width) ** 0.5, 5),
        # Decay forgets with a time scale of 1 / (lr * decay) steps.
        "weight_decay": round(min(2.0, 1 / (0.015 * min(steps, 1.5 * epoch_steps) + 1e-9)), 4),
        "warmup_steps": min(100 if adamw else 10, steps // 10),
        "noise": round(min(0.4, 0.06 * max(0.0, log2(epochs / 1.5))), 3),
        "short_start": spec.context >= 128 and spec.positions == "rotary",
    }
    return finish_settings(brief, spec, chosen | dict(get_preset(brief.preset).train) | defaults)


def finish_settings(brief: Brief, spec: Spec, chosen: Mapping[str, Any], trained: int | None = None) -> TrainSettings:
    """Fit the batch to the machine, then let the user's settings win. `trained` counts the parameters that learn."""
    machine = brief.machine
    batch_size = brief.train.get("batch_size", chosen.get("batch_size", brief.batch_size(spec)))
    if batch_size < machine.ranks:
        raise UserError(f"train.batch_size {batch_size} is too small to share between {machine.ranks} processes.")
    most = min(_MOST_WORKERS, batch_size, max(1, batch_size * spec.context // _WORKER_TOKENS))
    workers = max(count for count in range(1, most + 1) if machine.threads % count == 0)
    if machine.device != "cpu" or machine.ranks > 1 or spec.num_parameters() > 200e6:
        workers = 1
    workers = brief.train.get("workers", workers)

    total = spec.num_parameters()
    fixed = 6 * total + (16 + 4 * workers) * (total if trained is None else trained)
    room = 0.8 * machine.memory - fixed - (1 << 30)
    value_bytes = 4 if brief.train.get("precision", machine.precision) == "f32" else 2
    inside = value_bytes * (2 * sum(spec.qkv_widths) + 2 * spec.up_width + 2 * spec.width) + 12 * spec.width
    kept, recomputed = (spec.context * size for size in (spec.layers * inside, inside + 8 * spec.layers * spec.width))
    recompute = brief.train.get("recompute", workers * kept > room)
    fitting = int(room // (workers * (recomputed if recompute else kept)))
    if fitting < 1:
        needed = (fixed + (1 << 30) + workers * (recomputed if recompute else kept)) / 0.8
        raise UserError(
            f"Training {quantity(total)} parameters at a context of {spec.context} takes {quantity(needed)}B, "
            f"and this {machine.device} has {quantity(machine.memory)}B. Choose a smaller size or context."
        )
    if machine.device == "cpu":  # past the size of the caches, a larger micro-batch is only slower
        fitting = min(fitting, max(1, 1024 * machine.threads // workers // spec.context))
    fitted = {"batch_size": batch_size, "micro_batch_size": min(fitting, batch_size), "recompute": recompute}
    fitted |= {"workers": workers, "precision": machine.precision}
    return validated(TrainSettings, dict(chosen) | fitted | dict(brief.train), "train")
