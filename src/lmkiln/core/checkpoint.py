"""A model as data, and the folder that lmkiln keeps one in."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import xxhash
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from safetensors import SafetensorError
from safetensors.numpy import save_file

from lmkiln.core.answers import Answers
from lmkiln.core.sampling import Sampling, Stopping
from lmkiln.core.spec import Spec
from lmkiln.core.tokenizer import SpecialTokens, Tokenizer
from lmkiln.core.weights import Weights, open_safetensors, stream_safetensors
from lmkiln.errors import UserError, reading, unknown, validated
from lmkiln.system import storage

FORMAT_VERSION = 2
MANIFEST = "lmkiln.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"
METRICS = "metrics.jsonl"
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # as sentence-transformers looks for them


class Pooling(BaseModel):
    """How a text's states become one vector."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    mode: Literal["mean", "first", "last", "max"] = "mean"
    normalize: bool = False
    max_tokens: int | None = Field(default=None, ge=1)  # in one window of a text; the context, if None
    dimensions: int | None = Field(default=None, ge=1)  # how many of a vector's first values are kept
    prompts: dict[str, str] = {}  # by name, such as "query": what is put before a text
    default_prompt_name: str | None = None
    include_prompt: bool = True  # whether the prompt's own states are pooled

    def prompt(self, name: str | None) -> str:
        """Every model has the prompts "query" and "document", if only as its default one, or none."""
        for found in filter(self.prompts.get, _DOCUMENT_PROMPTS if name == "document" else [name or ""]):
            return self.prompts[found]
        if name is not None and name not in (known := dict.fromkeys([*self.prompts, "query", "document"])):
            raise unknown("prompt name", name, known)
        return "" if name in self.prompts else self.prompts.get(self.default_prompt_name or "", "")


class Labels(BaseModel):
    """A classifier's probabilities are a softmax of `sharpness` times a text's cosines with its classes' directions.

    A model with a scorer has scores from that, which pass through `activation`. With one label, it ranks pairs.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    names: tuple[str, ...] = ()
    sharpness: float = Field(default=16.0, gt=0, lt=1e4)
    activation: Literal["softmax", "sigmoid", "none"] = "softmax"


class Stage(BaseModel):
    """A finished training run that went into a model."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    task: str
    lora: int | None = None
    steps: int
    tokens: int
    seconds: float


class Provenance(BaseModel):
    """Where a model comes from. It names no path or data file, since models are shared."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    base: str | None = None  # the pretrained model at the root: a hub id, or else only a name
    license: str | None = None  # the base's
    architecture: str | None = None  # its model_type in transformers, which an export keeps if it can
    stages: tuple[Stage, ...] = ()  # the oldest first, without the run in the manifest's `training`


class Result(BaseModel):
    """What every finished run records. Each kind adds figures of its own."""

    model_config = ConfigDict(frozen=True, extra="allow", allow_inf_nan=False)

    steps: int
    tokens: int
    seconds: float
    val_loss: float | None = None
    val_bits_per_byte: float | None = None


class Metric(BaseModel):
    """A line of the metrics file."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    step: int
    tokens: int
    seconds: float
    loss: float | None = None
    tokens_per_second: int | None = None
    val_loss: float | None = None
    val_accuracy: float | None = None  # the share of held-out texts whose nearest stored one is of their class


def curve(metrics: Iterable[Metric], name: str) -> list[tuple[int, float]]:
    """One of the figures, against the tokens read."""
    return [(each.tokens, loss) for each in metrics if (loss := getattr(each, name)) is not None]


class Manifest(BaseModel):
    """Everything about a model but its weights and vocabulary."""

    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True)

    model: Spec
    # Its key in lmkiln.json is "markers".
    special_tokens: SpecialTokens = Field(
        default=SpecialTokens(), validation_alias="markers", serialization_alias="markers"
    )
    sampling: Sampling = Sampling()
    stopping: Stopping = Stopping()
    pooling: Pooling = Pooling()
    labels: Labels = Labels()
    answers: Answers | None = None
    encoder_logits: bool = False  # whether a model that is not causal has a trained head
    headless: bool = False  # whether a causal model came without the head that predicts tokens
    provenance: Provenance = Provenance()
    training: dict[str, Any] | None = None  # the resolved settings of the run that made it

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if max(self.special_tokens.start or 0, *self.special_tokens.ends, 0) >= self.model.vocab_size:
            raise ValueError("a special token is outside the vocabulary")
        tagged = self.answers.fields.size if self.answers and self.answers.tagged else 0
        if len(self.labels.names) + tagged != (
            self.model.scorer[-1].width if self.model.scorer else self.model.classes
        ):
            raise ValueError("there must be a label for each class")
        return self

    @property
    def writes(self) -> bool:
        return self.model.causal and not self.headless

    @property
    def reranks(self) -> bool:
        return bool(self.model.scorer) and len(self.labels.names) == 1

    @property
    def extracts(self) -> bool:
        return self.answers is not None and self.answers.tagged

    @property
    def result(self) -> Result | None:
        """How the run that made it ended, if it has."""
        fields = (self.training or {}).get("result")
        return None if fields is None else validated(Result, fields, "training.result")

    @property
    def history(self) -> Provenance:
        """The provenance, with the run that made this model as its last stage."""
        if self.training is None or (result := self.result) is None:
            return self.provenance
        run = {name: self.training.get(name) for name in ("task", "lora")}
        stage = validated(Stage, run | result.model_dump(include={"steps", "tokens", "seconds"}), "training")
        return self.provenance.model_copy(update={"stages": (*self.provenance.stages, stage)})


