"""The `train` command from start to end: plan a run or pick it up, train, and report."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lmkiln.core import checkpoint
from lmkiln.core.presets import DEFAULT_PRESET
from lmkiln.cpu.packing import REALS
from lmkiln.engine.runtime import Runtime
from lmkiln.engine.sampler import sampler_library
from lmkiln.formats import open_checkpoint, open_tokenizer
from lmkiln.jit.library import library
from lmkiln.model import Model
from lmkiln.nn.devices import DTYPES, fast_precision, memory_advice
from lmkiln.nn.fused.ops import FusedOps
from lmkiln.nn.plugins import load_plugin, with_plugin
from lmkiln.system import storage
from lmkiln.system.hardware import resolve_threads
from lmkiln.training import machine, report
from lmkiln.training.charts import draw_losses, start_importing
from lmkiln.training.choosing import open_task
from lmkiln.training.config import ADJUSTABLE, RunConfig
from lmkiln.training.distributed import World, joined
from lmkiln.training.frozen import frozen_library
from lmkiln.training.optimizer import with_optimizer
from lmkiln.training.plan import RunPlan
from lmkiln.training.planner import PRETRAINED_SIZE, Planner
from lmkiln.training.resuming import saved_plan
from lmkiln.training.state import PICTURE, RunFolder, Saved
from lmkiln.training.step import give_memory_back
from lmkiln.training.trainer import SAVE_SECONDS, Trainer

log = logging.getLogger(__name__)

_READING_SHARE = 0.4  # of a time budget, at most
# What is set aside for the run's end, as the CPU of docs/benchmarks.md needs it.
_PICTURE_SECONDS = 0.25
_SAMPLE_SECONDS_PER_PARAMETER = 1.5e-8
_SAVING_SECONDS_PER_PARAMETER = 1.3e-8
_MEMORY_ADVICE = "The last checkpoint is kept: go on with --resume and a lower --train.micro_batch_size."


class Outcome(NamedTuple):
    result: dict[str, Any]
    sample_prompt: str | None = None  # see `Task`


def train(config: RunConfig, started: float, closing_seconds: float = 0.0, with_sample: bool = False) -> Outcome | None:
    """The budget runs from `started`, by `time.monotonic`. Only the first of several processes gets an outcome.

    `with_sample` leaves the caller time to have the trained model write something.
    """
    with joined(config.device) as (world, device), ExitStack() as held:
        folder = RunFolder(config.out)
        world.from_leader(lambda: held.enter_context(folder.claim(config.resume)))
        return _TrainCommand(config, folder, world, device, started).carry_out(closing_seconds, with_sample)


class _TrainCommand:
    def __init__(
        self, config: RunConfig, folder: RunFolder, world: World, device: torch.device, started: float
    ) -> None:
        self.config, self.folder, self.world, self.device, self.started = config, folder, world, device, started
        sharing = world.local_count if config.threads is None else 1
        self.threads = max(1, resolve_threads(config.threads) // sharing)
        self.precision = config.train.get("precision") or fast_precision(device)
        self.base = open_checkpoint(config.base) if config.base else None
        began = _saved_training(config, folder)
        deadline = started + _READING_SHARE * (config.seconds or float("inf"))
        self.task = open_task(config, began.get("task"), self.base, deadline)
        inherited = began.get("plugin_settings", dict(self.base.spec.plugin_settings) if self.base else {})
        self.plugin = load_plugin(config.plugin, (inherited if config.plugin else {}) | config.plugin_settings)
        if device.type == "cpu" and self.precision != "f16":
            FusedOps(DTYPES[self.precision])  # starts compiling, if need be, while the data is read
            if config.lora and self.base and self.base.spec.num_parameters() > PRETRAINED_SIZE:
                frozen_library(self.precision)
        if not (config.base or config.names_architecture or (self.plugin and self.plugin.parts) or began.get("preset")):
            self.config = config = config.model_copy(update={"base": self.task.default_base()})
            self.base = open_checkpoint(config.base) if config.base else None

    def _decide(self) -> tuple[RunPlan, Saved | None]:
        """The saved run's plan and state, or a new plan."""
        config, base = self.config, self.base
        sources = {"base": base.fingerprint()} if base else {}
        if config.plugin:
            sources["plugin"] = storage.checksum(Path(config.plugin)).hex()
        if plan := saved_plan(self.folder, config, self.task.fingerprint, sources):
            return plan, self.folder.load_state()
        planner = Planner(
            machine.describe(self.device, self.precision, self.threads, self.world, config.seconds is not None),
            config.seconds,
            config.preset or DEFAULT_PRESET,
            config.model,
            with_optimizer(config.train, self.plugin),
            config.size,
            base=base,
            lora=config.lora,
            tokenizer=base.tokenizer if base else open_tokenizer(config.tokenizer) if config.tokenizer else None,
            asked=config.asked(),
            has_plugin=bool(self.plugin and self.plugin.parts),
        )
        plan = self.task.plan(planner).replace(sources=sources)
        if self.plugin:
            manifest = plan.manifest.model_copy(update={"model": with_plugin(plan.spec, self.plugin, base is not None)})
            plan = plan.replace(manifest=manifest, plugin_settings=self.plugin.settings)
        return plan, None

    def carry_out(self, closing_seconds: float, with_sample: bool) -> Outcome | None:
        plan, saved = self.world.from_leader(self._decide)
        task, leads = self.task, self.world.leads
        if plan.result is not None:
            log.info(f"The run in {self.folder.path} is already finished.")
            return Outcome(plan.result) if leads else None
        adjusted = {name: value for name, value in self.config.train.items() if name in ADJUSTABLE}
        moved = {} if plan.device == self.device.type else {"precision": self.precision}
        plan = plan.replace(settings=plan.settings.model_copy(update=moved | adjusted))
        task.prepare(plan)
        if with_sample and task.sample_prompt is not None and not task.to_measure:
            sampler_library()  # compiles beside the run, if need be
            closing_seconds += plan.spec.num_parameters() * _SAMPLE_SECONDS_PER_PARAMETER
        # A forward pass costs under half of a training step.
        closing_seconds += (plan.settings.seconds or 0) * min(0.2, task.closing_tokens / plan.planned_tokens / 2)
        measuring = report.measuring_seconds(plan) if task.to_measure else 0.0
        closing_seconds += measuring
        if task.to_measure and not self.plugin:
            library("lmkiln.cpu.kernels", REALS["int8"])  # these two also compile beside the run
            sampler_library()
        checks = 8
        if plan.planned_tokens <= plan.spec.num_parameters() / 20:  # saving a large model takes seconds
            checks = 1 if (plan.settings.seconds or SAVE_SECONDS) < SAVE_SECONDS else 2
            closing_seconds += plan.spec.num_parameters() * _SAVING_SECONDS_PER_PARAMETER * (checks == 1)
        with memory_advice(_MEMORY_ADVICE):
            trainer = Trainer(
                task, plan, self.folder, self.device, self.threads, self.world, checks, self.base, self.plugin
            )
            report.announce(trainer, self.threads)
            trainer.start_from(saved)
            with trainer, report.tensorboard(self.folder.path, plan.settings.tensorboard and leads) as on_record:
                start_importing()
                trainer.run(self.started, closing_seconds + _PICTURE_SECONDS, on_record)
                result = report.conclude(trainer)
        if not leads:
            return None
        draw_losses(trainer.state.metrics, self.folder.path / PICTURE)
        started, scores = trainer.started, {}
        if task.to_measure:
            del trainer  # its memory is better spent on the saved model
            give_memory_back()
            scores = report.measure(self._saved_model(), task.to_measure, measuring)
            result |= {f"val_{name}": scores[name] for name in ("exact_match", "f1") if name in scores}
            result["seconds"] = round(time.monotonic() - started, 2)
        # The rows themselves stay out of the manifest, since models are shared.
        self.folder.finish(task.finished(plan.replace(result=result).stored(), result))
        more = {f"val_{name}": scores[name] for name in ("fields", "worst") if name in scores}
        return Outcome(result | more, None if scores else task.sample_prompt)

    def _saved_model(self) -> Model:
        saved, device = checkpoint.read_folder(self.folder.path), "cpu" if self.device.type == "cpu" else "auto"
        return Model(saved, Runtime.choose(saved.spec, None, device, self.threads, plugin=self.config.plugin))


def _saved_training(config: RunConfig, folder: RunFolder) -> dict[str, Any]:
    resumed = config.resume and (folder.path / checkpoint.MANIFEST).exists()
    return (checkpoint.read_manifest(folder.path).training or {}) if resumed else {}
