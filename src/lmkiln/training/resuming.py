"""Picking up a run where it was saved."""

import logging

import numpy as np
import torch

from lmkiln import checkpoint
from lmkiln.errors import UserError, validated
from lmkiln.training.folder import RESUME, RunFolder, RunState
from lmkiln.training.job import Record
from lmkiln.training.learner import Learner
from lmkiln.training.options import Options

log = logging.getLogger(__name__)

Saved = tuple[RunState, dict[str, np.ndarray]]


def saved_manifest(
    folder: RunFolder, options: Options, fingerprint: str, sources: dict[str, str]
) -> checkpoint.Manifest | None:
    """That of the run to go on with, or None to start afresh."""
    if not options.resume or not (folder.path / checkpoint.MANIFEST).exists():
        return None
    manifest = checkpoint.read_manifest(folder.path)
    if manifest.training is None:
        raise UserError(
            f"{folder.path} was not made by `train`, so it cannot be resumed. Train on from it with --from."
        )
    record = validated(Record, manifest.training, "training")
    if record.result is None and not folder.resumable:
        if (folder.path / checkpoint.METRICS).exists():  # it is saved after the state
            raise UserError(
                f"{folder.path} has lost its {RESUME}, so it cannot be resumed. Train on from it with --from."
            )
        log.info("Nothing was saved to resume from, so the run starts afresh.")
        return None
    if record.fingerprint != fingerprint:
        raise UserError(
            f"The data is not what the run in {folder.path} began with. "
            "Give the same files, --val and columns, or start a new run with --from."
        )
    resolved = {f"model.{name}": value for name, value in manifest.model.model_dump().items()}
    resolved |= {f"train.{name}": value for name, value in record.settings.model_dump().items()}
    resolved |= {"preset": record.preset, "task": "embed" if record.task == "embed" else "lm"}
    had = {name: str(value).lower() for name, value in resolved.items()} | record.asked
    for name, flag in (("base", "--from"), ("plugin", "--plugin")):
        if name in sources and record.sources.get(name, sources[name]) != sources[name]:
            raise UserError(
                f"The run in {folder.path} began with another {flag} than what {getattr(options, name)} now holds. "
                "Give the same one again, or start a new run with a new --out."
            )
    for name, value in options.asked().items():
        if had.get(name) != value and name not in record.sources:  # those are known by content, under any name
            raise UserError(
                f"A run goes on with the settings it began with, and this one had {name} {had.get(name, 'unset')}, "
                f"not {value}. Leave that out, or train on from it with --from {folder.path} and a new --out."
            )
    if record.result is None and "base" in record.asked and options.base is None:
        raise UserError(f"This run went on from {record.asked['base']}. Give the same --from again.")
    return manifest


def restore(learner: Learner, saved: Saved | None) -> RunState:
    if saved is None:
        return RunState()
    state, arrays = saved
    for name, tensor in learner.state().items():
        if name not in arrays or arrays[name].size != tensor.numel():
            raise UserError(f"The saved state does not match the model at {name}. Train on from it with --from.")
        tensor.copy_(torch.tensor(arrays.pop(name)).view_as(tensor))
    log.info(f"Resuming from step {state.step}.")
    return state
