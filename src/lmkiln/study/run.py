"""A study from start to end."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from lmkiln.errors import UserError
from lmkiln.readers.sources import as_list
from lmkiln.study import report
from lmkiln.study.design import Variant
from lmkiln.study.results import summarise
from lmkiln.study.statistics import MOST_SEEDS
from lmkiln.study.study import DESIGN, Study
from lmkiln.system import storage
from lmkiln.training.config import RunConfig
from lmkiln.training.state import claimed

log = logging.getLogger(__name__)


def compare(options: RunConfig, variants: Sequence[str], seeds: int | None, sweep: Sequence[float]) -> dict[str, Any]:
    parsed = [Variant.parse(text) for text in ([variants] if isinstance(variants, str) else variants)]
    if seeds is not None and not 1 <= seeds <= MOST_SEEDS:
        raise UserError(f"--seeds must be from 1 to {MOST_SEEDS}.")
    if not all(0 < rate < 1e4 for rate in sweep):
        raise UserError("--sweep takes multiples of the learning rates, such as 0.5,1,2.")
    for name in ("base", "lora", "task", "plugin"):
        if getattr(options, name):
            raise UserError(f"A study trains on text from scratch and takes no {name}. A variant can have plugin=FILE.")
    with claimed(options.out, DESIGN):
        study = Study(options, parsed, seeds, sweep)
        study.carry_out()
        summary = summarise(study, _data_arguments(options))
        picture = report.draw(summary)
        storage.write_bytes(options.out / "curves.png", picture)
        storage.write_text(options.out / "results.json", json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
        storage.write_text(options.out / "report.html", report.as_html(summary, picture))
    log.info(f"The report is {options.out / 'report.html'}")
    return summary


def _data_arguments(options: RunConfig) -> list[str]:
    def listed(paths: Any) -> list[str]:
        return list(map(str, as_list(paths or ())))

    flags = {name: listed(getattr(options, name)) for name in ("val", "tokenizer")}
    for name, value in options.reading.given().items():
        flags[name.replace("_", "-")] = value if isinstance(value, list) else [str(value)]
    return listed(options.data) + [
        word for name, values in flags.items() for value in values for word in (f"--{name}", value)
    ]
