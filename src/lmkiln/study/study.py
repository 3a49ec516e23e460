"""A study of one size: its folder, its design, and its runs."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from lmkiln.core import checkpoint
from lmkiln.core.spec import Spec
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.nn.plugins import load_plugin
from lmkiln.study.design import DESIGN, Design, Subject, new_design
from lmkiln.study.planning import plan_run, plan_variant, tokenizer_file
from lmkiln.study.runner import Job, Score, read_score
from lmkiln.study.schedule import Pending
from lmkiln.study.variant import Variant, merged
from lmkiln.system import storage
from lmkiln.system.progress import counted, duration, quantity
from lmkiln.training.config import RunConfig
from lmkiln.training.scoring import MEASURES, Part

log = logging.getLogger(__name__)

DEFAULT_SEEDS = 5
CONTROL_SEEDS = 2  # for these, the baseline also runs with frozen layers, and on half the budget
_TUNING_PART = 1 / 3  # of the held-out data, for a sweep to choose on
_SWEEP_SEED = 1_000_003  # no reported run has it

Control = Literal["half", "frozen"]


class Request(NamedTuple):
    """The arguments of `lmkiln.compare` that `train` does not have."""

    variants: list[Variant]
    seeds: int | None
    sweep: Sequence[float]


class Run(NamedTuple):
    variant: Variant
    seed: int | None  # None in the sweep
    rate: float = 1.0
    control: Control | None = None

    @property
    def name(self) -> str:
        if self.seed is None:
            return f"{self.variant.name}/sweep-{self.rate:g}"
        return f"{self.variant.name}/seed-{self.seed}{f'-{self.control}' if self.control else ''}"


class Study:
    """Opening it checks every variant, and writes nothing. `size` names it among others."""

    def __init__(
        self, options: RunConfig, request: Request, size: str | None, device: torch.device, threads: int
    ) -> None:
        self.folder, self.options, self.size = options.out, options, size
        # The design is written first, since it marks the folder as ours. A kill may have come just after.
        fresh = not any((self.folder / name).exists() for name in (checkpoint.TOKENIZER, "runs"))
        began = None if fresh else Design.read(self.folder)
        variants = merged(began.variants if began else [], request.variants)
        self.subject = Subject.open(options, any(map(_changes_architecture, variants)), began)
        if design := began:
            design.check(options, self.subject, request.sweep)
            special = design.manifest.special_tokens if design.manifest else None
            self._tokenizer = Tokenizer.from_file(self.folder / checkpoint.TOKENIZER, special)
        else:
            design, self._tokenizer = new_design(options, self.subject, request.sweep, device, threads)
        seeds = max(design.seeds, request.seeds or design.seeds or DEFAULT_SEEDS)
        self.design = design.model_copy(update={"variants": variants, "seeds": seeds})
        self.measure, self.baseline = MEASURES[self.subject.task.measure], variants[0]
        self.plans = {each.name: plan_variant(self.design, self.subject, each, self._tokenizer) for each in variants}

    def save(self) -> None:
        storage.write_text(self.folder / DESIGN, self.design.model_dump_json(indent=2, by_alias=True) + "\n")
        if not (self.folder / checkpoint.TOKENIZER).exists():
            storage.write_text(self.folder / checkpoint.TOKENIZER, self._tokenizer.to_json())
        for plan in self.plans.values():
            tokenizer_file(self.folder, plan, self._tokenizer)

    @property
    def spec(self) -> Spec:
        """The baseline's."""
        return self.plans[self.baseline.name].spec

    @property
    def shape(self) -> str:
        spec = self.spec
        return f"{counted(spec.layers, 'layer')}, width {spec.width}, {counted(spec.heads, 'head')}"

    def announce(self) -> None:
        plan = self.plans[self.baseline.name]
        spec, settings = plan.spec, plan.settings
        origin = plan.preset or f"from {self.subject.base_name}{f' with LoRA of rank {plan.lora}' if plan.lora else ''}"
        budget = duration(settings.seconds) if settings.seconds else counted(settings.steps or 0, "step")
        log.info(
            f"Baseline  {origin}, {quantity(spec.num_parameters())} parameters: {self.shape}, "
            f"context {spec.context}, vocabulary {spec.vocab_size}\n"
            f"Each run  {budget}, in batches of {settings.batch_size} x {plan.sequence_length} tokens"
        )

    def result(self, run: Run) -> Score | None:
        return read_score(self.folder / "runs" / run.name)

    def swept(self, variant: Variant) -> dict[float, float | None]:
        """The score at each multiple of the learning rates; None where it diverged."""
        results = {rate: self.result(Run(variant, None, rate)) for rate in self.design.sweep}
        return {rate: result.score if result else None for rate, result in results.items()}

    def rate(self, variant: Variant) -> float:
        """The multiple that did best. Among equals, the one nearest to 1."""
        sign = -1 if self.measure.higher_is_better else 1
        scores = {rate: float("inf") if each is None else sign * each for rate, each in self.swept(variant).items()}
        return min(scores, key=lambda rate: (scores[rate], max(rate, 1 / rate)), default=1.0)

    def runs(self, variant: Variant, control: Control | None = None) -> list[Run]:
        seeds, rate = min(self.design.seeds, CONTROL_SEEDS) if control else self.design.seeds, self.rate(variant)
        if control == "half" and len(self.design.variants) == 1:
            return []
        return [Run(variant, seed, rate, control) for seed in range(seeds)]

    def sweep_groups(self) -> list[list[Pending]]:
        return self._grouped([[Run(each, None, rate) for rate in self.design.sweep] for each in self.design.variants])

    def seed_groups(self) -> list[list[Pending]]:
        """Each seed starts with another variant, so that a machine which slows down slows them all."""
        by_seed = zip(*map(self.runs, self.design.variants), strict=True)
        turned = [[*runs[seed % len(runs) :], *runs[: seed % len(runs)]] for seed, runs in enumerate(by_seed)]
        for run in (*self.runs(self.baseline, "frozen"), *self.runs(self.baseline, "half")):
            turned[run.seed or 0].append(run)
        return self._grouped(turned)

    def _grouped(self, groups: list[list[Run]]) -> list[list[Pending]]:
        """Timed runs that are set against each other stay together, since another host may be faster."""
        pending = [list(map(self._pending, group)) for group in groups if group]
        return pending if self.design.train.get("seconds") else [[run] for group in pending for run in group]

    def _pending(self, run: Run) -> Pending:
        title = f"{self.size}/{run.name}" if self.size else run.name
        return Pending(title, self.folder / "runs" / run.name, self.measure.words, partial(self._job, run))

    def _job(self, run: Run, folder: Path, device: str, threads: int) -> Job:
        plan, seed = self.plans[run.variant.name], _SWEEP_SEED if run.seed is None else run.seed
        part = Part() if not self.design.sweep else Part(0, _TUNING_PART) if run.seed is None else Part(_TUNING_PART, 1)
        source, validation = self.subject.task.sources
        return Job(
            folder=folder,
            source=source,
            validation=validation,
            manifest=plan_run(
                plan, seed, run.rate, 0.5 if run.control == "half" else 1, run.control == "frozen"
            ).stored(),
            tokenizer=tokenizer_file(self.folder, plan, self._tokenizer),
            base=self.subject.base_name,
            plugin=run.variant.plugin,
            own_tensors=sorted(plan.spec.tensors().keys() - self.spec.tensors().keys()),
            part=part,
            device=device,
            threads=threads,
        )


def _changes_architecture(variant: Variant) -> bool:
    plugin = load_plugin(variant.plugin, variant.plugin_settings)
    return bool(variant.preset or variant.model.keys() - {"dropout"} or (plugin and plugin.parts))
