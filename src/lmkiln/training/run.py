"""A training run from start to end: plan it or pick it up, train, and report."""

import logging
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lmkiln import checkpoint, storage
from lmkiln.checkpoint import Manifest
from lmkiln.data.sheets import holds_conversations
from lmkiln.data.sources import Source
from lmkiln.engine.sampler import sampler_library
from lmkiln.errors import validated
from lmkiln.formats import open_checkpoint, open_tokenizer
from lmkiln.hardware import resolve_threads
from lmkiln.model import Model
from lmkiln.nn.devices import DTYPES, fast_precision, memory_advice
from lmkiln.nn.fused.ops import FusedOps
from lmkiln.nn.plugins import load_plugin, with_plugin
from lmkiln.presets import DEFAULT_PRESET
from lmkiln.runtime import Runtime
from lmkiln.tokenizer import Tokenizer
from lmkiln.training import machine, report, resuming
from lmkiln.training.charts import draw_losses, start_importing
from lmkiln.training.chat_task import ChatTask, with_greedy_decoding
from lmkiln.training.embed_task import EmbedTask
from lmkiln.training.folder import PICTURE, RunFolder, RunState
from lmkiln.training.job import Material, Plan, Record, Start, Task
from lmkiln.training.learner import Learner
from lmkiln.training.loop import Loop, monitored
from lmkiln.training.options import ADJUSTABLE, Options
from lmkiln.training.plan import Brief, Tuning
from lmkiln.training.ranks import Ranks, joined
from lmkiln.training.start import make_objective
from lmkiln.training.text_task import TextTask

log = logging.getLogger(__name__)

_READING_SHARE = 0.4  # of a time budget, at most
_PICTURE_SECONDS = 0.25
# In nats a token. Held-out answers that leave less than a coin's toss of doubt have one right form.
_DETERMINED_LOSS = math.log(2)
_MEMORY_ADVICE = "The last checkpoint is kept: go on with --resume and a lower --train.micro_batch_size."
_SAMPLE_SECONDS_PER_PARAMETER = 1.5e-8


class Outcome(NamedTuple):
    result: dict[str, Any]
    sample: str = ""


def train(options: Options, started: float, closing_seconds: float = 0.0, with_sample: bool = False) -> Outcome | None:
    """The budget runs from `started`, by `time.monotonic`. Only the first of several processes gets an outcome."""
    with joined(options.device) as (ranks, device), ExitStack() as held:
        folder = RunFolder(options.out)
        ranks.from_leader(lambda: held.enter_context(folder.claim(options.resume)))
        return _Run(options, folder, ranks, device, started).carry_out(closing_seconds, with_sample)


