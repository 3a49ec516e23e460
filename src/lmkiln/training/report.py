"""What a run tells its user: the plan before it, and the result after."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmkiln.core.chat import Conversation
from lmkiln.core.checkpoint import Metric
from lmkiln.errors import UserError
from lmkiln.evaluation.answering import outcomes
from lmkiln.evaluation.fields import measure_answers
from lmkiln.evaluation.summary import score_lines
from lmkiln.model import Model
from lmkiln.system.progress import counted, duration, quantity
from lmkiln.training.plan import RunPlan
from lmkiln.training.trainer import Trainer

log = logging.getLogger(__name__)

_MEASURING_SHARE = 0.02  # of a time budget
_PACKING_SECONDS_PER_PARAMETER = 1.5e-8  # on the CPU of docs/benchmarks.md
_MEASURED_TOGETHER, _FIELDS_SHOWN = 64, 12


def announce(trainer: Trainer, threads: int) -> None:
    plan, runner = trainer.plan, trainer.runner
    spec, settings = plan.spec, plan.settings
    origin = plan.preset or f"from {plan.asked['base']}"
    if plan.lora:
        origin += f" with LoRA of rank {plan.lora}"
    where = counted(threads, "CPU thread") if runner.device.type == "cpu" else str(runner.device)
    if runner.world.count > 1:
        where += f" in each of {runner.world.count} processes"
    budget = duration(settings.seconds) if settings.seconds else counted(settings.steps or 0, "step")
    log.info(f"Data      {trainer.task.summary}")
    log.info(
        f"Model     {origin}, {quantity(spec.num_parameters())} parameters: {counted(spec.layers, 'layer')}, "
        f"width {spec.width}, {counted(spec.heads, 'head')}, context {spec.context}, vocabulary {spec.vocab_size}"
    )
    log.info(
        f"Training  {budget} on {where}, {runner.arithmetic}; "
        f"batches of {settings.batch_size} x {plan.sequence_length} tokens"
    )
    rates = (
        f"Muon at {settings.lr:g}, AdamW at {settings.adam_lr:g}"
        if settings.optimizer == "muon"
        else f"AdamW at {settings.lr:g}"
    )
    if trainer.optimizer:
        rates = f"The plug-in's optimizer at {settings.lr:g} and {settings.adam_lr:g}"
    log.info(
        f"Schedule  {rates}; {counted(settings.warmup_steps, 'step')} to warm up, falling to 0 over the last "
        f"{settings.cooldown:.0%}; weight decay {settings.weight_decay:g}, noise {settings.noise:g}"
    )


def conclude(trainer: Trainer) -> dict[str, Any]:
    """The figures of a finished run. Every process must call it."""
    state, settings, task = trainer.state, trainer.plan.settings, trainer.task
    result: dict[str, Any] = {"parameters": trainer.plan.spec.num_parameters()}
    result |= {"steps": state.step, "tokens": state.tokens, "best_step": state.best_step}
    result["ended_early"] = bool(state.last_step or (settings.seconds and state.step == settings.steps))
    result["epochs"] = epochs = float(f"{task.batches.epochs(state.step) * trainer.plan.data.share:.3g}")
    if result["ended_early"] and not state.last_step:
        log.info(f"Ended early: after {epochs:g} epochs, more would teach the model little.")
    words = f"Trained for {counted(state.step, 'step')} on {quantity(state.tokens)} tokens"
    words += f", {epochs:g} epochs"
    checks = {each.step: each for each in state.metrics if each.val_loss is not None}
    kept, first = checks.get(state.best_step), checks.get(0)
    if task.validation is not None and trainer.validation is not None and kept and kept.val_loss is not None:
        loss, complete = kept.val_loss, trainer.validation.terms == task.validation.terms
        if not complete and state.best_step == state.step and task.validation.tokens.size <= state.tokens / 25:
            loss, complete = trainer.runner.total_loss(task.validation) / task.validation.terms, True
        result["val_loss"] = loss
        words += f". Validation loss {loss:.3f}"
        if task.validation_bytes:
            result["val_bits_per_byte"] = loss * task.validation.terms / task.validation_bytes / math.log(2)
            words += f", {'' if complete else 'about '}{result['val_bits_per_byte']:.3f} bits per byte"
        elif complete == (trainer.validation is task.validation) and first:
            result["first_val_loss"] = first.val_loss
            words += f", from {first.val_loss:.3f}"
        if first and kept.val_accuracy is not None:
            result |= {"val_accuracy": kept.val_accuracy, "first_val_accuracy": first.val_accuracy}
            words += f"; {kept.val_accuracy:.1%} of held-out texts match rightly, from {first.val_accuracy:.1%}"
        if not state.best_step:
            log.warning("Tuning only made the model worse on the held-out data, so the base's weights are kept.")
        elif state.best_step != state.step:
            words += f", at step {state.best_step}, whose weights are kept"
    figures, sentence = task.final_metrics(trainer.runner)
    result |= figures
    if sentence:
        words += f". {sentence}"
    if trainer.folder:
        log.info(f"{words}. Saved in {trainer.folder.path}")
    return result | {"seconds": round(time.monotonic() - trainer.started, 2)}


def measuring_seconds(plan: RunPlan) -> float:
    """What a timed run sets aside for `measure`, with the packing of the weights."""
    if plan.settings.seconds is None:
        return 0.0
    packing = _PACKING_SECONDS_PER_PARAMETER * plan.spec.num_parameters()
    return packing + (0.3 if plan.manifest.extracts else min(_MEASURING_SHARE * plan.settings.seconds, 30))


def measure(model: Model, rows: Sequence[Conversation], seconds: float) -> dict[str, Any]:
    """The saved model's own answers to held-out rows: all of them, or as many as there are `seconds` for."""
    deadline, found = time.monotonic() + (seconds or math.inf), []
    together = None if model.checkpoint.manifest.extracts else _MEASURED_TOGETHER
    for outcome in outcomes(model, rows, together):
        found.append(outcome)
        if together and len(found) % together == 0 and time.monotonic() > deadline:
            break
    scores = measure_answers(found)
    words = f"It answers {scores['exact_match']:.1%} of {counted(len(found), 'held-out row')} exactly"
    words += f", and its fields have an F1 of {scores['f1']:.1%}." if "f1" in scores else "."
    fields = scores.get("fields", [])
    shown = score_lines({"fields": fields[:_FIELDS_SHOWN]})
    shown += [f"and {len(fields) - _FIELDS_SHOWN} rarer ones, which `lmkiln eval` lists"] * (
        len(fields) > _FIELDS_SHOWN
    )
    log.info("\n".join([words, *shown, *score_lines({"worst": scores["worst"][:3]})]))
    return scores


@contextmanager
def tensorboard(folder: Path, wanted: bool) -> Iterator[Callable[[Metric], None]]:
    if not wanted:
        yield lambda record: None
        return
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise UserError("train.tensorboard needs TensorBoard: pip install tensorboard") from None

    def write(record: Metric) -> None:
        for name, value in record.model_dump(exclude={"step", "seconds"}, exclude_none=True).items():
            writer.add_scalar(name, value, record.step)

    with SummaryWriter(folder / "tensorboard") as writer:
        yield write
