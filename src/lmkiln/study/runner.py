"""One run of a study."""

import time
from math import log
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel

from lmkiln.core.checkpoint import Manifest, curve
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError
from lmkiln.nn.plugins import load_plugin
from lmkiln.readers.sources import Source
from lmkiln.study.design import Score
from lmkiln.system.hardware import peak_memory
from lmkiln.training.data.batches import Batch
from lmkiln.training.distributed import World
from lmkiln.training.plan import RunPlan
from lmkiln.training.state import RunFolder
from lmkiln.training.tasks.text import TextTask
from lmkiln.training.trainer import Diverged, Trainer

_CHECKS = 10  # the points of a run's curve in the report


class Job(BaseModel):
    """What a worker process is sent."""

    folder: Path
    source: Source
    validation: Source | None
    manifest: Manifest  # with the tokenizer, the stored form of the run's plan
    tokenizer: Path
    plugin: str | None
    part: tuple[float, float]  # of the held-out text, to score on
    device: str
    threads: int


def _part(validation: Batch, part: tuple[float, float]) -> Batch:
    """Only the targets in this part count."""
    places, counted = np.flatnonzero(validation.counted), np.zeros_like(validation.counted)
    counted.flat[places[round(part[0] * len(places)) : round(part[1] * len(places))]] = True
    return validation._replace(counted=counted).rows(np.flatnonzero(counted.any(axis=1)))


def run(job: Job) -> None:
    folder, device = RunFolder(job.folder), torch.device(job.device)
    plan = RunPlan.from_stored(job.manifest, Tokenizer.from_file(job.tokenizer))
    task = TextTask(job.source, job.validation)
    if task.fingerprint != plan.fingerprint:
        raise UserError("The data changed while the study was running.")
    task.prepare(plan)
    if task.validation is None:
        raise UserError("There is too little text to hold any out and score on. Give more, or a --val file.")
    task.validation = scored = _part(task.validation, job.part)
    size = task.validation_bytes
    if job.part != (0, 1):
        size = len(plan.tokenizer.decode(scored.fields["targets"][scored.counted].tolist()).encode())
    to_bits_per_byte = scored.terms / size / log(2)

    trainer = Trainer(task, plan, folder, device, job.threads, World(), _CHECKS, plugin=load_plugin(job.plugin))
    with folder.claim(resume=True), trainer:
        trainer.start_from(folder.load_state())
        trainer.runner.warm_up(task.batches.at(0, 0.0))  # so that compiling is not charged to the run's time
        state, bits_per_byte = trainer.state, None
        try:
            trainer.run(time.monotonic())
            bits_per_byte = trainer.runner.total_loss(scored, "f32") / scored.terms * to_bits_per_byte
        except Diverged:
            folder.save_metrics(state.metrics)
        checks = [(each.tokens, each.seconds, each.val_loss) for each in state.metrics]
        speeds = [speed for _, speed in curve(state.metrics, "tokens_per_second")]
        result = Score(
            bits_per_byte=bits_per_byte,
            untrained_bits_per_byte=log(plan.spec.output_vocab_size) * to_bits_per_byte,
            curve=[(tokens, seconds, loss * to_bits_per_byte) for tokens, seconds, loss in checks if loss is not None],
            steps=state.step,
            tokens=state.tokens,
            seconds=state.seconds,
            tokens_per_second=float(np.median(speeds or [0])),
            peak_memory=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_memory(),
        )
        trainer.finish(result.model_dump(exclude_unset=True))
