"""A study from start to end."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lmkiln.errors import UserError
from lmkiln.study import ladder, report
from lmkiln.study.design import DESIGN
from lmkiln.study.results import summarise
from lmkiln.study.schedule import carry_out, workers_on
from lmkiln.study.sharing import Alone, Shared, gather_attempts, new_launch
from lmkiln.study.statistics import MOST_SEEDS
from lmkiln.study.study import Request, Study
from lmkiln.study.variant import Variant
from lmkiln.system.hardware import resolve_threads
from lmkiln.system.progress import counted
from lmkiln.training.config import RunConfig
from lmkiln.training.distributed import joined
from lmkiln.training.state import claimed

log = logging.getLogger(__name__)

_APPEARING_SECONDS = 10

Sizes = int | str | Sequence[int | str] | None


def compare(
    options: RunConfig, variants: Sequence[str], seeds: int | None, sweep: Sequence[float], sizes: Sizes
) -> dict[str, Any]:
    """Every process that lives to the end gets the summary, and writes the same report."""
    parsed = [Variant.parse(text, options) for text in ([variants] if isinstance(variants, str) else variants)]
    if seeds is not None and not 1 <= seeds <= MOST_SEEDS:
        raise UserError(f"--seeds must be from 1 to {MOST_SEEDS}.")
    if not all(0 < rate < 1e4 for rate in sweep):
        raise UserError("--sweep takes multiples of the learning rates, such as 0.5,1,2.")
    options = options.model_copy(update={"plugin": None, "plugin_settings": {}})  # the variants have them now
    names = [] if sizes is None else ladder.size_names(sizes, options)
    with ExitStack() as held:
        studies, claims, device, threads = _set_up(options, Request(parsed, seeds, sweep), names, held)
        finished = False
        try:
            with workers_on(device, threads) as workers:
                carry_out([group for study in studies for group in study.sweep_groups()], workers, claims)
                carry_out([group for study in studies for group in study.seed_groups()], workers, claims)
            finished = True
        except KeyboardInterrupt:
            raise KeyboardInterrupt("The study is saved. Run the same command to go on.") from None
        finally:
            claims.close(finished)
        summary = summarise(studies, options)
        report.write(summary, options.out)
    log.info(f"The report is {options.out / 'report.html'}")
    return summary


def _set_up(
    options: RunConfig, request: Request, sizes: list[str], held: ExitStack
) -> tuple[list[Study], Alone, torch.device, int]:
    """The processes that torchrun started meet only here. After that none waits for another, so any can be lost."""
    with joined(options.device) as (world, device):
        threads = max(1, resolve_threads(options.threads) // (world.local_count if options.threads is None else 1))

        def open_studies() -> list[Study]:
            if names := list(dict.fromkeys([*ladder.stored_sizes(options), *sizes])):
                return ladder.open_ladder(options, request, names, partial(Study, device=device, threads=threads))
            return [Study(options, request, None, device, threads)]

        studies: list[Study] = []

        def lead() -> Path | None:
            if sizes and (options.out / DESIGN).exists():
                raise UserError(f"The study in {options.out} has one size. Name another --out for --sizes.")
            on_ladder = sizes or (options.out / ladder.SIZES_FILE).exists()
            held.enter_context(claimed(options.out, ladder.SIZES_FILE if on_ladder else DESIGN))
            studies.extend(open_studies())
            if on_ladder:
                ladder.save_sizes(options, studies)
            for study in studies:
                study.save()
            gather_attempts(options.out)
            return new_launch(options.out) if world.count > 1 else None

        launch = world.from_leader(lead)
        if world.greatest(launch is not None and not _appears(options.out / launch))[0]:
            raise UserError(f"Not every host sees {options.out}. Put the study on a file system that they share.")
    studies = studies or open_studies()
    _announce(studies, world.count)
    return studies, Shared(options.out, launch) if launch else Alone(), device, threads


def _appears(path: Path) -> bool:
    """A network file system may take a moment to show what another host has made."""
    deadline = time.monotonic() + _APPEARING_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    return path.exists()


def _announce(studies: Sequence[Study], processes: int) -> None:
    if summary := getattr(studies[0].subject.task, "summary", None):  # a study that goes on has not prepared it
        log.info(f"Data      {summary}")
    for study in studies:
        study.announce()
    design, measure = studies[0].design, studies[0].measure
    log.info(
        f"Study     {counted(len(design.variants), 'variant')} over {counted(design.seeds, 'seed')}, and a control "
        f"with frozen layers{f', in {processes} processes' if processes > 1 else ''}. Scored by {measure.words}: "
        f"{'higher' if measure.higher_is_better else 'lower'} is better"
    )