@dataclass(frozen=True)
class Checkpoint:
    name: str
    manifest: Manifest
    tokenizer: Tokenizer
    weights: Weights

    @property
    def spec(self) -> Spec:
        return self.manifest.model

    def fingerprint(self) -> str:
        """Of the weights and the vocabulary, wherever they lie. Saved runs hold it, so it is part of their format."""
        state = xxhash.xxh3_128(json.dumps(sorted(self.tokenizer.backend.get_vocab().items())).encode())
        known = (self.weights.identity, self.spec, state.hexdigest(), storage.source_code("formats"))
        path = storage.cache_path("weights", f"{storage.digest(known)}.fingerprint") if known[0] else None
        if path and storage.is_cached(path):
            return storage.read_cached(path).decode()
        for name in sorted(self.weights):
            state.update(np.ascontiguousarray(self.weights[name]).data)
        if path:
            storage.write_cached(path, state.hexdigest().encode())
        return state.hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "a JSON object"):
        return {**json.loads(path.read_bytes())}


def optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def check_version(found: object, newest: int, path: Path) -> None:
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{path} has no format version, so it is damaged or not lmkiln's.")
    if found > newest:
        raise UserError(f"{path} has format version {found}, and this lmkiln reads up to {newest}. Upgrade lmkiln.")


def _migrate_from_1(fields: dict[str, Any]) -> None:
    """Version 1 listed the data files' names, and knew a base model only by the name that was asked for."""
    if training := fields.get("training"):
        training.pop("files", None)
        fields["provenance"] = {"base": training["asked"].get("base")}


def read_manifest(folder: Path) -> Manifest:
    fields = read_json(folder / MANIFEST)
    check_version(version := fields.pop("format_version", None), FORMAT_VERSION, folder / MANIFEST)
    if version == 1:
        with reading(folder / MANIFEST, "a model's description"):
            _migrate_from_1(fields)
    return validated(Manifest, fields, str(folder / MANIFEST))


def read_metrics(folder: Path) -> list[Metric]:
    """They only draw a curve, so a model is not refused for a file that is lost or a line that is damaged."""
    metrics = []
    for line in (folder / METRICS).read_bytes().splitlines() if (folder / METRICS).is_file() else ():
        with suppress(ValidationError):
            metrics.append(Metric.model_validate_json(line))
    return metrics


def read_folder(folder: Path) -> Checkpoint:
    manifest = read_manifest(folder)
    if not (folder / WEIGHTS).exists():
        raise UserError(f"{folder} has no weights yet. Wait for its training run, or go on with --resume.")
    tokenizer = Tokenizer.from_file(folder / TOKENIZER, manifest.special_tokens)
    weights = open_safetensors([folder / WEIGHTS])
    weights.check(manifest.model, folder / WEIGHTS)
    return Checkpoint(str(folder), manifest, tokenizer, weights)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = {"format_version": FORMAT_VERSION} | manifest.model_dump(mode="json", by_alias=True)
    storage.write_text(folder / MANIFEST, json.dumps(fields, indent=2, ensure_ascii=False) + "\n")


def write_description(folder: Path, manifest: Manifest, tokenizer: Tokenizer) -> None:
    write_manifest(folder, manifest)  # first, because it marks the folder as ours
    storage.write_text(folder / TOKENIZER, tokenizer.to_json())


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None) -> None:
    if isinstance(tensors, Weights):
        with storage.replacing(path) as partial, partial.open("wb") as file:
            stream_safetensors(file, tensors)
        return
    with storage.replacing(path) as partial:
        try:
            save_file({name: np.ascontiguousarray(tensors[name]) for name in tensors}, partial, metadata)
        except SafetensorError as error:
            raise OSError(str(error).rpartition("error: ")[2]) from error
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private


def write_folder(folder: Path, checkpoint: Checkpoint) -> None:
    with storage.new_folder(folder) as partial:
        write_description(partial, checkpoint.manifest, checkpoint.tokenizer)
        write_tensors(partial / WEIGHTS, checkpoint.weights)
