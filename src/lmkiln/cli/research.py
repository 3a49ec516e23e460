"""The commands that ask what a model does, and whether a change helps."""

import os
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
    PluginSettings,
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
    sizes: str | None = None,
    val: list[Name] | None = None,
    preset: str | None = None,
    size: str | None = None,
    config: Path | None = None,
    model: ModelSettings = None,
    train: TrainSettings = None,
    base: Annotated[Name | None, Parameter(name="--from")] = None,
    lora: int | None = None,
    task: str | None = None,
    plugin: Plugin = None,
    plugin_settings: PluginSettings = None,
    tokenizer: Name | None = None,
    reading: Reading = ReadOptions(),
    hardware: Hardware = Hardware(),
    as_json: Json = False,
) -> None:
    """Find out whether a change beats the baseline by more than seed noise.

    Run it again to resume or extend it.

    ```
    lmkiln compare novels/ --out study --variant baseline --variant block:model.residual=block
    lmkiln compare requests.jsonl --from my-model --out ranks --variant r4:lora=4 --variant r32:lora=32
    ```

    Parameters
    ----------
    data
        Files, folders or globs, as for train. The task decides what is scored.
    out
        The study's folder.
    variant
        NAME or NAME:key=value,... with the keys model.X, train.X, plugin.X, preset, plugin and lora. The first is the
        baseline.
    seeds
        Runs of each variant. 5 by default.
    steps
        Give every run the tokens of this many steps.
    time
        Give every run this much training time instead. 30s by default.
    sweep
        Multiples of the learning rates to try for each variant first, such as 0.5,1,2.
    sizes
        Repeat the study on so many sizes of model, or on these layers and widths, such as 4x64,8x128.
    val
        Data to score on. By default, some of the data is held out.
    preset
        The architecture that the variants start from.
    size
        small, medium or large, instead of a size that fits the budget.
    config
        A TOML file of options, as for train.
    base
        A model for every run to go on from.
    lora
        With --from: the rank of adapters, for the variants that name none.
    task
        What to learn, as for train.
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
    if os.environ.get("LOCAL_RANK", "0") != "0":  # one process prints on each host, since the first may be lost
        return
    if as_json:
        print_json(summary)
        return
    from lmkiln.study.wording import as_text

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
