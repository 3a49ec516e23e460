"""The commands that train."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from lmkiln.cli import STARTED
from lmkiln.cli.common import (
    Data,
    Hardware,
    Json,
    ModelSettings,
    Name,
    Plugin,
    PluginSettings,
    Reading,
    TrainSettings,
    print_json,
    printable,
)
from lmkiln.readers.options import ReadOptions

if TYPE_CHECKING:
    from lmkiln.training.config import RunConfig

_CLOSING_SECONDS = 0.55  # for the sample, and for Python to start and exit


def train(
    *data: Data,
    out: Path,
    time: str | None = None,
    steps: int | None = None,
    val: list[Name] | None = None,
    seed: int | None = None,
    resume: bool | None = None,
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
    """Train a model on your text, on questions and answers, or on texts with labels.

    Its size and settings follow from the data, the device and the budget.

    ```
    lmkiln train book.txt --out my-model
    lmkiln train notes/ "posts/*.jsonl" --out my-model --time 10m
    lmkiln train faq.xlsx --from HuggingFaceTB/SmolLM2-135M-Instruct --lora 16 --out my-bot --time 5m
    ```

    Parameters
    ----------
    data
        Files, folders or globs: text, code, documents, tables or JSON. `lmkiln data` shows how they are read.
    out
        A new folder for the model.
    time
        The budget for the whole command, such as 45s or 10m. 60s by default.
    steps
        A number of steps instead of a time. Such a run repeats exactly on a CPU.
    val
        Data to validate on. By default, some of the data is held out.
    seed
        Fixes the first weights and the order of the data. 0 by default.
    resume
        Go on with the run in --out, or start it if nothing was saved.
    preset
        The architecture: kiln (the default), rotary, bark, gated, gpt2, llama or qwen3.
    size
        small, medium or large, instead of a size that fits the budget.
    config
        A TOML file of options, with the tables [model] and [train].
    base
        A model to go on from: one of ours, or a pretrained one.
    lora
        With --from: train adapters of this rank, which are merged in on saving.
    task
        lm to write text or answers, extract to fill in fields, classify to label texts, embed to give them vectors,
        rerank to score them against a query, or preference to learn from chosen and rejected replies. The data
        decides.
    tokenizer
        A tokenizer.json file or a model whose tokenizer to reuse.
    """
    given = {
        name: value for name, value in locals().items() if name not in ("config", "reading", "hardware", "as_json")
    }
    from lmkiln.training.config import RunConfig

    options = RunConfig.gather(config, **given, **reading.given(), **hardware.given())
    from lmkiln.training import run

    outcome = run.train(options, STARTED, _CLOSING_SECONDS, with_sample=not as_json)
    if outcome and as_json:
        print_json({"out": str(out)} | outcome.result)
    elif outcome and outcome.sample_prompt is not None:
        sample = _sample(options, outcome.sample_prompt)
        print("Sample:", file=sys.stderr, flush=True)
        print(printable(sample))


def _sample(config: "RunConfig", question: str) -> str:
    """An answer, or with no question some text. It runs through torch, which is loaded and needs no compiling."""
    from lmkiln.core.checkpoint import read_folder
    from lmkiln.engine.runtime import Runtime
    from lmkiln.model import Model

    saved = read_folder(config.out)
    model = Model(saved, Runtime.choose(saved.spec, "f32", "cpu", config.threads, "torch", config.plugin))
    count = 80 if model.num_parameters() < 2e7 else 32  # a larger model's would eat into the budget
    if question:
        return f"> {question}\n{model.chat(question, max_tokens=count, seed=0).text.strip()}"
    return model.generate("\n", max_tokens=count, ignore_eos=True, seed=0).text.strip()
