"""The functions of the public interface. Each imports only what it needs."""

import os
import time as clock
from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lmkiln.core import checkpoint
from lmkiln.engine.runtime import Runtime
from lmkiln.errors import UserError, unknown
from lmkiln.formats import open_checkpoint, open_tokenizer
from lmkiln.model import Model
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.records import Passage
from lmkiln.readers.sources import Paths, as_list, find_files
from lmkiln.system import storage
from lmkiln.system.progress import notices

if TYPE_CHECKING:
    from lmkiln.match.faq import Faq
    from lmkiln.speech.speaker import Speaker, Speech

Name = str | PathLike[str]


def load(
    model: Name,
    *,
    precision: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    backend: str | None = None,
    prefix_cache: bool = True,
    prompt_lookup: bool = True,
    plugin: Name | None = None,
    revision: str | None = None,
    base: Name | None = None,
) -> Model:
    """Open a folder that `train` wrote, a Hugging Face folder or hub id, a peft adapter, or a .gguf file.

    precision: int8 (the default on a CPU), int4, bf16, or f32, which is exact.
    threads: all the cores allowed, by default.
    backend: "torch" runs a model through PyTorch on a CPU too.
    prefix_cache: whether a prompt that starts like an earlier one skips what they share.
    prompt_lookup: whether a step also checks guesses from the text so far. Replies are the same either way.
    plugin: the file of modules that the model was trained with, if any. It is run.
    revision: a hub model's branch, tag or commit. Anywhere, "owner/name@revision" says the same.
    base: the model for a peft adapter, in place of the one that it names.
    """
    if revision is not None and Path(model).expanduser().exists():
        raise UserError(f"{model} is on this machine, and only a hub model has revisions.")
    opened = open_checkpoint(model if revision is None else f"{model}@{revision}", base)
    loaded = Model(
        opened, Runtime.choose(opened.spec, precision, device, threads, backend, plugin), prefix_cache, prompt_lookup
    )
    loaded.scheduler  # noqa: B018  # packs the weights now, and not in the first call
    return loaded


def train(data: Paths, out: Name, *, config: Name | None = None, quiet: bool = False, **options: Any) -> Model:
    """Train a model on files, folders or globs, save it in the folder `out`, and return it.

    time: the budget for the whole call, as seconds or a text such as "45s" or "10m"; 60 s by default.
    steps: a number of steps instead, for a run that repeats exactly.
    val: files to validate on; otherwise some of the data is held out.
    base: a model to go on from, as with --from; lora: the rank of adapters to train in its place.
    seed, resume, preset, size, task, plugin, tokenizer, device, threads, and the options for reading files, such as
    column, question_column and encoding: as on the command line.
    model, train, plugin_settings: dictionaries of settings, such as model={"layers": 6}, train={"lr": 0.01}.
    config: a TOML file of any of these.
    """
    started = clock.monotonic()
    from lmkiln.training.config import RunConfig

    chosen = RunConfig.gather(config, data=data, out=out, **options)
    from lmkiln.training import run

    with notices(not quiet):
        run.train(chosen, started)
    opened = open_checkpoint(chosen.out)
    return Model(
        opened,
        Runtime.choose(
            opened.spec, None, "cpu" if chosen.device == "cpu" else "auto", chosen.threads, plugin=chosen.plugin
        ),
    )


