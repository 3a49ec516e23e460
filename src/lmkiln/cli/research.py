"""The commands that ask what a model does, and whether a change helps."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import lmkiln
from lmkiln.cli.common import (
    Data,
    Device,
    Hardware,
    Json,
    ModelName,
    ModelSettings,
    Name,
    Plugin,
    Reading,
    Text,
    TrainSettings,
    print_json,
    text_or_stdin,
)
from lmkiln.readers.options import ReadOptions


def compare(
    *data: Data,
    out: Path,
    variant: Annotated[list[str] | None, Parameter(json_list=False)] = None,
    seeds: int | None = None,
    steps: int | None = None,
    time: str | None = None,
    sweep: str | None = None,
    val: list[Name] | None = None,
    preset: str | None = None,
    size: str | None = None,
    config: Path | None = None,
    model: ModelSettings = None,
    train: TrainSettings = None,
    tokenizer: Name | None = None,
    reading: Reading = ReadOptions(),
    hardware: Hardware = Hardware(),
    as_json: Json = False,
) -> None:
    """Find out whether a change beats the baseline by more than seed noise.

    Run it again to resume or extend it.

    ```
    lmkiln compare novels/ --out study --variant baseline --variant block:model.residual=block
    ```

    Parameters
    ----------
    data
        Files, folders or globs of text, as for train.
    out
        The study's folder.
    variant
        NAME or NAME:key=value,... with the keys model.X, train.X, preset and plugin. The first is the baseline.
    seeds
        Runs of each variant. 5 by default.
    steps
        Give every run the tokens of this many steps.
    time
        Give every run this much training time instead. 30s by default.
    sweep
        Multiples of the learning rates to try for each variant first, such as 0.5,1,2.
    val
        Text to score on. By default, some of the data is held out.
    preset
        The architecture that the variants start from.
    size
        small, medium or large, instead of a size that fits the budget.
    config
        A TOML file of options, as for train.
    tokenizer
        A tokenizer.json file or a model whose tokenizer to reuse.
    """
    given = {name: value for name, value in locals().items() if name not in ("variant", "sweep", "hardware", "as_json")}
    given |= given.pop("reading").given()
    try:
        rates = [float(rate) for rate in sweep.split(",")] if sweep else []
    except ValueError:
        raise lmkiln.UserError("--sweep takes multiples of the learning rates, such as 0.5,1,2.") from None
    summary = lmkiln.compare(variants=variant or [], sweep=rates, **given, **hardware.given())
    if as_json:
        print_json(summary)
        return
    from lmkiln.study.results import as_text

    print(as_text(summary))


def inspect(
    model: ModelName,
    text: Text,
    /,
    *,
    out: Path,
    layer: int | None = None,
    head: int | None = None,
    plugin: Plugin = None,
    device: Device = None,
) -> None:
    """Look inside a model as it reads a text: attention, surprise, predictions by layer, and weights over depth.

    ```
    lmkiln inspect openai-community/gpt2 "The cat sat on the mat" --out inside.html
    ```

    Parameters
    ----------
    text
        The text, or - to read it from stdin.
    out
        A new .html file, which works offline, or a .png file.
    layer
        In a picture, show only this layer's attention.
    head
        In a picture, show only this head.
    """
    from lmkiln.engine.runtime import Runtime
    from lmkiln.formats import open_checkpoint
    from lmkiln.inspection.views import destination

    destination(out)
    opened = open_checkpoint(model)  # not `load`: the engine is not needed
    loaded = lmkiln.Model(opened, Runtime.choose(opened.spec, None, device or "auto", None, plugin=plugin))
    loaded.inspect(text_or_stdin(text)).save(out, layer, head)
    print(f"Saved {out}", file=sys.stderr)
