"""A training run from start to end: plan it or pick it up, train, and report."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import ceil, log
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lmkiln import checkpoint
from lmkiln.data.batches import Batch
from lmkiln.data.documents import Source
from lmkiln.errors import UserError, validated
from lmkiln.formats import open_tokenizer
from lmkiln.hardware import resolve_threads
from lmkiln.nn import Transformer
from lmkiln.nn.devices import DTYPES, fast_precision, resolve_device
from lmkiln.nn.fused.ops import FusedOps
from lmkiln.progress import duration, quantity
from lmkiln.spec import Spec
from lmkiln.tokenizer import Tokenizer
from lmkiln.training import machine
from lmkiln.training.charts import draw_losses
from lmkiln.training.folder import PICTURE, RunFolder, RunState
from lmkiln.training.job import Material, Plan, Record, Task
from lmkiln.training.learner import Learner
from lmkiln.training.loop import CHECKS, Loop
from lmkiln.training.objective import Objective
from lmkiln.training.options import ADJUSTABLE, Options
from lmkiln.training.plan import Brief
from lmkiln.training.ranks import Ranks, joined
from lmkiln.training.text_task import TextTask

logger = logging.getLogger(__name__)

_READING_SHARE = 0.4  # of a time budget, at most
_PICTURE_SECONDS = 0.55
_VALIDATION_SHARE = 0.05  # tokens validated on, for each token trained on


def train(options: Options, started: float, closing_seconds: float = 0.0) -> bool:
    """Return whether this process wrote the folder. The budget runs from `started`, by `time.monotonic`."""
    folder = RunFolder(options.out)
    with joined(resolve_device(options.device)) as (ranks, device), ExitStack() as held:
        ranks.from_leader(lambda: held.enter_context(folder.claim(options.resume)))
        threads = options.threads and resolve_threads(options.threads)
        threads = threads or max(1, resolve_threads(None) // ranks.local_count)
        precision = options.train.get("precision") or fast_precision(device)
        if device.type == "cpu" and precision != "f16":
            FusedOps(DTYPES[precision])  # starts compiling, if need be, while the data is read
        task = _open_task(options, started)

        def decide() -> tuple[checkpoint.Manifest, str, tuple[RunState, dict[str, np.ndarray]] | None]:
            if saved := _saved_manifest(folder, options, task):
                tokenizer = Tokenizer.from_file(folder.path / checkpoint.TOKENIZER)
                return saved, tokenizer.to_json(), folder.load_state() if folder.resumable else None
            described = machine.describe(device, precision, threads, ranks, timed=options.seconds is not None)
            brief = Brief(described, options.seconds, options.preset or "kiln", options.model, options.train, options.size)
            return *_plan(options, task, brief), None

        manifest, vocabulary, saved = ranks.from_leader(decide)
        record = validated(Record, manifest.training or {}, "training")
        if record.result is not None:
            logger.info(f"The run in {folder.path} is already finished.")
            return ranks.leads
        adjusted = {name: value for name, value in options.train.items() if name in ADJUSTABLE}
        settings = record.settings.model_copy(update=adjusted)
        plan = Plan(manifest, Tokenizer.from_json(vocabulary, manifest.markers), settings, record.data)
        material = task.load(plan)
        learner = Learner(Objective(new_model(manifest.model, plan.settings.seed), plan.settings.label_smoothing), plan.settings, device, threads, ranks)
        state = _restore(learner, saved)
        if ranks.leads:
            if saved is None:
                checkpoint.write_description(folder.path, manifest, plan.tokenizer)
            _announce(record, plan, material, learner, threads, state)
        with learner, _memory_advice(), _tensorboard(folder.path, plan.settings.tensorboard and ranks.leads) as on_record:
            loop = Loop(
                learner,
                material.batches,
                _monitored(material.validation, record.data["planned_tokens"] / CHECKS),
                state,
                folder if ranks.leads else None,
                started - state.seconds,
                closing_seconds + _PICTURE_SECONDS,
                on_record=on_record,
            )
            loop.run()
            result = _result(loop, material, record)
        if ranks.leads:
            draw_losses(state.metrics, folder.path / PICTURE)
            finished = record.model_copy(update={"result": result})
            folder.finish(manifest.model_copy(update={"training": finished.model_dump(mode="json")}))
        return ranks.leads


def new_model(spec: Spec, seed: int) -> Transformer:
    """Each sublayer starts by adding nothing, which lets the learning rate be high from the first steps."""
    with torch.random.fork_rng([]):
        model = Transformer(spec, seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith((".attention.out.weight", ".mlp.down.weight")):
                weight.zero_()
        model.embed.weight.mul_(3)
    return model


def _open_task(options: Options, started: float) -> Task:
    source, validation = (
        None if paths is None else Source.find(paths, options.column, options.encoding)
        for paths in (options.data, options.val)
    )
    assert source is not None
    return TextTask(source, validation, started + _READING_SHARE * (options.seconds or float("inf")))


def _plan(options: Options, task: Task, brief: Brief) -> tuple[checkpoint.Manifest, str]:
    plan = task.plan(brief, open_tokenizer(options.tokenizer) if options.tokenizer else None, None)
    spec, settings = plan.manifest.model, plan.settings
    steps = min(brief.steps(spec), settings.steps or 1 << 62)
    record = Record(
        task=task.name,
        preset=brief.preset,
        asked=options.asked(),
        files=[path.name for path, _ in Source.find(options.data).files[:100]],
        fingerprint=task.fingerprint,
        data=plan.data | {"planned_tokens": steps * settings.batch_size * spec.context},
        settings=settings,
    )
    return plan.manifest.model_copy(update={"training": record.model_dump(mode="json")}), plan.tokenizer.to_json()


def _saved_manifest(folder: RunFolder, options: Options, task: Task) -> checkpoint.Manifest | None:
    """That of the run to go on with, or None to start afresh."""
    if not options.resume or not (folder.path / checkpoint.MANIFEST).exists():
        return None
    manifest = checkpoint.read_manifest(folder.path)
    if manifest.training is None:
        raise UserError(f"{folder.path} was not made by `train`, so it cannot be resumed. Train on from it with --from.")
    record = validated(Record, manifest.training, "training")
    if record.result is None and not folder.resumable:
        logger.info("Nothing was saved to resume from, so the run starts afresh.")
        return None
    if record.fingerprint != task.fingerprint:
        raise UserError(
            f"The data is not what the run in {folder.path} began with ({', '.join(record.files[:3])}). "
            "Give the same files, --val and --column, or start a new run with --from."
        )
    resolved = {f"model.{name}": value for name, value in manifest.model.model_dump().items()}
    resolved |= {f"train.{name}": value for name, value in record.settings.model_dump().items()}
    had = {name: str(value).lower() for name, value in resolved.items()} | {"preset": record.preset} | record.asked
    for name, value in options.asked().items():
        if had.get(name) != value:
            raise UserError(
                f"A run goes on with the settings it began with, and this one had {name} {had.get(name, 'unset')}, "
                f"not {value}. Leave that out, or train on from it with --from {folder.path} and a new --out."
            )
    return manifest


def _restore(learner: Learner, saved: tuple[RunState, dict[str, np.ndarray]] | None) -> RunState:
    if saved is None:
        return RunState()
    state, arrays = saved
    for name, tensor in learner.state().items():
        if name not in arrays or arrays[name].size != tensor.numel():
            raise UserError(f"The saved state does not match the model at {name}. Train on from it with --from.")
        tensor.copy_(torch.tensor(arrays.pop(name)).view_as(tensor))
    return state


def _announce(record: Record, plan: Plan, material: Material, learner: Learner, threads: int, state: RunState) -> None:
    spec, settings, ranks = plan.manifest.model, plan.settings, learner.ranks
    planned = record.data["planned_tokens"]
    where = f"{threads} CPU thread{'s' * (threads > 1)}" if learner.device.type == "cpu" else str(learner.device)
    budget = duration(settings.seconds) if settings.seconds else f"{settings.steps} steps"
    logger.info(f"Data      {material.summary}")
    logger.info(
        f"Model     {record.preset}, {quantity(spec.num_parameters())} parameters: {spec.layers} layers, "
        f"width {spec.width}, {spec.heads} heads, context {spec.context}, vocabulary {spec.vocab_size}"
    )
    logger.info(
        f"Training  {budget} on {where}{f' in each of {ranks.count} processes' * (ranks.count > 1)}, "
        f"{settings.precision}; batches of {settings.batch_size} x {spec.context} tokens, "
        f"about {planned / material.batches.size:.3g} passes over the data"
    )
    logger.info(
        f"Schedule  {settings.optimizer} at {settings.lr:g} (AdamW at {settings.adam_lr:g}), "
        f"{settings.warmup_steps} steps to warm up, falling to 0 over the last {settings.cooldown:.0%}; "
        f"weight decay {settings.weight_decay:g}, noise {settings.noise:g}"
    )
    if state.step:
        logger.info(f"Resuming from step {state.step}.")


def _monitored(validation: Batch | None, trained_tokens: float) -> Batch | None:
    """Evenly spaced rows, few enough to cost little beside this much training."""
    if validation is None:
        return None
    return validation.rows(slice(None, None, ceil(validation.tokens.size / max(8192, _VALIDATION_SHARE * trained_tokens))))


def _result(loop: Loop, material: Material, record: Record) -> dict[str, Any]:
    state, settings = loop.state, record.settings
    result: dict[str, Any] = {"steps": state.step, "tokens": state.tokens, "best_step": state.best_step}
    result["ended_early"] = bool(state.last_step or (settings.seconds and state.step == settings.steps))
    if result["ended_early"] and not state.last_step:
        passes = state.tokens / material.batches.size
        logger.info(f"Ended early: after {passes:.0f} passes, the model has stopped improving on this data.")
    words = f"Trained for {state.step} steps on {quantity(state.tokens)} tokens"
    if material.validation is not None and loop.validation is not None and state.best_loss is not None:
        loss, complete = state.best_loss, loop.validation.count == material.validation.count
        if not complete and state.best_step == state.step and material.validation.count <= state.tokens / 25:
            loss, complete = loop.learner.total_loss(material.validation) / material.validation.count, True
        result["val_loss"] = loss
        words += f". Validation loss {loss:.3f}"
        if material.validation_bytes:
            result["val_bits_per_byte"] = loss * material.validation.count / material.validation_bytes / log(2)
            words += f", {'' if complete else 'about '}{result['val_bits_per_byte']:.3f} bits per byte"
        if state.best_step != state.step:
            words += f", at step {state.best_step}, whose weights are kept"
    if loop.folder:
        logger.info(f"{words}. Saved in {loop.folder.path}")
    return result | {"seconds": round(time.monotonic() - loop.started, 2)}


@contextmanager
def _tensorboard(folder: Path, wanted: bool) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    if not wanted:
        yield lambda record: None
        return
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError("train.tensorboard needs TensorBoard: pip install tensorboard") from None

    def write(record: Mapping[str, Any]) -> None:
        for name in record.keys() - {"step", "seconds"}:
            writer.add_scalar(name, record[name], record["step"])

    with SummaryWriter(folder / "tensorboard") as writer:
        yield write


@contextmanager
def _memory_advice() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in ("out of memory", "can't allocate")):
            raise
        raise UserError(
            "The device ran out of memory. The last checkpoint is kept: go on with --resume and a lower "
            "--train.micro_batch_size, or with --train.recompute true."
        ) from error
