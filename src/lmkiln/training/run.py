"""A training run from start to end: plan it or pick it up, train, and report."""

import logging
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from lmkiln import checkpoint
from lmkiln.checkpoint import Manifest
from lmkiln.data.documents import Source
from lmkiln.data.sheets import holds_conversations
from lmkiln.engine.sampler import sampler_library
from lmkiln.errors import validated
from lmkiln.formats import open_checkpoint, open_tokenizer
from lmkiln.hardware import resolve_threads
from lmkiln.model import Model
from lmkiln.nn.devices import DTYPES, fast_precision, memory_advice, resolve_device
from lmkiln.nn.fused.ops import FusedOps
from lmkiln.nn.plugins import load_plugin, with_plugin
from lmkiln.runtime import Runtime
from lmkiln.tokenizer import Tokenizer
from lmkiln.training import machine, report, resuming
from lmkiln.training.charts import draw_losses, start_importing
from lmkiln.training.chat_task import ChatTask
from lmkiln.training.embed_task import EmbedTask
from lmkiln.training.folder import PICTURE, RunFolder
from lmkiln.training.job import Material, Plan, Record, Start, Task
from lmkiln.training.learner import Learner
from lmkiln.training.loop import Loop, monitored
from lmkiln.training.options import ADJUSTABLE, Options
from lmkiln.training.plan import Brief
from lmkiln.training.ranks import joined
from lmkiln.training.start import make_objective
from lmkiln.training.text_task import TextTask

log = logging.getLogger(__name__)

_READING_SHARE = 0.4  # of a time budget, at most
_PICTURE_SECONDS = 0.25
_MEMORY_ADVICE = "The last checkpoint is kept: go on with --resume and a lower --train.micro_batch_size."
_SAMPLE_SECONDS_PER_PARAMETER = 1.5e-8


class Outcome(NamedTuple):
    result: dict[str, Any]
    sample: str = ""