def compare(
    data: Paths,
    out: Name,
    variants: Sequence[str] = (),
    *,
    seeds: int | None = None,
    sweep: Sequence[float] = (),
    sizes: int | str | Sequence[int | str] | None = None,
    config: Name | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train each variant over several seeds, write a report in `out`, and return its figures.

    variants: such as ["baseline", "block:model.residual=block"]. The first is the baseline.
    sweep: multiples of the learning rates to try for each variant first.
    sizes: repeat it on so many sizes of model, or on these, such as ["4x64", "8x128"] for layers and widths.
    Other options are those of `train`, with `time` or `steps` as the budget of each run.
    Calling it again resumes the study, or adds seeds, variants or sizes to it.
    """
    from lmkiln.training.config import RunConfig

    chosen = RunConfig.gather(config, data=data, out=out, **options)
    from lmkiln.study import run

    with notices(not quiet and os.environ.get("LOCAL_RANK", "0") == "0"):  # under torchrun, once on each host
        return run.compare(chosen, variants, seeds, sweep, sizes)


def load_faq(
    data: Paths,
    *,
    embedder: Name | Model | None = None,
    threshold: float | None = None,
    device: str = "auto",
    threads: int | None = None,
    **reading: Any,
) -> "Faq":
    """Index a sheet of questions and answers, or documents, for `match`.

    embedder: any model, or "none" to match by spelling alone. By default, one that suits the files' language.
    threshold: the probability from which an answer is given outright; 0.7 by default.
    Other options say how to read the files, as question_column and encoding do.
    """
    from lmkiln.match.faq import Faq

    options, data = ReadOptions.of(reading), as_list(data)
    loader = partial(load, device=device, threads=threads)
    if embedder is None or isinstance(embedder, Model):
        return Faq(data, embedder or loader, options, threshold)
    find_files(data)  # a mistyped name should not cost a download
    return Faq(data, None if str(embedder).lower() == "none" else loader(embedder), options, threshold)


def load_speaker(
    model: Name | None = None,
    *,
    codec: Name | None = None,
    precision: str = "f32",
    device: str = "auto",
    threads: int | None = None,
) -> "Speaker":
    """Open Bark: suno/bark-small by default, another hub id or transformers folder, or a folder of Suno's .pt files."""
    from lmkiln.speech.files import open_bark
    from lmkiln.speech.speaker import Speaker
    from lmkiln.speech.voices import DEFAULT_MODEL

    return Speaker(open_bark(str(model or DEFAULT_MODEL), str(codec) if codec else None), precision, device, threads)


def speak(
    text: str,
    out: Name | None = None,
    *,
    model: Name | None = None,
    voice: Name | None = None,
    seed: int | None = None,
    **options: Any,
) -> "Speech":
    """Say a text with Bark, and save it as the WAV file `out` if named. `options` go to `load_speaker`."""
    if out is not None:
        storage.unused_path(out)
    with notices():
        speech = load_speaker(model, **options).speak(text, voice, seed=seed)
    if out is not None:
        speech.save(out)
    return speech


def read_passages(data: Paths, **reading: Any) -> list[Passage]:
    """The `text` and `source` of each row of a table, passage of a document, and line of another file."""
    from lmkiln.readers.layouts import texts
    from lmkiln.readers.sources import Source

    return texts.read_passages(Source.find(data, ReadOptions.of(reading)))


def read_texts(data: Paths, **reading: Any) -> list[str]:
    """Only the texts that `read_passages` gives."""
    return [passage.text for passage in read_passages(data, **reading)]


def describe_data(
    data: Paths, *, base: Name | None = None, task: str | None = None, show: int = 3, **reading: Any
) -> dict[str, Any]:
    """How `train` would read the files: the kind of record, counts, what is left out, and the first records."""
    from lmkiln.training.preview import describe

    return describe(data, ReadOptions.of(reading), open_tokenizer(base) if base else None, task, show)


def import_model(
    file: Name, out: Name, *, preset: str, tokenizer: Name, model: Mapping[str, Any] | None = None
) -> None:
    """Turn a state dict in one of the presets' own layouts into a model folder."""
    from lmkiln.formats.torch_files import read_state_dict
    from lmkiln.training.settings import normalise_keys

    settings = normalise_keys(model, "model")
    checkpoint.write_folder(
        Path(out), read_state_dict(Path(file).expanduser(), preset, open_tokenizer(tokenizer), settings)
    )


def export(model: Name | Model, out: Name, *, format: str, precision: str | None = None) -> None:
    """Write a Hugging Face folder (format "hf"), a GGUF file ("gguf"), or only the LoRA adapters ("peft")."""
    if format not in ("hf", "gguf", "peft"):
        raise unknown("format", format, ("hf", "gguf", "peft"))
    opened = model.checkpoint if isinstance(model, Model) else open_checkpoint(model)
    if format == "hf":
        from lmkiln.formats.huggingface_writer import write_huggingface

        write_huggingface(opened, Path(out), precision or "f32")
    elif format == "peft":
        from lmkiln.formats.peft import write_peft

        write_peft(opened, Path(out), precision or "f32")
    else:
        from lmkiln.formats.gguf_writer import write_gguf

        write_gguf(opened, Path(out), precision or "f32")
