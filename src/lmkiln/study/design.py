"""What a study holds fixed for all of its runs: chosen once, and stored in its folder."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, field_validator

from lmkiln.core import checkpoint
from lmkiln.core.checkpoint import Checkpoint, Manifest
from lmkiln.core.presets import DEFAULT_PRESET
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError, validated
from lmkiln.formats import open_checkpoint, open_tokenizer
from lmkiln.nn.devices import fast_precision
from lmkiln.study.statistics import MOST_SEEDS
from lmkiln.study.variant import Variant
from lmkiln.training import machine
from lmkiln.training.choosing import open_task
from lmkiln.training.config import RunConfig
from lmkiln.training.data.batches import Batch
from lmkiln.training.distributed import World
from lmkiln.training.machine import Machine
from lmkiln.training.plan import DataSettings
from lmkiln.training.planner import Planner
from lmkiln.training.scoring import Part
from lmkiln.training.settings import TrainSettings
from lmkiln.training.task import Task
from lmkiln.training.tasks import LANGUAGE_MODELLING

DESIGN = "study.json"
FORMAT_VERSION = 2  # version 1 is the same without the fields that have defaults here, and always on text
# (layers, width): deep enough for ideas about depth to show, and wide enough for three heads.
LADDER = ((6, 96), (8, 128), (8, 192), (8, 256), (9, 384), (12, 512), (12, 768), (16, 1024))
SHAPE = ("layers", "width", "heads", "context", "vocab_size")
DEFAULT_SECONDS = 30.0  # a study of two variants then takes about seven minutes
_FEWEST_SCORED = 12  # held-out rows; a sweep chooses on a third of them


class Design(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = FORMAT_VERSION
    asked: dict[str, str]
    task: str = "text"
    fingerprint: str
    base: str | None = None  # the fingerprint of the model that is tuned
    lora: int | None = None
    manifest: Manifest | None = None  # of the common model
    data: DataSettings
    data_tokens: PositiveInt
    sequence_length: PositiveInt | None = None  # where it does not follow the context
    machine: Machine
    preset: str
    model: dict[str, Any]  # the sizes, and what the user fixed for all variants
    train: dict[str, Any]  # likewise, with the budget
    sweep: list[Annotated[float, Field(gt=0, lt=1e4)]]
    variants: list[Variant] = []
    seeds: int = Field(default=0, ge=0, le=MOST_SEEDS)

    @field_validator("train")
    @classmethod
    def _typed(cls, train: dict[str, Any]) -> dict[str, Any]:
        return TrainSettings(**train).model_dump(include={*train, "batch_size"})

    @classmethod
    def read(cls, folder: Path) -> "Design":
        fields = checkpoint.read_json(folder / DESIGN)
        checkpoint.check_version(fields.get("format_version"), FORMAT_VERSION, folder / DESIGN)
        return validated(cls, fields | {"format_version": FORMAT_VERSION}, DESIGN)

    @property
    def task_choice(self) -> str:
        """As --task takes it."""
        return "lm" if self.task in LANGUAGE_MODELLING else self.task

    def check(self, options: RunConfig, subject: "Subject", sweep: Sequence[float]) -> None:
        """Refuse to go on with anything that would make new runs unlike the old."""
        resolved = {
            f"{section}.{key}": str(value).lower()
            for section in ("model", "train")
            for key, value in getattr(self, section).items()
        }
        had = resolved | {"preset": self.preset, "task": self.task_choice} | self.asked
        had |= {"data": self.fingerprint, "base": str(self.base), "sweep": str(self.sweep)}
        asked = options.asked() | {"data": subject.task.fingerprint, "sweep": str(sorted(set(sweep)) or self.sweep)}
        asked["base"] = str(subject.base and subject.base.fingerprint())
        if self.base and not options.base and asked["base"] != self.base:
            raise UserError(f"The study went on from {self.asked.get('base', 'a model')}. Give the same --from again.")
        for name in (name for name, value in asked.items() if had.get(name) != value):
            raise UserError(
                f"The study in {options.out} began with other {'--from' if name == 'base' else name}, and its runs "
                "would not compare. Name another --out."
            )


class Subject(NamedTuple):
    """What is learnt, and from which model."""

    task: Task
    base: Checkpoint | None
    base_name: str | None

    @classmethod
    def open(cls, options: RunConfig, from_scratch: bool, began: Design | None) -> "Subject":
        """As in `train`, a task may have a usual base. It is not taken for a study of architectures."""
        name = options.base
        base = open_checkpoint(name) if name else None
        task = open_task(options, began.task if began else None, base, float("inf"), Part())
        tuning = began.base is not None if began else not (from_scratch or options.names_architecture)
        if base is None and tuning and (name := task.default_base()):
            base = open_checkpoint(name)
        return cls(task, base, str(name) if name else None)


def _rows_in(batch: Batch) -> float:
    """Of a sheet, which are packed side by side. Plain text has none, and any amount of it will do."""
    if "segments" not in batch.fields:
        return float("inf")
    return sum(len(set(row[counted])) for row, counted in zip(batch.fields["segments"], batch.counted, strict=True))


def new_design(
    options: RunConfig, subject: Subject, sweep: Sequence[float], device: torch.device, threads: int
) -> tuple[Design, Tokenizer]:
    (task, base, _), given = subject, dict(options.train)
    if not given.get("steps"):
        given.setdefault("seconds", DEFAULT_SECONDS)
    precision = given.get("precision") or fast_precision(device)
    described = machine.describe(device, precision, threads, World(), timed="seconds" in given)
    planner = Planner(
        described,
        given.get("seconds"),
        options.preset or DEFAULT_PRESET,
        options.model,
        given,
        options.size,
        base,
        options.lora,
        base.tokenizer if base else open_tokenizer(options.tokenizer) if options.tokenizer else None,
        ladder=LADDER,
        studying=True,
    )
    plan = task.plan(planner)
    # Only some architectures can read a shared prefix once, and they would get more examples into a step.
    plan = plan if base else plan.replace(data=plan.data.model_copy(update={"shared": 0}))
    task.prepare(plan)
    if task.validation is None or _rows_in(task.validation) < _FEWEST_SCORED:
        raise UserError("There is too little data to hold any out and score on. Give more, or a --val file.")
    settings = plan.settings
    steps = ceil(plan.planned_tokens / (settings.batch_size * plan.sequence_length))
    if given != options.train and steps == settings.steps:  # the default time would wear out so little data
        given = options.train | {"steps": steps}
    design = Design(
        asked=options.asked(),
        task=task.name,
        fingerprint=task.fingerprint,
        base=base.fingerprint() if base else None,
        lora=options.lora,
        manifest=plan.manifest,
        data=plan.data,
        data_tokens=task.batches.size,
        sequence_length=settings.sequence_length,
        machine=described,
        preset=planner.preset,
        model=dict(options.model) | ({} if base else plan.spec.model_dump(include=set(SHAPE))),
        train=given | {"batch_size": settings.batch_size},
        sweep=sorted(set(sweep)),
    )
    return design, plan.tokenizer
