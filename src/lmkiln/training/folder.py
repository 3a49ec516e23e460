"""The folder of a run in progress. Each file in it is always whole, whenever the process is killed."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from safetensors import safe_open

from lmkiln import checkpoint, storage
from lmkiln.checkpoint import Manifest
from lmkiln.errors import UserError, reading

RESUME = "resume.safetensors"
METRICS = "metrics.jsonl"
PICTURE = "loss.png"
_LOCK = ".lock"


@dataclass
class RunState:
    """How far a run has come."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # of the budget, over all sittings
    progress: float = 0.0  # through the schedule, from 0 to 1
    checks: int = 0  # validations so far
    best_loss: float | None = None
    best_step: int = 0
    setbacks: int = 0  # validations in a row that were no better than the best
    last_step: int | None = None  # set when the run is to wind down early
    metrics: list[dict[str, Any]] = field(default_factory=list)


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
        text = np.frombuffer(json.dumps(asdict(state)).encode(), np.uint8)
        checkpoint.write_tensors(self.path / RESUME, {**tensors, "run_state": text})

    def load_state(self) -> tuple[RunState, dict[str, np.ndarray]]:
        with reading(self.path / RESUME, "a run's state"), safe_open(self.path / RESUME, "numpy") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            return RunState(**json.loads(tensors.pop("run_state").tobytes())), tensors

    def save_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        checkpoint.write_tensors(self.path / checkpoint.WEIGHTS, weights)

    def save_metrics(self, metrics: list[dict[str, Any]]) -> None:
        storage.write_text(self.path / METRICS, "".join(json.dumps(record) + "\n" for record in metrics))

    def finish(self, manifest: Manifest) -> None:
        """`manifest` now holds the run's result, which is what marks it as finished."""
        checkpoint.write_manifest(self.path, manifest)
        (self.path / RESUME).unlink(missing_ok=True)
