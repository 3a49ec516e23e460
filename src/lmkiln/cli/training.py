"""The commands that train."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import lmkiln
from lmkiln.cli import STARTED
from lmkiln.cli.common import Column, Encoding, Json, ModelSettings, Threads, print_json

_CLOSING_SECONDS = 0.55  # for the sample, and for Python to start and exit

TrainSettings = Annotated[
    dict[str, str] | None, Parameter(name="--train", help="A training setting, such as `--train.lr 0.01`.")
]


def train(
    *data: Annotated[str, Parameter(required=True)],
    out: Path,
    time: str | None = None,
    steps: int | None = None,
    val: list[str] | None = None,
    seed: int | None = None,
    resume: bool = False,
    preset: str | None = None,
    size: str | None = None,
    config: Path | None = None,
    model: ModelSettings = None,
    train: TrainSettings = None,
    tokenizer: str | None = None,
    column: Column = None,
    encoding: Encoding = None,
    device: str | None = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Train a model on your text. Its size and settings follow from the data, the device and the budget.

    ```
    lmkiln train book.txt --out my-model
    lmkiln train notes/ "posts/*.jsonl" --out my-model --time 10m
    ```

    Parameters
    ----------
    data
        Files, folders or globs: text, Markdown, code, JSON, JSON Lines, CSV, TSV, xlsx or Parquet, gzipped too.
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
    tokenizer
        A tokenizer.json file or a model whose tokenizer to reuse.
    device
        auto, cpu, cuda or mps.
    """
    given = {name: value for name, value in locals().items() if name not in ("config", "as_json")}
    from lmkiln.engine.sampler import sampler_library
    from lmkiln.training.options import Options

    options = Options.gather(config, **given)
    from lmkiln.training import run

    sampler_library()  # compiles beside the run, if need be
    if not run.train(options, STARTED, _CLOSING_SECONDS):
        return
    # Through torch, which is loaded already: the CPU engine may still have to be compiled.
    trained = lmkiln.load(out, backend="torch", device="cpu")
    record = trained.checkpoint.manifest.training or {}
    if as_json:
        print_json({"out": str(out), "parameters": trained.num_parameters()} | record["result"])
        return
    print("Sample:", file=sys.stderr, flush=True)
    print(trained.generate("\n", max_tokens=80 if trained.num_parameters() < 2e7 else 20, ignore_eos=True, seed=0).text.strip())
