"""The training loop: steps, checks on held-out data, saves, and the end."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lmkiln.checkpoint import Metric
from lmkiln.data.batches import Batch, Batches
from lmkiln.errors import UserError
from lmkiln.progress import duration, progress_bar, quantity
from lmkiln.spec import IGNORED
from lmkiln.training.folder import RunFolder, RunState
from lmkiln.training.job import Retrieval
from lmkiln.training.learner import Learner

log = logging.getLogger(__name__)

_RECORDS = 100  # of the training loss
_VALIDATION_SHARE = 0.05  # tokens validated on, for each token trained on
_SAVE_SECONDS = 120
_PATIENCE = 2  # checks without a gain, before the run winds down
_WIND_DOWN = 0.25  # more steps then, for the learning rate to fall in


class Diverged(UserError):
    pass


@dataclass
class Loop:
    learner: Learner
    batches: Batches
    validation: Batch | None
    state: RunState
    folder: RunFolder | None  # None in a process that saves nothing
    started: float  # by time.monotonic, less the time of earlier sittings
    closing_seconds: float = 0.0  # of the budget, for whatever the caller does afterwards
    checks: int = 8  # validations in a run, the last at its end
    base_weights: Mapping[str, np.ndarray] | None = None  # of the trained model that the run goes on from
    retrieval: Retrieval | None = None  # if given, weights are judged by this, and not by the loss
    on_record: Callable[[Metric], None] = lambda record: None

    def run(self) -> None:
        settings, state = self.learner.settings, self.state
        self._check_seconds = 0.0
        if self.base_weights is not None and not state.step and self.validation is not None:
            began = time.monotonic()
            self._add_metrics(**self._validate(self.validation))
            self._check_seconds = time.monotonic() - began
        self._sitting = (time.monotonic(), state.progress)
        self._span = (time.monotonic(), state.tokens)
        self._losses: list[torch.Tensor] = []
        self._saved_at, self._words = time.monotonic(), ""
        self._last_good: dict[str, torch.Tensor] | None = None
        self._first_step = state.step
        with _interruptions() as interrupted, progress_bar("Training") as show:
            while state.progress < 1:
                batch = self.batches.at(state.step, state.progress)
                self._losses.append(self.learner.find_gradients(batch, state.step))
                if self.learner.device.type == "cpu" or state.step < 2:  # a GPU is not waited for at each step
                    self._watch(float(self.learner.ranks.total(self._losses[-1].clone())))
                warmth = min(1.0, (state.step + 1) / (settings.warmup_steps or 1))
                self.learner.update(
                    state.step + 1, warmth * min(1.0, (1 - state.progress) / (settings.cooldown or 1e-9))
                )
                state.step, state.tokens = state.step + 1, state.tokens + batch.tokens.size

                before, overdue = state.progress, time.monotonic() - self._saved_at > _SAVE_SECONDS
                state.progress, stop, save = self.learner.ranks.greatest(
                    self._progress(), interrupted.is_set(), overdue
                )
                if int(state.progress * _RECORDS) > int(before * _RECORDS) or len(self._losses) >= 50 or stop or save:
                    self._record()
                if int(state.progress * self.checks) > state.checks or stop or save:
                    self._check(scheduled=int(state.progress * self.checks) > state.checks)
                if stop and state.progress < 1:
                    raise KeyboardInterrupt(f"Saved at step {state.step}. Run the command with --resume to go on.")
                show(state.progress, self._words)

    def _progress(self) -> float:
        """The share of whichever budget is the most spent."""
        settings, state = self.learner.settings, self.state
        shares = [state.progress, state.step / settings.steps if settings.steps else 0.0]
        if state.last_step:
            shares.append(state.progress + (1 - state.progress) / max(1, state.last_step + 1 - state.step))
        if settings.seconds:
            now, (began, progress) = time.monotonic(), self._sitting
            one_step = (now - began) / (state.step - self._first_step)
            end = self.started + settings.seconds - self.closing_seconds - self._check_seconds - one_step / 2
            # If getting ready took the whole budget, a model that is a little late beats none.
            available = max(end - began, 0.2 * settings.seconds * (1 - progress))
            shares.append(progress + (1 - progress) * (now - began) / available)
        return min(1.0, max(shares))

    def _watch(self, loss: float) -> None:
        """Stop at a loss that no working model has. Until the first save, remember weights that did work."""
        state, limit = self.state, 10 * math.log(self.learner.objective.model.spec.output_vocab_size) + 10
        if loss < limit:
            if self.folder and not state.best_step and self.base_weights is None and state.step & (state.step - 1) == 0:
                weights = self.learner.objective.weights()
                self._last_good = {name: weight.clone() for name, weight in weights.items()}
            return
        if self.folder and self._last_good and not state.best_step:
            self.folder.save_weights(_arrays(self._last_good))
        settings = self.learner.settings
        raise Diverged(
            f"Training diverged at step {state.step + 1}, with a loss of {loss:.3g}. "
            + "The last good weights are kept. " * bool(state.best_step or self._last_good)
            + f"Start again with lower rates, such as --train.lr {min(settings.lr / 4, 0.005):.2g} "
            f"--train.adam_lr {min(settings.adam_lr / 4, 0.003):.2g}, or a longer --train.warmup_steps."
        )

    def _record(self) -> None:
        state, now = self.state, time.monotonic()
        loss = float(self.learner.ranks.total(torch.stack(self._losses).mean()))
        if self.learner.device.type != "cpu":
            self._watch(loss)
        speed = (state.tokens - self._span[1]) / max(1e-9, now - self._span[0])
        self._losses, self._span = [], (now, state.tokens)
        self._add_metrics(loss=loss, tokens_per_second=round(speed))
        began, progress = self._sitting
        left = (now - began) * (1 - state.progress) / max(1e-9, state.progress - progress)
        self._words = f"loss {loss:.3f}  {quantity(speed)} tokens/s  {duration(left)} left"

    def _add_metrics(self, **values: Any) -> None:
        state = self.state
        state.seconds = time.monotonic() - self.started
        state.metrics.append(Metric(step=state.step, tokens=state.tokens, seconds=round(state.seconds, 3), **values))
        self.on_record(state.metrics[-1])

    def _validate(self, validation: Batch) -> dict[str, float]:
        figures = {"val_loss": self.learner.total_loss(validation) / validation.counted}
        if self.retrieval is not None:
            asked, stored = map(self.learner.text_vectors, self.retrieval)
            truths, classes = (batch.targets[batch.targets != IGNORED] for batch in self.retrieval)
            figures["val_accuracy"] = float(np.mean(classes[(asked @ stored.T).argmax(1).cpu().numpy()] == truths))
        return figures

    def _worse_than_base(self) -> bool:
        base, latest = self.state.metrics[0], self.state.metrics[-1]
        if base.val_accuracy is not None and latest.val_accuracy is not None:
            return latest.val_accuracy < base.val_accuracy
        return base.step == 0 and (latest.val_loss or 0) > (base.val_loss or 0)

    def _check(self, scheduled: bool) -> None:
        """Validate and save. A check out of turn changes nothing that the rest of the run depends on."""
        settings, state, began = self.learner.settings, self.state, time.monotonic()
        loss = None
        if self.validation is not None:
            figures = self._validate(self.validation)
            self._watch(loss := figures["val_loss"])
            self._add_metrics(**figures)
        elif not all(weight.isfinite().all() for weight in self.learner.objective.parameters()):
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
                self.folder.save_weights(_arrays(self.learner.objective.weights()))
            elif self.base_weights is not None and not state.best_step:
                self.folder.save_weights(self.base_weights)
            state.seconds = time.monotonic() - self.started
            self.folder.save_state(state, _arrays(self.learner.state()))
            self.folder.save_metrics(state.metrics)
        self._saved_at = time.monotonic()
        self._check_seconds = self._saved_at - began
        self._span = (self._saved_at, state.tokens)


def monitored(validation: Batch | None, trained_tokens: int, checks: int) -> Batch | None:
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
