"""A model as data, and the folder that lmkiln keeps one in."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError
from safetensors.numpy import save_file

from lmkiln import storage
from lmkiln.errors import UserError, reading, validated
from lmkiln.sampling import Sampling
from lmkiln.spec import Spec
from lmkiln.tokenizer import Markers, Tokenizer
from lmkiln.weights import Weights, open_safetensors

FORMAT_VERSION = 1
MANIFEST = "lmkiln.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"


class Pooling(BaseModel):
    """How a text's states become one vector."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Literal["mean", "first", "last", "max"] = "mean"
    normalize: bool = False
    max_tokens: int | None = Field(default=None, ge=1)  # the context, if None


class Manifest(BaseModel):
    """Everything about a model but its weights and vocabulary."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Spec
    markers: Markers = Markers()
    sampling: Sampling = Sampling()
    pooling: Pooling = Pooling()
    training: dict[str, Any] | None = None  # the resolved settings of the run that made it

    def with_training(self, record: BaseModel) -> "Manifest":
        return self.model_copy(update={"training": record.model_dump(mode="json")})


@dataclass(frozen=True)
class Checkpoint:
    name: str
    manifest: Manifest
    tokenizer: Tokenizer
    weights: Weights

    @property
    def spec(self) -> Spec:
        return self.manifest.model


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "a JSON object"):
        return {**json.loads(path.read_bytes())}


def read_manifest(folder: Path) -> Manifest:
    fields = read_json(folder / MANIFEST)
    version = fields.pop("format_version", None)
    if version != FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this lmkiln reads up to {FORMAT_VERSION}. Upgrade lmkiln."
        )
    return validated(Manifest, fields, str(folder / MANIFEST))


def read_folder(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)
    if not (folder / WEIGHTS).exists():
        raise UserError(f"{folder} has no weights yet. Wait for its training run, or go on with --resume.")
    tokenizer = Tokenizer.from_file(folder / TOKENIZER, manifest.markers)
    weights = open_safetensors([folder / WEIGHTS])
    weights.check(manifest.model, folder / WEIGHTS)
    return Checkpoint(str(folder), manifest, tokenizer, weights)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = {"format_version": FORMAT_VERSION} | manifest.model_dump(mode="json")
    storage.write_text(folder / MANIFEST, json.dumps(fields, indent=2, ensure_ascii=False) + "\n")


def write_description(folder: Path, manifest: Manifest, tokenizer: Tokenizer) -> None:
    write_manifest(folder, manifest)  # first, because it marks the folder as ours
    storage.write_text(folder / TOKENIZER, tokenizer.to_json())


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None) -> None:
    with storage.replacing(path) as partial:
        try:
            save_file({name: np.ascontiguousarray(tensors[name]) for name in tensors}, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private


def write_folder(folder: Path, checkpoint: Checkpoint) -> None:
    with new_folder(folder) as partial:
        write_description(partial, checkpoint.manifest, checkpoint.tokenizer)
        write_tensors(partial / WEIGHTS, checkpoint.weights)


def refuse_existing(path: Path, unless_empty_folder: bool = False) -> None:
    if path.exists() and not (unless_empty_folder and path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists, and nothing is overwritten. Name another --out, or delete it.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill, which appears as `folder` only once it is complete."""
    refuse_existing(folder, unless_empty_folder=True)
    folder = folder.resolve()
    with storage.replacing(folder, durable=False) as partial:
        partial.mkdir()
        yield partial
        if folder.exists():
            folder.rmdir()
