"""The one rule that picks a run's size and settings from the data, the device and the budget."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, gcd, log2
from typing import Any, NamedTuple

from lmkiln.errors import UserError, validated
from lmkiln.presets import get_preset, get_size, make_spec
from lmkiln.spec import Spec
from lmkiln.training.memory import Machine, fit_batch
from lmkiln.training.settings import TrainSettings

# (layers, width), each about half as large again as the one before.
_LADDER = (
    *((1, 64), (1, 128), (2, 128), (3, 128), (4, 128), (3, 192), (4, 192), (6, 192), (5, 256), (8, 256)),
    *((6, 384), (9, 384), (8, 512), (12, 512), (12, 640), (12, 768), (18, 768), (16, 1024), (24, 1024)),
)
_START_SECONDS, _COMPILE_SECONDS = 3.5, 45.0
_MUON_LR = 0.015
_PRETRAINED_SIZE = 10_000_000  # from here on, a model that is tuned has more to lose than to learn


class Tuning(NamedTuple):
    """The run goes on from a trained model."""

    lora: int | None


@dataclass(frozen=True)
class Brief:
    """The budget, the machine, and whatever the user has fixed."""

    machine: Machine
    seconds: float | None
    preset: str
    model: Mapping[str, Any]
    train: Mapping[str, Any]
    size: str | None = None
    ladder: Sequence[tuple[int, int]] = _LADDER
    tuning: Tuning | None = None

    def fixing(self, **train: Any) -> "Brief":
        """With these training settings, unless the user gave others."""
        return replace(self, train=train | dict(self.train))

    def length(self, spec: Spec) -> int:
        return int(self.train.get("sequence_length") or spec.context)

    def batch_size(self, spec: Spec, data_tokens: float = float("inf")) -> int:
        """Larger models learn well from larger batches, and a GPU needs them to be busy."""
        tokens = 2048 * (_working_size(spec) / 8e5) ** 0.5 * (1 if self.machine.device == "cpu" else 8)
        tokens = max(1024, min(tokens, data_tokens / 16))
        shares = 2 * self.machine.ranks
        return int(self.train.get("batch_size") or shares * max(1, round(tokens / self.length(spec) / shares)))

    def steps(self, spec: Spec) -> int:
        """How many steps the budget should buy."""
        machine, fixed = self.machine, self.train.get("steps")
        if self.seconds is None or machine.peak_flops is None:
            return int(fixed or 1)
        tokens = self.batch_size(spec) * self.length(spec) / machine.ranks
        products = 4 if self.tuning and self.tuning.lora else 6  # frozen weights need no gradient
        flops = tokens * (products * _working_size(spec) + 8 * spec.layers * spec.width * self.length(spec))
        if not _is_pretrained(spec, self.tuning):
            flops += 10 * body_size(spec) * spec.width  # Muon
        if machine.device == "cpu":
            seconds = flops / (0.55 * machine.peak_flops) + 0.0007 * spec.layers
        else:
            seconds = max(flops / (0.25 * machine.peak_flops), 0.0015 * spec.layers + 0.004)
        starting = _START_SECONDS + _COMPILE_SECONDS * bool(self.train.get("compile"))
        steps = ceil(max(self.seconds - starting, self.seconds / 3) / seconds)
        return min(steps, fixed or steps)

    def tokens(self, spec: Spec) -> int:
        return self.steps(spec) * self.batch_size(spec) * self.length(spec)

    def share(self, spec: Spec, data_tokens: float) -> float:
        """How much of the data is worth preparing, with room for a run that is faster than planned.

        It is a power of two, so that budgets which are alike find the same tokens in the cache.
        """
        return min(1.0, 2.0 ** ceil(log2(max(1e6, 1.5 * self.tokens(spec)) / data_tokens)))


def _is_pretrained(spec: Spec, tuning: Tuning | None) -> bool:
    return tuning is not None and (tuning.lora is not None or spec.num_parameters() > _PRETRAINED_SIZE)


def body_size(spec: Spec) -> int:
    """The parameters of the layers."""
    return spec.num_parameters(non_embedding=True) - (0 if spec.tied else spec.width * spec.output_vocab_size)


def _working_size(spec: Spec) -> int:
    """The parameters that each token is multiplied by."""
    return body_size(spec) + (spec.width * spec.output_vocab_size if spec.causal else 0)


def choose_spec(
    brief: Brief, data_bytes: int, vocab_size: int | None = None, letters: int = 0, **defaults: Any
) -> Spec:
    """The largest model that the budget can feed enough tokens to, and that the data can support.

    Without `vocab_size`, one is chosen, for a text that uses this many `letters` beyond ASCII.
    """
    chosen = None
    for layers, width in brief.ladder:
        shape = {"layers": layers, "width": width} | defaults | get_size(brief.size)
        spec = _spec_at(brief, shape, data_bytes, vocab_size, letters)
        size = body_size(spec)
        if chosen and (brief.tokens(spec) < 3 * size * (size / 5e5) ** 0.2 or size > 4.4e5 + 2.5 * data_bytes):
            break
        chosen = spec
    assert chosen is not None
    return chosen


def _spec_at(brief: Brief, shape: dict[str, Any], data_bytes: int, vocab_size: int | None, letters: int) -> Spec:
    """Fill in around a shape, and around what the user has fixed."""
    given = dict(brief.model)
    sizes = {
        name: _whole(given[name], name)
        for name in ("layers", "width", "heads", "kv_heads", "head_size")
        if name in given
    }
    kv_heads, width = sizes.get("kv_heads", 1), sizes.get("width", shape["width"])
    if "heads" not in sizes and ("heads" not in shape or sizes.keys() - {"layers"}):
        size = sizes.get("head_size") or gcd(64, width // kv_heads)
        shape["heads"] = max(1, width // size // kv_heads) * kv_heads if size >= 8 else kv_heads
    heads = sizes.get("heads", shape.get("heads", 1))
    if "width" not in sizes and width % (2 * heads):
        shape["width"] = max(1, round(width / heads / 32)) * 32 * heads
    scale = sizes.get("layers", shape["layers"]) * width**2 / (3 * 128**2)
    shape.setdefault("context", 128 if data_bytes < 60_000 else 256 if scale < 8 else 512 if scale < 100 else 1024)
    if vocab_size is None:
        # A token should occur often enough to be learnt, and the head should not outweigh the layers.
        affordable = 512 * round(min(5200 * scale**0.3, 32768) / 512)
        given.setdefault("vocab_size", min(affordable, 64 * max(5, round((data_bytes / 480 + letters + 100) / 64))))
    elif _whole(given.setdefault("vocab_size", vocab_size), "vocab_size") < vocab_size:
        raise UserError(
            f"The tokenizer has {vocab_size} ids, which model.vocab_size {given['vocab_size']} cannot hold."
        )
    spec = make_spec(brief.preset, **shape | given)
    if vocab_size and spec.output_vocab_size < vocab_size:
        raise UserError(f"model.output_vocab_size must be at least the tokenizer's size, {vocab_size}.")
    return spec


def _whole(value: Any, name: str) -> int:
    if not str(value).isdigit() or int(value) < 1:
        raise UserError(f"The setting model.{name} cannot be {value!r}: it must be a whole number from 1.")
    return int(value)


def choose_settings(
    brief: Brief,
    spec: Spec,
    data_tokens: int,
    passes: float | None = None,
    longest: int = 0,
    **defaults: Any,
) -> TrainSettings:
    """The more often the data will be seen, the harder the model is kept from memorising it.

    A timed run ends after `passes` over the data, by default as many as still teach a model anything.
    `longest` is the most tokens in an example, where a few are longer than the sequences.
    """
    tuning, pretrained = brief.tuning, _is_pretrained(spec, brief.tuning)
    length = brief.length(spec)
    if length > spec.context and spec.causal:
        raise UserError(f"train.sequence_length {length} is longer than the context, {spec.context}.")
    planned = brief.tokens(spec)
    # Tuning gets few tokens, and needs many steps more than it needs large ones.
    batch_size = brief.batch_size(spec, min(data_tokens, planned / 20) if pretrained else data_tokens)
    epoch_steps = data_tokens / (batch_size * length)
    steps = brief.train.get("steps") or ceil(planned / (batch_size * length))
    chosen: dict[str, Any] = {
        "seconds": brief.seconds,
        "early_stop": brief.seconds is not None,
        "batch_size": batch_size,
    }
    if brief.seconds is not None:
        passes = passes or (3 if pretrained else 20 if tuning else 80)
        chosen["steps"] = max(20 if pretrained else 100, ceil(passes * epoch_steps))
        steps = min(steps, chosen["steps"])
    epochs = steps / epoch_steps
    if pretrained:
        lr = 1e-3 if tuning and tuning.lora else round(0.06 / spec.width, 6)
        chosen |= {"optimizer": "adamw", "lr": lr, "adam_lr": lr, "warmup_steps": min(20, steps // 20)}
    else:
        adamw, gentleness = brief.train.get("optimizer") == "adamw", 0.3 if tuning else 1.0
        # Decay forgets over 1 / (lr * decay) steps: about the whole run, or a pass or two if there are many.
        memory = min(1.3 * max(steps, 300), 6 * epoch_steps / epochs**0.5)
        chosen |= {
            "lr": round(gentleness * (0.003 * 128 / spec.width if adamw else _MUON_LR), 6),
            "adam_lr": round(gentleness * 0.01 * (128 / spec.width) ** 0.5, 5),
            "weight_decay": round(min(5.0, 1 / (_MUON_LR * memory)), 4),
            "warmup_steps": min(100 if adamw else 10, steps // 10),
            "noise": round(min(0.3, 0.05 * max(0.0, log2(epochs / 1.5))), 3),
            "short_start": length >= 128 and tuning is None and not brief.train.get("compile"),
        }
    chosen |= ({} if tuning else dict(get_preset(brief.preset).train)) | defaults | dict(brief.train)
    if tuning and chosen.get("keep") != "last":
        chosen.setdefault("beat_base", True)
    trained = spec.num_parameters()
    if tuning and tuning.lora:
        trained = tuning.lora * sum(sum(shape) for name, shape in spec.tensors().items() if name.startswith("layers."))
    return validated(TrainSettings, fit_batch(brief.machine, spec, length, trained, chosen, longest) | chosen, "train")
