"""One run of a study."""

import time
from math import log
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel

from lmkiln import checkpoint
from lmkiln.checkpoint import Manifest, curve
from lmkiln.data.batches import Batch
from lmkiln.data.sources import Source
from lmkiln.errors import UserError
from lmkiln.hardware import peak_memory
from lmkiln.nn.plugins import load_plugin
from lmkiln.presets import DEFAULT_PRESET, get_preset
from lmkiln.spec import IGNORED, Spec
from lmkiln.study.design import Score
from lmkiln.tokenizer import Tokenizer
from lmkiln.training import resuming
from lmkiln.training.folder import RunFolder
from lmkiln.training.job import Plan, Record
from lmkiln.training.learner import Learner
from lmkiln.training.loop import Diverged, Loop, monitored
from lmkiln.training.objective import Objective
from lmkiln.training.ranks import Ranks
from lmkiln.training.start import new_model
from lmkiln.training.text_task import TextTask

_CHECKS = 10


class Job(BaseModel):
    folder: Path
    source: Source
    validation: Source | None
    tokenizer: Path
    spec: Spec
    record: Record
    plugin: str | None
    part: tuple[float, float]  # of the held-out text, to score on
    device: str
    threads: int


def _part(validation: Batch, part: tuple[float, float]) -> Batch:
    """Only the targets in this stretch count."""
    flat = np.flatnonzero(validation.targets != IGNORED)
    targets = np.full_like(validation.targets, IGNORED)
    chosen = flat[round(part[0] * len(flat)) : round(part[1] * len(flat))]
    targets.flat[chosen] = validation.targets.flat[chosen]
    rows = (targets != IGNORED).any(axis=1)
    return Batch(validation.tokens[rows], targets[rows])


def run(job: Job) -> None:
    folder, device = RunFolder(job.folder), torch.device(job.device)
    record, settings = job.record, job.record.settings
    tokenizer, task = Tokenizer.from_file(job.tokenizer), TextTask(job.source, job.validation)
    if task.fingerprint != record.fingerprint:
        raise UserError("The data changed while the study was running.")
    sampling = get_preset(record.preset or DEFAULT_PRESET).sampling
    manifest = Manifest(model=job.spec, markers=tokenizer.markers, sampling=sampling).with_training(record)
    material = task.load(Plan(manifest, tokenizer, settings, record.data))
    if material.validation is None:
        raise UserError("There is too little text to hold any out and score on. Give more, or a --val file.")
    scored = _part(material.validation, job.part)
    size = material.validation_bytes
    if job.part != (0, 1):
        size = len(tokenizer.decode(scored.targets[scored.targets != IGNORED].tolist()).encode())
    to_bits_per_byte = scored.counted / size / log(2)

    model = new_model(job.spec, settings.seed, load_plugin(job.plugin))
    learner = Learner(Objective(model, settings.label_smoothing), settings, device, job.threads, Ranks())
    with folder.claim(resume=True), learner:
        state = resuming.restore(learner, folder.load_state() if folder.resumable else None)
        checkpoint.write_description(folder.path, manifest, tokenizer)
        learner.warm_up(material.batches.at(0, 0.0))
        watched = monitored(scored, record.planned_tokens, _CHECKS)
        loop = Loop(learner, material.batches, watched, state, folder, time.monotonic() - state.seconds, checks=_CHECKS)
        bits_per_byte = None
        try:
            loop.run()
            bits_per_byte = learner.total_loss(scored, "f32") / scored.counted * to_bits_per_byte
        except Diverged:
            folder.save_metrics(state.metrics)
        checks = [(each.tokens, each.seconds, each.val_loss) for each in state.metrics]
        result = Score(
            bits_per_byte=bits_per_byte,
            untrained_bits_per_byte=log(job.spec.output_vocab_size) * to_bits_per_byte,
            curve=[(tokens, seconds, loss * to_bits_per_byte) for tokens, seconds, loss in checks if loss is not None],
            steps=state.step,
            tokens=state.tokens,
            seconds=state.seconds,
            tokens_per_second=float(
                np.median([speed for _, speed in curve(state.metrics, "tokens_per_second")] or [0])
            ),
            peak_memory=torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_memory(),
        ).model_dump(exclude_unset=True)
        folder.finish(manifest.with_training(record.model_copy(update={"result": result})))
