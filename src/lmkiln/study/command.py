"""The command that makes a study again, with what was left to lmkiln spelt out."""

import shlex
from collections.abc import Sequence
from typing import Any

from lmkiln.readers.sources import as_list
from lmkiln.study.study import Study
from lmkiln.training.config import RunConfig


def reproducing_command(studies: Sequence[Study], options: RunConfig) -> str:
    design, base = studies[0].design, studies[0].subject.base_name
    flags: dict[str, Any] = {"val": as_list(options.val or ()), "tokenizer": options.tokenizer}
    flags |= {name.replace("_", "-"): value for name, value in options.reading.given().items()}
    flags |= {"out": options.out, "seeds": design.seeds, "task": design.task_choice}
    flags |= {"from": base, "lora": design.lora} if base else {"preset": design.preset}
    model, train = dict(design.model), dict(design.train)
    if studies[0].size:  # the rest follows from each size
        flags["sizes"] = ",".join(str(study.size) for study in studies)
        heads = (
            {"heads"} if studies[0].spec.heads == studies[-1].spec.heads and "model.heads" in design.asked else set()
        )
        model = {name: value for name, value in model.items() if name not in {"layers", "width", "heads"} - heads}
        train = {
            name: value for name, value in train.items() if name != "batch_size" or "train.batch_size" in design.asked
        }
    flags |= {f"model.{name}": value for name, value in model.items()}
    flags |= {f"train.{name}": value for name, value in train.items()}
    flags |= {"sweep": ",".join(f"{rate:g}" for rate in design.sweep) or None, "variant": design.variants}
    words = ["lmkiln", "compare", *map(str, as_list(options.data))]
    for name, given in flags.items():
        if name.startswith("model.") and isinstance(given, list | tuple):
            given = "+".join(map(str, given))
        for value in given if isinstance(given, list | tuple) else [given] * (given is not None):
            # A flag that is only on or off takes its value after an equals sign.
            words += [f"--{name}={value}"] if isinstance(value, bool) else [f"--{name}", str(value)]
    return shlex.join(words)
