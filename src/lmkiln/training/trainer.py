"""Carries out a plan, for `train` and for each run of `compare`: steps, validation, saves and the end."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch

from lmkiln.core import checkpoint
from lmkiln.core.adapters import merged
from lmkiln.core.checkpoint import Checkpoint, Metric
from lmkiln.errors import UserError
from lmkiln.nn.plugins import Plugin
from lmkiln.system.progress import duration, progress_bar, quantity
from lmkiln.training.data.batches import Batch
from lmkiln.training.distributed import World
from lmkiln.training.models import base_weights, starting_model
from lmkiln.training.plan import RunPlan
from lmkiln.training.state import RunFolder, RunState, Saved
from lmkiln.training.step import StepRunner
from lmkiln.training.task import Task

log = logging.getLogger(__name__)

_RECORDS = 100  # points on the curve of the training loss
_VALIDATION_SHARE = 0.05  # tokens validated on, for each token trained on
SAVE_SECONDS = 120  # the most work that a kill can cost
_PATIENCE = 2  # checks without a gain, before the run winds down; one alone may be noise
_WIND_DOWN = 0.25  # more steps then, for the learning rate to fall in


class Diverged(UserError):
    pass


class Trainer:
    """Trains on a task that has been prepared. Use it in a `with` block.

    `checks` is the number of validations, the last at the run's end. Only the first process saves.
    """

    def __init__(
        self,
        task: Task,
        plan: RunPlan,
        folder: RunFolder,
        device: torch.device,
        threads: int,
        world: World,
        checks: int,
        base: Checkpoint | None = None,
        plugin: Plugin | None = None,
    ) -> None:
        self.task, self.plan, self.checks, self._base = task, plan, checks, base
        self.folder = folder if world.leads else None
        parts, self.optimizer = plugin.parts if plugin else None, plugin.optimizer if plugin else None
        objective = task.objective(starting_model(plan, base, parts, device), plan, tuning=base is not None)
        if plan.settings.freeze_layers:
            objective.model.layers.requires_grad_(False)
            objective.model.residual.requires_grad_(False)
        self.learns = any(weight.requires_grad for weight in objective.parameters())
        self.runner = StepRunner(objective, plan.settings, device, threads, world, self.optimizer)
        self.validation = _monitored(task.validation, plan.planned_tokens, checks)
        self.state = RunState()

    def __enter__(self) -> Self:
        self.runner.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.__exit__()

    def start_from(self, saved: Saved | None) -> None:
        """Go on from a saved state, or with None describe a new run in its folder."""
        if saved is None:
            if self.folder:
                checkpoint.write_description(self.folder.path, self.plan.stored(), self.plan.tokenizer)
            return
        self.state, arrays = saved
        self.runner.restore(arrays)
        log.info(f"Resuming from step {self.state.step}.")

    def run(
        self, started: float, closing_seconds: float = 0.0, on_record: Callable[[Metric], None] = lambda record: None
    ) -> None:
        """A time budget runs from `started`, by `time.monotonic`, and leaves the caller `closing_seconds`."""
        settings, state, runner = self.plan.settings, self.state, self.runner
        if not self.learns:
            raise UserError("With train.freeze_layers, this run has nothing left to learn.")
        self.started, self._closing_seconds, self._on_record = started - state.seconds, closing_seconds, on_record
        self._check_seconds = 0.0
        if self._base is not None and not state.step and self.validation is not None:
            began = time.monotonic()
            self._add_metrics(**self._validate(self.validation))
            self._check_seconds = time.monotonic() - began
        self._resumed_at = (time.monotonic(), state.progress)
        self._last_record = (time.monotonic(), state.tokens)
        self._losses: list[torch.Tensor] = []
        self._saved_at, self._status = time.monotonic(), ""
        self._last_good: dict[str, torch.Tensor] | None = None
        self._first_step = state.step
        with _interruptions() as interrupted, progress_bar("Training") as show:
            while state.progress < 1:
                batch = self.task.batches.at(state.step, state.progress)
                self._losses.append(runner.find_gradients(batch, state.step))
                if runner.device.type == "cpu" or state.step < 2:  # a GPU is not waited for at each step
                    self._watch(float(runner.world.total(self._losses[-1].clone())))
                warmup = min(1.0, (state.step + 1) / (settings.warmup_steps or 1))
                runner.update(state.step + 1, warmup * min(1.0, (1 - state.progress) / (settings.cooldown or 1e-9)))
                state.step, state.tokens = state.step + 1, state.tokens + batch.tokens.size

                before, overdue = state.progress, time.monotonic() - self._saved_at > SAVE_SECONDS
                state.progress, stop, save = runner.world.greatest(self._progress(), interrupted.is_set(), overdue)
                if int(state.progress * _RECORDS) > int(before * _RECORDS) or len(self._losses) >= 50 or stop or save:
                    self._record()
                if int(state.progress * self.checks) > state.checks or stop or save:
                    self._check(scheduled=int(state.progress * self.checks) > state.checks)
                if stop and state.progress < 1:
                    raise KeyboardInterrupt(f"Saved at step {state.step}. Run the command with --resume to go on.")
                show(state.progress, self._status)

    def finish(self, result: dict[str, Any]) -> None:
        """Mark the run as finished, with this result."""
        if self.folder:
            self.folder.finish(self.task.finished(self.plan.replace(result=result).stored(), result))

    def _progress(self) -> float:
        """The share of whichever budget is the most spent."""
        settings, state = self.plan.settings, self.state
        shares = [state.progress, state.step / settings.steps if settings.steps else 0.0]
        if state.last_step:
            shares.append(state.progress + (1 - state.progress) / max(1, state.last_step + 1 - state.step))
        if settings.seconds:
            now, (began, progress) = time.monotonic(), self._resumed_at
            one_step = (now - began) / (state.step - self._first_step)
            end = self.started + settings.seconds - self._closing_seconds - self._check_seconds - one_step / 2
            # If getting ready took the whole budget, a model that is a little late beats none.
            available = max(end - began, 0.2 * settings.seconds * (1 - progress))
            shares.append(progress + (1 - progress) * (now - began) / available)
        return min(1.0, max(shares))

    def _watch(self, loss: float) -> None:
        """Stop at a loss that no working model has. Until the first save, remember weights that did work."""
        state, limit = self.state, 10 * math.log(self.plan.spec.output_vocab_size) + 10
        if loss < limit:
            if self.folder and not state.best_step and self._base is None and state.step & (state.step - 1) == 0:
                weights = self.runner.objective.model.state_dict()
                self._last_good = {name: weight.clone() for name, weight in weights.items()}
            return
        if self.folder and self._last_good and not state.best_step:
            self.folder.save_weights(_arrays(self._last_good))
        settings = self.plan.settings
        kept = "The last good weights are kept. " if state.best_step or self._last_good else ""
        raise Diverged(
            f"Training diverged at step {state.step + 1}, with a loss of {loss:.3g}. {kept}"
            f"Start again with lower rates, such as --train.lr {min(settings.lr / 4, 0.005):.2g} "
            f"--train.adam_lr {min(settings.adam_lr / 4, 0.003):.2g}, or a longer --train.warmup_steps."
        )

    def _record(self) -> None:
        state, now = self.state, time.monotonic()
        loss = float(self.runner.world.total(torch.stack(self._losses).mean()))
        if self.runner.device.type != "cpu":
            self._watch(loss)
        speed = (state.tokens - self._last_record[1]) / max(1e-9, now - self._last_record[0])
        self._losses, self._last_record = [], (now, state.tokens)
        self._add_metrics(loss=loss, tokens_per_second=round(speed))
        began, progress = self._resumed_at
        left = (now - began) * (1 - state.progress) / max(1e-9, state.progress - progress)
        self._status = f"loss {loss:.3f}  {quantity(speed)} tokens/s  {duration(left)} left"

    def _add_metrics(self, **values: Any) -> None:
        state = self.state
        state.seconds = time.monotonic() - self.started
        state.metrics.append(Metric(step=state.step, tokens=state.tokens, seconds=round(state.seconds, 3), **values))
        self._on_record(state.metrics[-1])

    def _validate(self, validation: Batch) -> dict[str, float]:
        figures = {"val_loss": self.runner.total_loss(validation) / validation.terms}
        if (accuracy := self.task.accuracy(self.runner)) is not None:
            figures["val_accuracy"] = accuracy
        return figures

    def save_weights(self, folder: RunFolder) -> None:
        model, share = self.runner.objective.model, self.task.base_share
        if self._base is None:
            return folder.save_weights(_arrays(model.state_dict()))
        base = base_weights(self.plan.spec, self._base)
        learnt = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        trained = _arrays(learnt if self.plan.lora else model.state_dict())
        for name, weight in trained.items() if share else ():
            if name in base or name.endswith(".up"):
                trained[name] = weight + share * (base.get(name, 0) - weight)
        return folder.save_weights(merged(base, trained), trained if self.plan.lora else None)

    def _worse_than_base(self) -> bool:
        base, latest = self.state.metrics[0], self.state.metrics[-1]
        if base.val_accuracy is not None and latest.val_accuracy is not None:
            return latest.val_accuracy < base.val_accuracy
        return base.step == 0 and (latest.val_loss or 0) > (base.val_loss or 0)

    def _check(self, scheduled: bool) -> None:
        """Validate and save. A check out of turn changes nothing that the rest of the run depends on."""
        settings, state, began = self.plan.settings, self.state, time.monotonic()
        loss = None
        if self.validation is not None:
            figures = self._validate(self.validation)
            self._watch(loss := figures["val_loss"])
            self._add_metrics(**figures)
        elif not all(weight.isfinite().all() for weight in self.runner.objective.parameters()):
            self._watch(math.nan)
        better = loss is None or state.best_loss is None or loss < state.best_loss
        if scheduled:
            state.checks = int(state.progress * self.checks)
            state.setbacks = 0 if better else state.setbacks + 1
        if settings.early_stop and state.setbacks >= _PATIENCE and not state.last_step and state.progress < 0.7:
            state.last_step = state.step + math.ceil(_WIND_DOWN * state.step)
            log.info("The validation loss has stopped improving, so the run is ending early.")
        keep = settings.keep == "last" or (better and (scheduled or state.best_loss is None))
        if keep and scheduled:
            state.best_loss = loss
        keep = keep and not (settings.beat_base and loss is not None and self._worse_than_base())
        if keep:
            state.best_step, self._last_good = state.step, None
        if self.folder:
            if keep:
                self.save_weights(self.folder)
            elif self._base is not None and not state.best_step:
                self.folder.save_weights(base_weights(self.plan.spec, self._base))
            state.seconds = time.monotonic() - self.started
            self.folder.save_state(state, _arrays(self.runner.state()))
            self.folder.save_metrics(state.metrics)
        self._saved_at = time.monotonic()
        self._check_seconds = self._saved_at - began
        self._last_record = (self._saved_at, state.tokens)


def _monitored(validation: Batch | None, trained_tokens: int, checks: int) -> Batch | None:
    """Evenly spaced rows, few enough to cost little beside this much training."""
    if validation is None:
        return None
    allowed = max(min(8192, trained_tokens / 10), 1024, _VALIDATION_SHARE * trained_tokens / checks)
    stride = math.ceil(validation.tokens.size / allowed)
    return validation if stride == 1 else validation.rows(slice(None, None, stride))


def _arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}


@contextmanager
def _interruptions() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM ask for a save at the end of the step. A second Ctrl-C does not wait."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return
    first_at = 0.0

    def handle(number: int, frame: object) -> None:
        nonlocal first_at
        if not asked.is_set():
            first_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - first_at > 1:  # a launcher may pass the same one on
            raise KeyboardInterrupt
        asked.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
