"""Where a run stands, and the folder that keeps that. Each file in it is whole, whenever the process is killed."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import numpy as np
from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field
from safetensors import safe_open

from lmkiln.core import checkpoint
from lmkiln.core.adapters import ADAPTERS
from lmkiln.core.checkpoint import Manifest, Metric
from lmkiln.errors import UserError, reading, validated
from lmkiln.system import storage

RESUME = "resume.safetensors"
PICTURE = "loss.png"
_LOCK = ".lock"
Count = Annotated[int, Field(ge=0, lt=1 << 60)]


class RunState(BaseModel):
    """How far a run has come."""

    model_config = ConfigDict(extra="forbid")

    step: Count = 0
    tokens: Count = 0
    seconds: float = Field(default=0.0, ge=0, lt=1e12)  # of the budget, also before it was resumed
    progress: float = Field(default=0.0, ge=0, le=1)  # through the schedule
    checks: Count = 0  # validations so far
    best_loss: float | None = None
    best_step: Count = 0
    setbacks: Count = 0  # validations in a row that were no better than the best
    last_step: Count | None = None  # set when the run is to wind down early
    metrics: list[Metric] = []


Saved = tuple[RunState, dict[str, np.ndarray]]  # with the weights and the optimizer's tensors


@contextmanager
def claimed(folder: Path, mark: str) -> Iterator[None]:
    """Hold a folder that is new, empty, or has the file `mark`, against other runs.

    If no mark comes to be written in a new one, it goes again.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a new or empty folder as --out.")
    names = {path.name for path in folder.glob("*") if path.name != _LOCK and path.suffix != ".partial"}
    if names and mark not in names:
        raise UserError(f"{folder} holds other files, and nothing is overwritten. Name a new or empty --out.")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / _LOCK, timeout=0).acquire()
    except Timeout:
        raise UserError(f"Another run is training in {folder}. Wait for it, or name another --out.") from None
    try:
        with lock:
            for abandoned in folder.glob(".*.partial"):
                abandoned.unlink()
            yield
    finally:
        with suppress(OSError):
            if created and not (folder / mark).exists():
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def resumable(self) -> bool:
        return (self.path / RESUME).exists()

    @contextmanager
    def claim(self, resume: bool) -> Iterator[None]:
        self._refuse_a_model(resume)  # before the lock file is made, so that a refusal leaves no trace
        with claimed(self.path, checkpoint.MANIFEST):
            self._refuse_a_model(resume)
            yield

    def _refuse_a_model(self, resume: bool) -> None:
        if not resume and (self.resumable or (self.path / checkpoint.WEIGHTS).exists()):
            raise UserError(
                f"{self.path} already holds a model. Go on with it by --resume, name another --out, or delete it."
            )

    def save_state(self, state: RunState, tensors: Mapping[str, np.ndarray]) -> None:
        text = np.frombuffer(state.model_dump_json(exclude_none=True).encode(), np.uint8)
        checkpoint.write_tensors(self.path / RESUME, {**tensors, "run_state": text})

    def load_state(self) -> Saved | None:
        if not self.resumable:
            return None
        with reading(self.path / RESUME, "a run's state"), safe_open(self.path / RESUME, "numpy") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            return validated(RunState, json.loads(tensors.pop("run_state").tobytes()), RESUME), tensors

    def save_weights(self, weights: Mapping[str, np.ndarray], adapters: Mapping[str, np.ndarray] | None = None) -> None:
        """`adapters` are merged into the weights, and kept beside them for an export."""
        checkpoint.write_tensors(self.path / checkpoint.WEIGHTS, weights)
        if adapters:
            checkpoint.write_tensors(self.path / ADAPTERS, adapters)

    def save_metrics(self, metrics: list[Metric]) -> None:
        storage.write_text(
            self.path / checkpoint.METRICS, "".join(each.model_dump_json(exclude_none=True) + "\n" for each in metrics)
        )

    def finish(self, manifest: Manifest) -> None:
        """`manifest` now holds the run's result, which is what marks it as finished."""
        checkpoint.write_manifest(self.path, manifest)
        (self.path / RESUME).unlink(missing_ok=True)