def train(options: Options, started: float, closing_seconds: float = 0.0, with_sample: bool = False) -> Outcome | None:
    """The budget runs from `started`, by `time.monotonic`. Only the first of several processes gets an outcome."""
    folder = RunFolder(options.out)
    with joined(resolve_device(options.device)) as (ranks, device), ExitStack() as held:
        ranks.from_leader(lambda: held.enter_context(folder.claim(options.resume)))
        threads = (
            resolve_threads(options.threads)
            if options.threads is not None
            else max(1, resolve_threads(None) // ranks.local_count)
        )
        precision = options.train.get("precision") or fast_precision(device)
        task = open_task(options, started, folder)
        start_compiling(device, precision)
        base = open_checkpoint(options.base) if options.base else None
        plugin = load_plugin(options.plugin)

        def decide() -> tuple[Manifest, str, resuming.Saved | None]:
            if manifest := resuming.saved_manifest(folder, options, task.fingerprint):
                tokenizer = Tokenizer.from_file(folder.path / checkpoint.TOKENIZER)
                return manifest, tokenizer.to_json(), folder.load_state() if folder.resumable else None
            described = machine.describe(device, precision, threads, ranks, timed=options.seconds is not None)
            brief = Brief(
                described,
                options.seconds,
                options.preset or "kiln",
                options.model,
                options.train,
                options.size,
            )
            given = base.tokenizer if base else open_tokenizer(options.tokenizer) if options.tokenizer else None
            plan = task.plan(brief, Start(base, given, options.lora))
            if plugin and not base:
                plan = plan._replace(
                    manifest=plan.manifest.model_copy(update={"model": with_plugin(plan.manifest.model, plugin)})
                )
            return _with_record(plan, options, task, brief), plan.tokenizer.to_json(), None

        manifest, vocabulary, saved = ranks.from_leader(decide)
        record = validated(Record, manifest.training or {}, "training")
        if record.result is not None:
            log.info(f"The run in {folder.path} is already finished.")
            return Outcome(record.result) if ranks.leads else None
        adjusted = {name: value for name, value in options.train.items() if name in ADJUSTABLE}
        moved = {} if record.device == device.type else {"precision": precision}
        settings = record.settings.model_copy(update=moved | adjusted)
        plan = Plan(manifest, Tokenizer.from_json(vocabulary, manifest.markers), settings, record.data)
        material, size = task.load(plan), manifest.model.num_parameters()
        if with_sample:
            sampler_library()  # compiles beside the run, if need be
            closing_seconds += size * _SAMPLE_SECONDS_PER_PARAMETER

        with (
            memory_advice(_MEMORY_ADVICE),
            report.tensorboard(folder.path, settings.tensorboard and ranks.leads) as on_record,
        ):
            learner = Learner(make_objective(record, plan, material, base, plugin), settings, device, threads, ranks)
            report.announce(record, plan, material, learner, threads)
            state = resuming.restore(learner, saved)
            if ranks.leads and saved is None:
                checkpoint.write_description(folder.path, manifest, plan.tokenizer)
            checks = 8 if record.planned_tokens > size / 20 else 2  # saving a large model takes seconds
            if material.recital is not None:
                closing_seconds += (settings.seconds or 0) * min(
                    0.2, material.recital.tokens.size / record.planned_tokens / 2
                )
            loop = Loop(
                learner,
                material.batches,
                monitored(material.validation, record.planned_tokens, checks),
                state,
                folder if ranks.leads else None,
                started - state.seconds,
                closing_seconds + _PICTURE_SECONDS,
                checks,
                tuning=base is not None,
                on_record=on_record,
            )
            with learner:
                start_importing()
                loop.run()
                result = report.conclude(loop, material)
        if not ranks.leads:
            return None
        draw_losses(state.metrics, folder.path / PICTURE)
        finished = record.model_copy(update={"result": result})
        folder.finish(manifest.model_copy(update={"training": finished.model_dump(mode="json")}))
    return Outcome(result, _sample(options, material, threads) if with_sample and task.name != "embed" else "")


def start_compiling(device: torch.device, precision: str) -> None:
    """The kernels are built, if need be, while the data is read."""
    if device.type == "cpu" and precision != "f16":
        FusedOps(DTYPES[precision])


def open_task(options: Options, started: float, folder: RunFolder | None = None) -> Task:
    source = Source.find(options.data, options.column, options.encoding)
    validation = Source.find(options.val, options.column, options.encoding) if options.val else None
    kind = options.task
    if kind is None and options.resume and folder and (folder.path / checkpoint.MANIFEST).exists():
        kind = (checkpoint.read_manifest(folder.path).training or {}).get("task")
    if kind == "embed":
        return EmbedTask(source, validation, options.columns)
    if holds_conversations(source, options.columns):
        return ChatTask(source, validation, options.columns)
    return TextTask(source, validation, started + _READING_SHARE * (options.seconds or float("inf")))


def _with_record(plan: Plan, options: Options, task: Task, brief: Brief) -> Manifest:
    spec, settings = plan.manifest.model, plan.settings
    length = settings.sequence_length or spec.context
    tokens = brief.fixing(sequence_length=length, batch_size=settings.batch_size).tokens(spec)
    record = Record(
        task=task.name,
        preset=None if options.base else brief.preset,
        lora=options.lora,
        device=brief.machine.device,
        asked=options.asked(),
        files=[path.name for path, _ in Source.find(options.data).files[:100]],
        fingerprint=task.fingerprint,
        planned_tokens=min(tokens, (settings.steps or tokens) * settings.batch_size * length),
        data=plan.data,
        settings=settings,
    )
    return plan.manifest.model_copy(update={"training": record.model_dump(mode="json")})


def _sample(options: Options, material: Material, threads: int) -> str:
    """Through torch, which is loaded already: the CPU engine may still have to be compiled."""
    saved = checkpoint.read_folder(options.out)
    model = Model(saved, Runtime.choose(saved.spec, "f32", "cpu", threads, "torch", options.plugin))
    count = 80 if model.num_parameters() < 2e7 else 32
    if material.question:
        return f"> {material.question}\n{model.chat(material.question, max_tokens=count, seed=0).text.strip()}"
    return model.generate("\n", max_tokens=count, ignore_eos=True, seed=0).text.strip()
