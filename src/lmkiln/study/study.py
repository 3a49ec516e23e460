"""A study's folder: its design, its runs, and which of them are still to do."""

import logging
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

from lmkiln.core import checkpoint
from lmkiln.core.presets import DEFAULT_PRESET
from lmkiln.core.spec import Spec
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError, validated
from lmkiln.formats import open_tokenizer
from lmkiln.nn.devices import fast_precision, resolve_device
from lmkiln.nn.plugins import load_plugin, with_plugin
from lmkiln.readers.layouts.kinds import kind_of
from lmkiln.study.design import FORMAT_VERSION, LADDER, SHAPE, Design, Score, Variant
from lmkiln.study.runner import Job
from lmkiln.study.workers import run_jobs
from lmkiln.system import storage
from lmkiln.system.hardware import resolve_threads
from lmkiln.system.progress import counted, quantity
from lmkiln.training import machine
from lmkiln.training.config import RunConfig
from lmkiln.training.distributed import World
from lmkiln.training.planner import Planner
from lmkiln.training.tasks.text import TextTask

log = logging.getLogger(__name__)

DESIGN = "study.json"
DEFAULT_SECONDS, DEFAULT_SEEDS = 30.0, 5  # a study of two variants then takes about six minutes
SCALING_SEEDS = 2  # for these, the baseline also runs on half the budget
_TUNING_PART = 1 / 3  # of the held-out text, for a sweep to choose on


class Run(NamedTuple):
    variant: Variant
    seed: int | None  # None in the sweep
    rate: float = 1.0
    share: float = 1.0

    @property
    def name(self) -> str:
        if self.seed is None:
            return f"{self.variant.name}/sweep-{self.rate:g}"
        return f"{self.variant.name}/seed-{self.seed}{'' if self.share == 1 else '-half'}"


