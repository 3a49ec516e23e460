"""The same study at several sizes of model, each in a folder of its own."""

import json
import re
from collections.abc import Callable, Sequence

from lmkiln.core import checkpoint
from lmkiln.core.presets import SIZES, make_spec
from lmkiln.errors import UserError
from lmkiln.study.design import LADDER
from lmkiln.study.study import Request, Study
from lmkiln.system import storage
from lmkiln.system.progress import remarks
from lmkiln.training.config import RunConfig
from lmkiln.training.planner import Planner, flops_per_token

SIZES_FILE = "lmkiln-sizes.json"
_FORMAT_VERSION = 1
_SHAPED = r"([1-9]\d{0,2})x([1-9]\d{0,4})"
_ADVICE = "--sizes takes a count such as 3, widths such as 64,128, shapes such as 4x64,8x128, or small,medium."


def size_names(sizes: int | str | Sequence[int | str], options: RunConfig) -> list[str]:
    """Each as LAYERSxWIDTH or a named size, the smallest first."""
    listed = str(sizes).split(",") if isinstance(sizes, int | str) else list(map(str, sizes))
    listed, layers = [each.strip().lower() for each in listed], options.model.get("layers")
    if options.base or options.size or "width" in options.model:
        raise UserError("--sizes sets the size of the model, so it cannot go with --from, --size or --model.width.")
    if len(listed) == 1 and listed[0] in map(str, range(1, len(LADDER) + 1)):
        listed = [f"{layers or deep}x{width}" for deep, width in LADDER[: int(listed[0])]]
    names = [f"{layers or LADDER[0][0]}x{each}" if each.isdecimal() else each for each in listed]
    if not all(name in SIZES or re.fullmatch(_SHAPED, name) for name in names):
        raise UserError(_ADVICE)
    if layers and any(str(_shape(name)["layers"]) != str(layers) for name in names):
        raise UserError("--sizes and --model.layers disagree on the layers. Give only one of them.")
    return sorted(set(names), key=lambda name: (_shape(name)["layers"] * _shape(name)["width"] ** 2, name))


def _shape(name: str) -> dict[str, int]:
    return SIZES.get(name) or dict(zip(("layers", "width"), map(int, name.split("x")), strict=True))


def stored_sizes(options: RunConfig) -> list[str]:
    if not (path := options.out / SIZES_FILE).exists():
        return []
    fields = checkpoint.read_json(path)
    checkpoint.check_version(fields.get("format_version"), _FORMAT_VERSION, path)
    names = fields.get("sizes")
    if not (
        isinstance(names, list)
        and names
        and all(each in SIZES or re.fullmatch(_SHAPED, each) for each in map(str, names))
    ):
        raise UserError(f"{path} is damaged.")
    return names


def save_sizes(options: RunConfig, studies: Sequence[Study]) -> None:
    fields = {"format_version": _FORMAT_VERSION, "sizes": [study.size for study in studies]}
    storage.write_text(options.out / SIZES_FILE, json.dumps(fields, indent=2) + "\n")


def open_ladder(
    options: RunConfig, request: Request, names: Sequence[str], open_study: Callable[[RunConfig, Request, str], Study]
) -> list[Study]:
    """The user's budget is that of the first size. The others get as many steps, and its context and vocabulary."""
    own = {"out": options.out / names[0], "model": _shape(names[0]) | options.model}
    first = open_study(options.model_copy(update=own), request, names[0])
    design, studies = first.design, [first]
    if design.base:
        raise UserError("--sizes is for models that are trained from scratch.")
    chosen = {"layers", "width", *(() if "model.heads" in design.asked and names[0] not in SIZES else ["heads"])}
    model = {key: value for key, value in design.model.items() if key not in chosen}
    train = {
        key: value for key, value in design.train.items() if key != "batch_size" or "train.batch_size" in design.asked
    }
    rule = Planner(design.machine, None, train=train)

    def step_flops(name: str) -> int:
        spec = make_spec(design.preset, None, **model | {"heads": 1} | _shape(name))
        return rule.batch_size(spec) * flops_per_token(spec, rule.length(spec), lora=False)

    for name in names[1:]:
        budget = {}
        if seconds := train.get("seconds"):
            budget["seconds"] = round(seconds * step_flops(name) / step_flops(names[0]), 1)
        own = {"out": options.out / name, "model": _shape(name) | model, "train": train | budget}
        own |= {"preset": design.preset, "task": design.task_choice}
        same = Request(design.variants, design.seeds, design.sweep)
        with remarks(quiet=True):  # the data is the same
            studies.append(open_study(options.model_copy(update=own), same, name))
    return studies
