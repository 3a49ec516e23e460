"""What a run tells its user: the plan before it, and the result after."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmkiln.checkpoint import Metric
from lmkiln.errors import UserError
from lmkiln.progress import counted, duration, quantity
from lmkiln.training.job import Material, Plan, Record
from lmkiln.training.learner import Learner
from lmkiln.training.loop import Loop

log = logging.getLogger(__name__)


def announce(record: Record, plan: Plan, material: Material, learner: Learner, threads: int) -> None:
    spec, settings, ranks = plan.manifest.model, plan.settings, learner.ranks
    origin = record.preset or f"from {record.asked['base']}" + f" with LoRA of rank {record.lora}" * bool(record.lora)
    where = counted(threads, "CPU thread") if learner.device.type == "cpu" else str(learner.device)
    budget = duration(settings.seconds) if settings.seconds else counted(settings.steps or 0, "step")
    log.info(f"Data      {material.summary}")
    log.info(
        f"Model     {origin}, {quantity(spec.num_parameters())} parameters: "
        f"{counted(spec.layers, 'layer')}, "
        f"width {spec.width}, {counted(spec.heads, 'head')}, "
        f"context {spec.context}, vocabulary {spec.vocab_size}"
    )
    log.info(
        f"Training  {budget} on {where}{f' in each of {ranks.count} processes' * (ranks.count > 1)}, "
        f"{settings.precision}; batches of {settings.batch_size} x {settings.sequence_length or spec.context} tokens"
    )
    rates = (
        f"Muon at {settings.lr:g}, AdamW at {settings.adam_lr:g}"
        if settings.optimizer == "muon"
        else f"AdamW at {settings.lr:g}"
    )
    log.info(
        f"Schedule  {rates}; {counted(settings.warmup_steps, 'step')} to warm up, falling to 0 over the last "
        f"{settings.cooldown:.0%}; weight decay {settings.weight_decay:g}, noise {settings.noise:g}"
    )


def conclude(loop: Loop, material: Material, share: float) -> dict[str, Any]:
    """The figures of a finished run. `share` of the data was prepared. Every process must call it."""
    state, settings = loop.state, loop.learner.settings
    result: dict[str, Any] = {"parameters": loop.learner.objective.model.spec.num_parameters()}
    result |= {"steps": state.step, "tokens": state.tokens, "best_step": state.best_step}
    result["ended_early"] = bool(state.last_step or (settings.seconds and state.step == settings.steps))
    result["passes"] = passes = float(f"{material.batches.passes(state.step) * share:.3g}")
    if result["ended_early"] and not state.last_step:
        log.info(f"Ended early: after {passes:g} passes, more would teach the model little.")
    words = f"Trained for {counted(state.step, 'step')} on {quantity(state.tokens)} tokens"
    words += f", {passes:g} passes over the data"
    checks = {each.step: each for each in state.metrics if each.val_loss is not None}
    kept, first = checks.get(state.best_step), checks.get(0)
    if material.validation is not None and loop.validation is not None and kept and kept.val_loss is not None:
        loss, complete = kept.val_loss, loop.validation.counted == material.validation.counted
        if not complete and state.best_step == state.step and material.validation.tokens.size <= state.tokens / 25:
            loss, complete = loop.learner.total_loss(material.validation) / material.validation.counted, True
        result["val_loss"] = loss
        words += f". Validation loss {loss:.3f}"
        if material.validation_bytes:
            result["val_bits_per_byte"] = loss * material.validation.counted / material.validation_bytes / math.log(2)
            words += f", {'' if complete else 'about '}{result['val_bits_per_byte']:.3f} bits per byte"
        elif complete == (loop.validation is material.validation) and first:
            result["first_val_loss"] = first.val_loss
            words += f", from {first.val_loss:.3f}"
        if first and kept.val_accuracy is not None:
            result |= {"val_accuracy": kept.val_accuracy, "first_val_accuracy": first.val_accuracy}
            words += f"; {kept.val_accuracy:.1%} of held-out texts match rightly, from {first.val_accuracy:.1%}"
        if not state.best_step:
            log.warning("Tuning only made the model worse on the held-out data, so the base's weights are kept.")
        elif state.best_step != state.step:
            words += f", at step {state.best_step}, whose weights are kept"
    if material.recital is not None:
        result |= {"recalled": loop.learner.recited(material.recital), "stored_answers": material.stored_answers}
        words += f". It recalls {result['recalled']} of {material.stored_answers} stored answers exactly"
    if loop.folder:
        log.info(f"{words}. Saved in {loop.folder.path}")
    return result | {"seconds": round(time.monotonic() - loop.started, 2)}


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
