"""One run of a study."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import AliasChoices, BaseModel, Field

from lmkiln.core import checkpoint
from lmkiln.core.checkpoint import Manifest, Result, curve
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.core.weights import Weights
from lmkiln.engine.runtime import Runtime
from lmkiln.errors import UserError, validated
from lmkiln.formats import open_checkpoint
from lmkiln.model import Model
from lmkiln.nn.plugins import load_plugin
from lmkiln.readers.sources import Source
from lmkiln.study.movement import Movement, grouped_values, movements
from lmkiln.system.hardware import peak_memory
from lmkiln.training.distributed import World
from lmkiln.training.plan import RunPlan
from lmkiln.training.scoring import MEASURES, Part
from lmkiln.training.state import RunFolder
from lmkiln.training.tasks import task_class
from lmkiln.training.trainer import Diverged, Trainer

_CHECKS = 10  # the points of a run's curve in the report
_LARGE_MODELS_CHECKS = 2  # each saves the model, which for a large one takes seconds


class Job(BaseModel):
    """What a worker process is sent."""

    folder: Path
    source: Source
    validation: Source | None
    manifest: Manifest  # with the tokenizer, the stored form of the run's plan
    tokenizer: Path
    base: str | None
    plugin: str | None
    own_tensors: list[str]  # those that the baseline lacks
    part: Part
    device: str
    threads: int


class Score(Result):
    """How one run ended. The second name of a field is that of format version 1."""

    score: float | None = Field(validation_alias=AliasChoices("score", "bits_per_byte"))  # None if it diverged
    untrained: float = Field(validation_alias=AliasChoices("untrained", "untrained_bits_per_byte"))
    rows: int | None = None  # that the score is a share of
    curve: list[tuple[int, float, float]]  # tokens, seconds, and the held-out loss: in bits per byte, if the score is
    tokens_per_second: float
    peak_memory: int
    trained_parameters: int | None = None
    movements: Sequence[Movement] = ()

    @property
    def counted(self) -> float:
        """A run that diverged counts as a model that learnt nothing."""
        return self.untrained if self.score is None else self.score


def read_score(folder: Path) -> Score | None:
    result = checkpoint.read_manifest(folder).result if (folder / checkpoint.MANIFEST).exists() else None
    return None if result is None else validated(Score, result.model_dump(), f"{folder} result")


def _saved_model(job: Job) -> Model:
    """Its packed weights are used once, so they stay out of the cache."""
    saved = checkpoint.read_folder(job.folder)
    saved = replace(saved, weights=Weights(saved.weights.shapes, saved.weights.read))
    plugin = job.plugin if saved.spec.plugins else None
    # One precision for all variants: a plug-in's parts cannot run in int8.
    return Model(saved, Runtime.choose(saved.spec, None if job.base else "f32", job.device, job.threads, plugin=plugin))


def run(job: Job) -> None:
    folder, device = RunFolder(job.folder), torch.device(job.device)
    plan = RunPlan.from_stored(job.manifest, Tokenizer.from_file(job.tokenizer, job.manifest.special_tokens))
    task = task_class(plan.task)(job.source, job.validation, math.inf, job.part)
    base = open_checkpoint(job.base) if job.base else None
    if task.fingerprint != plan.fingerprint or (base and base.fingerprint() != plan.sources["base"]):
        raise UserError("The data, or the model to go on from, changed while the study was running.")
    task.prepare(plan)
    if task.validation is None:
        raise UserError("There is too little data to hold any out and score on. Give more, or a --val file.")
    measure, in_bits = MEASURES[task.measure], task.measure == "bits_per_byte"
    scale = task.validation.terms / task.validation_bytes / math.log(2) if in_bits else 1.0  # of a loss
    checks = _LARGE_MODELS_CHECKS if base and plan.planned_tokens < plan.spec.num_parameters() / 20 else _CHECKS
    plugin = load_plugin(job.plugin, plan.plugin_settings)
    trainer = Trainer(task, plan, folder, device, job.threads, World(), checks, base, plugin)
    model = trainer.runner.objective.model
    with folder.claim(resume=True), trainer:
        before = grouped_values(model, job.own_tensors)
        untrained = 0.0 if measure.higher_is_better else math.log(plan.spec.output_vocab_size) * scale
        trainer.start_from(None)
        if saved := folder.load_state():
            trainer.start_from(saved)
        state, figures = trainer.state, dict[str, Any]()
        try:
            if trainer.learns:
                trainer.runner.warm_up(task.batches.at(0, 0.0))  # so that compiling is not charged to the run's time
                trainer.run(time.monotonic())
            else:  # the control for LoRA is the base itself
                trainer.save_weights(folder)
            memory = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_memory()
            value, rows, more = task.score(trainer.runner, partial(_saved_model, job))
            figures = {"rows": rows} | dict(more or {})
            figures |= {"movements": movements(before, grouped_values(model, job.own_tensors))}
        except Diverged:
            folder.save_metrics(state.metrics)
            value, memory = math.nan, peak_memory()
        losses = [(each.tokens, each.seconds, each.val_loss) for each in state.metrics]
        result = Score(
            score=value if math.isfinite(value) else None,
            untrained=untrained,
            curve=[(tokens, seconds, loss * scale) for tokens, seconds, loss in losses if loss is not None],
            steps=state.step,
            tokens=state.tokens,
            seconds=state.seconds,
            tokens_per_second=float(
                np.median([speed for _, speed in curve(state.metrics, "tokens_per_second")] or [0])
            ),
            peak_memory=memory,
            trained_parameters=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            **figures,
        )
        trainer.finish(result.model_dump(exclude_unset=True))