class _Run:
    def __init__(self, options: Options, folder: RunFolder, ranks: Ranks, device: torch.device, started: float) -> None:
        self.options, self.folder, self.ranks, self.device, self.started = options, folder, ranks, device, started
        sharing = ranks.local_count if options.threads is None else 1
        self.threads = max(1, resolve_threads(options.threads) // sharing)
        self.precision = options.train.get("precision") or fast_precision(device)
        self.source, validation = options.sources()
        self.task = _open_task(options, self.source, validation, started, folder)
        if device.type == "cpu" and self.precision != "f16":
            FusedOps(DTYPES[self.precision])  # starts compiling, if need be, while the data is read
        self.base = open_checkpoint(options.base) if options.base else None
        self.plugin = load_plugin(options.plugin)

    def _decide(self) -> tuple[Manifest, str, resuming.Saved | None]:
        """The saved run's manifest, tokenizer and state, or those of a new plan."""
        options, folder, base = self.options, self.folder, self.base
        sources = {"base": base.fingerprint()} if base else {}
        if options.plugin:
            sources["plugin"] = storage.checksum(Path(options.plugin)).hex()
        if manifest := resuming.saved_manifest(folder, options, self.task.fingerprint, sources):
            tokenizer = Tokenizer.from_file(folder.path / checkpoint.TOKENIZER)
            return manifest, tokenizer.to_json(), folder.load_state() if folder.resumable else None
        described = machine.describe(self.device, self.precision, self.threads, self.ranks, options.seconds is not None)
        preset, tuning = options.preset or DEFAULT_PRESET, Tuning(options.lora) if base else None
        brief = Brief(described, options.seconds, preset, options.model, options.train, options.size, tuning=tuning)
        given = base.tokenizer if base else open_tokenizer(options.tokenizer) if options.tokenizer else None
        plan = self.task.plan(brief, Start(base, given))
        manifest = plan.manifest.with_training(_record(plan, options, sources, self.task, brief))
        if self.plugin and not base:
            manifest = manifest.model_copy(update={"model": with_plugin(manifest.model, self.plugin)})
        return manifest, plan.tokenizer.to_json(), None

    def carry_out(self, closing_seconds: float, with_sample: bool) -> Outcome | None:
        manifest, vocabulary, saved = self.ranks.from_leader(self._decide)
        record = validated(Record, manifest.training or {}, "training")
        if record.result is not None:
            log.info(f"The run in {self.folder.path} is already finished.")
            return Outcome(record.result) if self.ranks.leads else None
        adjusted = {name: value for name, value in self.options.train.items() if name in ADJUSTABLE}
        moved = {} if record.device == self.device.type else {"precision": self.precision}
        settings = record.settings.model_copy(update=moved | adjusted)
        plan = Plan(manifest, Tokenizer.from_json(vocabulary, manifest.markers), settings, record.data)
        material = self.task.load(plan)
        if with_sample := with_sample and record.task != "embed":
            sampler_library()  # compiles beside the run, if need be
            closing_seconds += manifest.model.num_parameters() * _SAMPLE_SECONDS_PER_PARAMETER
        if material.recital is not None and settings.seconds:
            closing_seconds += settings.seconds * min(0.2, material.recital.tokens.size / record.planned_tokens / 2)
        with memory_advice(_MEMORY_ADVICE):
            state, result = self._learn(record, plan, material, saved, closing_seconds + _PICTURE_SECONDS)
        if not self.ranks.leads:
            return None
        draw_losses(state.metrics, self.folder.path / PICTURE)
        if record.task == "chat" and result.get("val_loss", math.inf) < _DETERMINED_LOSS:
            manifest = with_greedy_decoding(manifest)
        self.folder.finish(manifest.with_training(record.model_copy(update={"result": result})))
        return Outcome(result, _sample(self.options, material, self.threads) if with_sample else "")

    def _learn(
        self, record: Record, plan: Plan, material: Material, saved: resuming.Saved | None, closing_seconds: float
    ) -> tuple[RunState, dict[str, Any]]:
        objective, leads = make_objective(record, plan, material, self.base, self.plugin), self.ranks.leads
        learner = Learner(objective, plan.settings, self.device, self.threads, self.ranks)
        report.announce(record, plan, material, learner, self.threads)
        state = resuming.restore(learner, saved)
        if leads and saved is None:
            checkpoint.write_description(self.folder.path, plan.manifest, plan.tokenizer)
        # Saving a large model takes seconds.
        checks = 8 if record.planned_tokens > plan.manifest.model.num_parameters() / 20 else 2
        with learner, report.tensorboard(self.folder.path, plan.settings.tensorboard and leads) as on_record:
            loop = Loop(
                learner,
                material.batches,
                monitored(material.validation, record.planned_tokens, checks),
                state,
                self.folder if leads else None,
                self.started - state.seconds,
                closing_seconds,
                checks,
                base_weights=self.base.weights if self.base else None,
                retrieval=material.retrieval,
                on_record=on_record,
            )
            start_importing()
            loop.run()
            return state, report.conclude(loop, material, plan.data.share)


def _open_task(options: Options, source: Source, validation: Source | None, started: float, folder: RunFolder) -> Task:
    kind = options.task
    if kind is None and options.resume and (folder.path / checkpoint.MANIFEST).exists():
        kind = (checkpoint.read_manifest(folder.path).training or {}).get("task")
    if kind == "embed":
        return EmbedTask(source, validation, options.columns)
    if holds_conversations(source, options.columns):
        return ChatTask(source, validation, options.columns)
    return TextTask(source, validation, started + _READING_SHARE * (options.seconds or float("inf")))


def _record(plan: Plan, options: Options, sources: dict[str, str], task: Task, brief: Brief) -> Record:
    spec, settings = plan.manifest.model, plan.settings
    length = settings.sequence_length or spec.context
    tokens = brief.fixing(sequence_length=length, batch_size=settings.batch_size).tokens(spec)
    return Record(
        task=task.name,
        preset=None if options.base else brief.preset,
        lora=options.lora,
        device=brief.machine.device,
        asked=options.asked(),
        sources=sources,
        fingerprint=task.fingerprint,
        planned_tokens=min(tokens, (settings.steps or tokens) * settings.batch_size * length),
        data=plan.data,
        settings=settings,
    )


def _sample(options: Options, material: Material, threads: int) -> str:
    """Through torch, which is loaded already: the CPU engine may still have to be compiled."""
    saved = checkpoint.read_folder(options.out)
    model = Model(saved, Runtime.choose(saved.spec, "f32", "cpu", threads, "torch", options.plugin))
    count = 80 if model.num_parameters() < 2e7 else 32
    if material.question:
        return f"> {material.question}\n{model.chat(material.question, max_tokens=count, seed=0).text.strip()}"
    return model.generate("\n", max_tokens=count, ignore_eos=True, seed=0).text.strip()
