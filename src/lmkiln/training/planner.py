"""The one rule that picks a run's size and settings from the data, the device and the budget.

Unless a comment says otherwise, its numbers were tuned with bench/training.py, on the corpora and the CPU that
docs/benchmarks.md names. Those for a GPU are estimates.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, gcd, log2
from typing import TYPE_CHECKING, Any

from lmkiln.core.checkpoint import Checkpoint, Manifest
from lmkiln.core.presets import DEFAULT_PRESET, get_preset, get_size, make_spec
from lmkiln.core.spec import Spec, as_list
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError, validated
from lmkiln.jit.target import current_target
from lmkiln.training.machine import Machine
from lmkiln.training.memory import fit_batch
from lmkiln.training.plan import DataSettings, RunPlan
from lmkiln.training.settings import TrainSettings

if TYPE_CHECKING:
    from lmkiln.training.task import Task

# (layers, width), each about half as large again as the one before.
_LADDER = (
    *((1, 64), (2, 64), (2, 96), (2, 128), (3, 128), (4, 128), (3, 192), (4, 192), (6, 192), (5, 256)),
    *((8, 256), (6, 384), (9, 384), (8, 512), (12, 512), (12, 640), (12, 768), (18, 768), (16, 1024), (24, 1024)),
)
_START_SECONDS = 3.5  # for importing torch and preparing a small corpus
_COMPILE_SECONDS = 45.0  # about what torch.compile takes the first time
# That a step's arithmetic reaches, of a plain matrix product's speed.
_SHARE_OF_PEAK = {"cpu": 0.55, "int16": 0.85, "gpu": 0.25}
_MUON_LR = 0.015
# For a LoRA run that cannot read its data once; chosen with bench/lora.py. The second of each is for a narrow job.
_LORA_RATES, _ADAPTED_SHARES = (6e-4, 3e-3), (2 / 3, 1 / 2)
PRETRAINED_SIZE = 10_000_000  # from here on, a model that is tuned has more to lose than to learn

_AFTER_POOLING = {"classes": 0, "dense": (), "scorer": (), "second_text": False}  # each serves one task


@dataclass(frozen=True)
class Planner:
    """Chooses whatever the user has not fixed in `model` and `train`. A task asks it for each part of its plan."""

    machine: Machine
    seconds: float | None
    preset: str = DEFAULT_PRESET
    model: Mapping[str, Any] = field(default_factory=dict)
    train: Mapping[str, Any] = field(default_factory=dict)
    size: str | None = None
    base: Checkpoint | None = None  # the model to go on from
    lora: int | None = None
    tokenizer: Tokenizer | None = None  # the base's, or one that the user named
    asked: Mapping[str, str] = field(default_factory=dict)  # to be kept in the plan
    has_plugin: bool = False
    ladder: Sequence[tuple[int, int]] = _LADDER
    # A study needs several heads, and layers that matter early: a short context and a small vocabulary see to that.
    studying: bool = False
    data_share: float | None = None  # where that has been settled already

    def fixing(self, **train: Any) -> "Planner":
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
        flops = tokens * flops_per_token(spec, self.length(spec), bool(self.lora))
        if not self._is_pretrained(spec):
            flops += 10 * _body_size(spec) * spec.width  # Muon
        if machine.device == "cpu":  # the second term is Python's time for each layer
            share = _SHARE_OF_PEAK["int16" if self._takes_int16(spec) else "cpu"]
            seconds = flops / (share * machine.peak_flops) + 0.0007 * spec.layers
        else:  # a small model's step is bound by launching kernels
            seconds = max(flops / (_SHARE_OF_PEAK["gpu"] * machine.peak_flops), 0.0015 * spec.layers + 0.004)
        starting = _START_SECONDS + (_COMPILE_SECONDS if self.train.get("compile") else 0)
        steps = ceil(max(self.seconds - starting, self.seconds / 3) / seconds)
        return min(steps, fixed or steps)

    def tokens(self, spec: Spec) -> int:
        return self.steps(spec) * self.batch_size(spec) * self.length(spec)

    def share(self, spec: Spec, data_tokens: float) -> float:
        """How much of the data is worth preparing, with room for a run that is faster than planned.

        It is a power of two, so that budgets which are alike find the same tokens in the cache.
        """
        return self.data_share or min(1.0, 2.0 ** ceil(log2(max(1e6, 1.5 * self.tokens(spec)) / data_tokens)))

    def _is_pretrained(self, spec: Spec) -> bool:
        return self.base is not None and (self.lora is not None or spec.num_parameters() > PRETRAINED_SIZE)

    def _takes_int8(self, spec: Spec) -> bool:
        """A small model's products are too short to gain by it."""
        plain = self.has_plugin or self.train.get("compile") or self.machine.precision == "f16"
        plain = plain or not self.lora or self.machine.device != "cpu"
        return not plain and spec.num_parameters() > PRETRAINED_SIZE and current_target().name != "generic"

    def _takes_int16(self, spec: Spec) -> bool:
        """Not if the user named a precision, nor for a pretrained model, whose huge activations drown the rest."""
        plain = self.machine.device != "cpu" or self.train.get("compile") or "precision" in self.train
        return not plain and not self._is_pretrained(spec) and current_target().gains_by_int16

    def spec(self, data_bytes: int, tokenizer: Tokenizer, kept: Sequence[str] = (), **defaults: Any) -> Spec:
        """The base's architecture, or a new one with these defaults. Of what follows pooling, only `kept` stays."""
        if self.base is None:
            return self.new_spec(data_bytes, tokenizer.size, **defaults)
        spec = self.base.spec.replace(**self.model)
        free = ("dropout", "causal", *(["context"] if spec.positions == "rotary" else []))
        for name in (name for name in Spec.model_fields if name not in free):
            if getattr(spec, name) != getattr(self.base.spec, name):
                raise UserError(
                    f"With --from, model.{name} is that of {self.base.name}. Only {', '.join(free)} can change."
                )
        return spec.replace(**{name: nothing for name, nothing in _AFTER_POOLING.items() if name not in kept})

    def new_spec(self, data_bytes: int, vocab_size: int | None = None, letters: int = 0, **defaults: Any) -> Spec:
        """The largest model that the budget can feed enough tokens to, and that the data can support.

        Without `vocab_size`, one is chosen, for a text that uses this many `letters` beyond ASCII.
        """
        chosen = None
        for layers, width in self.ladder:
            shape = {"layers": layers, "width": width} | defaults | get_size(self.size)
            spec = self._spec_at(shape, data_bytes, vocab_size, letters)
            size = _body_size(spec)
            # About 3 tokens for each parameter, and more as it grows; at most 2.5 parameters for each byte of data.
            if chosen and (self.tokens(spec) < 3 * size * (size / 5e5) ** 0.2 or size > 4.4e5 + 2.5 * data_bytes):
                break
            chosen = spec
        assert chosen is not None
        return chosen

    def _spec_at(self, shape: dict[str, Any], data_bytes: int, vocab_size: int | None, letters: int) -> Spec:
        """Fill in around a shape, and around what the user has fixed."""
        given = dict(self.model)
        shape["layers"] = max(shape["layers"], len(as_list(given.get("mixers", ()))))
        sizes = {
            name: _whole(given[name], name)
            for name in ("layers", "width", "heads", "kv_heads", "head_size")
            if name in given
        }
        kv_heads, width = sizes.get("kv_heads", 1), sizes.get("width", shape["width"])
        if "heads" not in sizes and ("heads" not in shape or sizes.keys() - {"layers"}):
            size = sizes.get("head_size") or gcd(32 if self.studying and width < 256 else 64, width // kv_heads)
            shape["heads"] = max(1, width // size // kv_heads) * kv_heads if size >= 8 else kv_heads
        heads = sizes.get("heads", shape.get("heads", 1))
        if "width" not in sizes and width % (2 * heads):
            shape["width"] = max(1, round(width / heads / 32)) * 32 * heads
        # The layers' size, as a multiple of 3 layers of width 128.
        scale = sizes.get("layers", shape["layers"]) * width**2 / (3 * 128**2)
        short = data_bytes < 60_000 or (self.studying and scale < 4)
        shape.setdefault("context", 128 if short else 256 if scale < 8 else 512 if scale < 100 else 1024)
        if vocab_size is None:
            # A token should occur often enough to be learnt, and the head should not outweigh the layers.
            affordable = 512 * round(min((2000 if self.studying else 5200) * scale**0.3, 32768) / 512)
            given.setdefault("vocab_size", min(affordable, 64 * max(5, round((data_bytes / 480 + letters + 100) / 64))))
        elif _whole(given.setdefault("vocab_size", vocab_size), "vocab_size") < vocab_size:
            raise UserError(
                f"The tokenizer has {vocab_size} ids, which model.vocab_size {given['vocab_size']} cannot hold."
            )
        spec = make_spec(self.preset, **shape | given)
        if vocab_size and spec.output_vocab_size < vocab_size:
            raise UserError(f"model.output_vocab_size must be at least the tokenizer's size, {vocab_size}.")
        return spec

    def settings(
        self,
        spec: Spec,
        data_tokens: int,
        most_epochs: float | None = None,
        longest: int = 0,
        narrow: bool = False,
        **defaults: Any,
    ) -> TrainSettings:
        """The more often the data will be seen, the harder the model is kept from memorising it.

        A timed run ends after `most_epochs`, by default as many as still teach a model anything.
        `longest` is the most tokens in an example, where a few are longer than the sequences.
        A `narrow` job has answers of one right form.
        """
        tuning, pretrained = self.base is not None, self._is_pretrained(spec)
        length = self.length(spec)
        if length > spec.context and spec.causal:
            raise UserError(f"train.sequence_length {length} is longer than the context, {spec.context}.")
        planned = self.tokens(spec)
        # Tuning gets few tokens, and needs many steps more than it needs large ones.
        batch_size = self.batch_size(spec, min(data_tokens, planned / 20) if pretrained else data_tokens)
        epoch_steps = data_tokens / (batch_size * length)
        steps = self.train.get("steps") or ceil(planned / (batch_size * length))
        chosen: dict[str, Any] = {
            "seconds": self.seconds,
            "early_stop": self.seconds is not None,
            "batch_size": batch_size,
        }
        if self.seconds is not None:
            most_epochs = most_epochs or (3 if pretrained else 20 if tuning else 80)
            chosen["steps"] = max(20 if pretrained else 100, ceil(most_epochs * epoch_steps))
            steps = min(steps, chosen["steps"])
        epochs = steps / epoch_steps
        if pretrained:
            lr = 1e-3 if self.lora else round(0.06 / spec.width, 6)
            if self._takes_int8(spec):
                chosen |= {"frozen": "int8", "kept_tokens": length}
                if epochs < 1 and spec.causal:
                    lr, chosen["lora_layers"] = _LORA_RATES[narrow], ceil(_ADAPTED_SHARES[narrow] * spec.layers)
            chosen |= {"optimizer": "adamw", "lr": lr, "adam_lr": lr, "warmup_steps": min(20, steps // 20)}
        else:
            adamw, gentleness = self.train.get("optimizer") == "adamw", 0.3 if tuning else 1.0
            # Decay forgets over 1 / (lr * decay) steps: about the whole run, or an epoch or two if there are many.
            memory = min(1.3 * max(steps, 300), 6 * epoch_steps / epochs**0.5)
            chosen |= {
                "lr": round(gentleness * (0.003 * 128 / spec.width if adamw else _MUON_LR), 6),
                "adam_lr": round(gentleness * 0.01 * (128 / spec.width) ** 0.5, 5),
                "weight_decay": round(min(5.0, 1 / (_MUON_LR * memory)), 4),
                "warmup_steps": min(100 if adamw else 10, steps // 10),
                "noise": round(min(0.3, 0.05 * max(0.0, log2(epochs / 1.5))), 3),
                "products": "int16" if self._takes_int16(spec) else "float",
                "short_start": length >= 128 and not tuning and not self.train.get("compile"),
            }
        chosen |= ({} if tuning else dict(get_preset(self.preset).train)) | defaults | dict(self.train)
        if tuning and chosen.get("keep") != "last":
            chosen.setdefault("beat_base", True)
        trained = spec.num_parameters()
        if self.lora:
            trained = self.lora * sum(
                sum(shape) for name, shape in spec.tensors().items() if name.startswith("layers.")
            )
        return validated(
            TrainSettings, fit_batch(self.machine, spec, length, trained, chosen, longest) | chosen, "train"
        )

    def manifest(self, spec: Spec, tokenizer: Tokenizer) -> Manifest:
        if self.base is None:
            kept: dict[str, Any] = {"sampling": get_preset(self.preset).sampling}
        else:
            kept = self.base.manifest.model_dump(include={"sampling", "stopping", "pooling", "headless"})
            kept["provenance"] = self.base.manifest.history
        return Manifest(model=spec, special_tokens=tokenizer.special_tokens, **kept)

    def plan(
        self, task: "Task", manifest: Manifest, tokenizer: Tokenizer, settings: TrainSettings, data: DataSettings
    ) -> RunPlan:
        length = settings.sequence_length or manifest.model.context
        tokens = self.fixing(sequence_length=length, batch_size=settings.batch_size).tokens(manifest.model)
        return RunPlan(
            manifest=manifest,
            tokenizer=tokenizer,
            task=task.name,
            preset=None if self.base else self.preset,
            lora=self.lora,
            device=self.machine.device,
            asked=dict(self.asked),
            fingerprint=task.fingerprint,
            planned_tokens=min(tokens, (settings.steps or tokens) * settings.batch_size * length),
            data=data,
            settings=settings,
        )


def flops_per_token(spec: Spec, length: int, lora: bool) -> int:
    """Of training on sequences of this length. Each weight takes 6 operations, or 4 if it needs no gradient."""
    return (4 if lora else 6) * _working_size(spec) + 8 * spec.layers * spec.width * length


def _body_size(spec: Spec) -> int:
    """The parameters of the layers."""
    return spec.num_parameters(non_embedding=True) - (0 if spec.tied else spec.width * spec.output_vocab_size)


def _working_size(spec: Spec) -> int:
    """The parameters that each token is multiplied by."""
    return _body_size(spec) + (spec.width * spec.output_vocab_size if spec.causal else 0)


def _whole(value: Any, name: str) -> int:
    if not str(value).isdigit() or int(value) < 1:
        raise UserError(f"The setting model.{name} cannot be {value!r}: it must be a whole number from 1.")
    return int(value)