class Study:
    def __init__(
        self, options: RunConfig, variants: Sequence[Variant], seeds: int | None, sweep: Sequence[float]
    ) -> None:
        self.folder, self._options = options.out, options
        self._source, self._validation = options.sources()
        if kind_of(self._source) == "conversations":
            raise UserError("A study trains on text, not on questions and answers. Name a --column to read as text.")
        self._task, self._device = TextTask(self._source, self._validation), resolve_device(options.device)
        self._threads = resolve_threads(options.threads)
        # The design is written first, since it marks the folder as ours. A kill may have come just after.
        fresh = not any((self.folder / name).exists() for name in (checkpoint.TOKENIZER, "runs"))
        design, tokenizer = self._plan(sweep) if fresh else (self._reopen(sweep), None)
        merged = self._merged(design.variants, variants)
        self.design = design.model_copy(
            update={"variants": merged, "seeds": max(design.seeds, seeds or design.seeds or DEFAULT_SEEDS)}
        )
        # Every variant is checked before anything is written or run.
        self.specs = {variant.name: self._spec(variant) for variant in merged}
        for variant in merged:
            self.design.settings(variant, 0)
        storage.write_text(self.folder / DESIGN, self.design.model_dump_json(indent=2) + "\n")
        if tokenizer is not None:
            storage.write_text(self.folder / checkpoint.TOKENIZER, tokenizer)

    def _plan(self, sweep: Sequence[float]) -> tuple[Design, str]:
        options, given = self._options, dict(self._options.train)
        if not given.get("steps"):
            given.setdefault("seconds", DEFAULT_SECONDS)
        precision = given.get("precision") or fast_precision(self._device)
        described = machine.describe(self._device, precision, self._threads, World(), timed="seconds" in given)
        planner = Planner(
            described,
            given.get("seconds"),
            options.preset or DEFAULT_PRESET,
            options.model,
            given,
            options.size,
            tokenizer=open_tokenizer(options.tokenizer) if options.tokenizer else None,
            ladder=LADDER,
        )
        plan = self._task.plan(planner)
        self._task.prepare(plan)
        design = Design(
            asked=options.asked(),
            fingerprint=self._task.fingerprint,
            data=plan.data,
            data_tokens=self._task.batches.size,
            machine=described,
            preset=planner.preset,
            model=dict(options.model) | plan.manifest.model.model_dump(include=set(SHAPE)),
            train=given | {"batch_size": plan.settings.batch_size},
            sweep=sorted(set(sweep)),
        )
        return design, plan.tokenizer.to_json()

    def _reopen(self, sweep: Sequence[float]) -> Design:
        fields = checkpoint.read_json(self.folder / DESIGN)
        checkpoint.check_version(fields.get("format_version"), FORMAT_VERSION, self.folder / DESIGN)
        design = validated(Design, fields, DESIGN)
        had = design.asked | {"data": design.fingerprint, "sweep": str(design.sweep)}
        asked = self._options.asked() | {
            "data": self._task.fingerprint,
            "sweep": str(sorted(set(sweep)) or design.sweep),
        }
        resolved = {
            f"{section}.{key}": str(value).lower()
            for section in ("model", "train")
            for key, value in getattr(design, section).items()
        }
        for name in (name for name, value in asked.items() if (resolved | had).get(name) != value):
            raise UserError(
                f"The study in {self.folder} began with other {name}, and its runs would not compare. "
                "Name another --out."
            )
        return design

    @staticmethod
    def _merged(known: Sequence[Variant], given: Sequence[Variant]) -> list[Variant]:
        if len({variant.name.lower() for variant in given}) < len(given):
            raise UserError("Two variants have the same name.")
        merged = {variant.name.lower(): variant for variant in known}
        for variant in given:
            if merged.setdefault(variant.name.lower(), variant) != variant:
                raise UserError(
                    f"The study has run {variant.name} with other settings or plug-in code. Give this one a new name."
                )
        # A file that the study only remembers is not run: the folder may have come from someone else.
        for variant in (variant for variant in known if variant.plugin and variant not in given):
            raise UserError(
                f"Name --variant {variant.name}:{','.join(variant.changes())} again, to let its plug-in run."
            )
        if not merged:
            raise UserError(
                "Name the variants, baseline first: --variant baseline --variant gated:model.residual=gated"
            )
        return list(merged.values())

    def _spec(self, variant: Variant) -> Spec:
        spec, plugin = self.design.spec(variant), load_plugin(variant.plugin)
        if not spec.causal:
            raise UserError(f"The variant {variant.name} is not causal, so it would see the tokens that it predicts.")
        return with_plugin(spec, plugin) if plugin else spec

    def result(self, run: Run) -> Score | None:
        folder = self.folder / "runs" / run.name
        result = checkpoint.read_manifest(folder).result if (folder / checkpoint.MANIFEST).exists() else None
        return None if result is None else validated(Score, result.model_dump(), f"{run.name} result")

    def rate(self, variant: Variant) -> float:
        """The multiple of the learning rates that did best in the sweep."""
        results = [(rate, self.result(Run(variant, None, rate))) for rate in self.design.sweep]
        scores = {rate: (result and result.bits_per_byte) or float("inf") for rate, result in results}
        return min(scores, key=scores.__getitem__, default=1.0)

    def runs(self, variant: Variant, share: float = 1.0) -> list[Run]:
        seeds = self.design.seeds if share == 1 else min(self.design.seeds, SCALING_SEEDS)
        return [Run(variant, seed, self.rate(variant), share) for seed in range(seeds)]

    def carry_out(self) -> None:
        variants = self.design.variants
        baseline, spec = variants[0], self.specs[variants[0].name]
        log.info(
            f"Baseline {baseline.name}: {quantity(spec.num_parameters())} parameters, "
            f"{counted(spec.layers, 'layer')}, width {spec.width}. "
            f"{counted(len(variants), 'variant')}, {counted(self.design.seeds, 'seed')}."
        )
        self._run_all([Run(variant, None, rate) for rate in self.design.sweep for variant in variants])
        # Each seed starts with another variant, so that a machine which slows down slows them all.
        by_seed = zip(*map(self.runs, variants), strict=True)
        ordered = [runs[(turn + seed) % len(runs)] for seed, runs in enumerate(by_seed) for turn in range(len(runs))]
        self._run_all(ordered + (self.runs(baseline, 0.5) if len(variants) > 1 else []))

    def _job(self, run: Run, device: str, threads: int) -> Job:
        design, spec, tokenizer = (self.design, self.specs[run.variant.name], self.folder / checkpoint.TOKENIZER)
        if "vocab_size" in run.variant.model:
            tokenizer = self.folder / f"tokenizer-{spec.vocab_size}.json"
            if not tokenizer.exists():
                storage.write_text(
                    tokenizer, self._task.train_tokenizer(spec.vocab_size, design.data.read_limit).to_json()
                )
        settings = design.settings(run.variant, run.seed, run.rate, run.share)
        preset = run.variant.preset or design.preset
        planner = Planner(design.machine, settings.seconds, preset, train=settings.model_dump(), asked=design.asked)
        opened = Tokenizer.from_file(tokenizer)
        plan = planner.plan(self._task, planner.manifest(spec, opened), opened, settings, design.data)
        part = (0, 1) if not design.sweep else (0, _TUNING_PART) if run.seed is None else (_TUNING_PART, 1)
        return Job(
            folder=self.folder / "runs" / run.name,
            source=self._source,
            validation=self._validation,
            tokenizer=tokenizer,
            manifest=plan.stored(),
            plugin=run.variant.plugin,
            part=part,
            device=device,
            threads=threads,
        )

    def _run_all(self, runs: Sequence[Run]) -> None:
        todo = [(number, run) for number, run in enumerate(runs, 1) if self.result(run) is None]
        try:
            with closing(run_jobs([partial(self._job, run) for _, run in todo], self._device, self._threads)) as ended:
                for index, printed in ended:
                    number, run = todo[index]
                    if (result := self.result(run)) is None:
                        raise UserError(f"The run {run.name} stopped: {printed or 'it was killed.'}")
                    score = "diverged" if result.bits_per_byte is None else f"{result.bits_per_byte:.4f} bits per byte"
                    log.info(f"[{number}/{len(runs)}] {run.name}: {score}")
        except KeyboardInterrupt:
            raise KeyboardInterrupt("The study is saved. Run the same command to go on.") from None
