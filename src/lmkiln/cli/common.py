"""Options and output that several commands share."""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import lmkiln
from lmkiln.readers.options import ReadOptions

if TYPE_CHECKING:
    from lmkiln.match.faq import Faq

# It stays a string, as a hub id or a glob must. The union makes shells complete file names.
Name = Annotated[str | Path, Parameter(metavar="PATH")]
Data = Annotated[Name, Parameter(required=True)]
ModelName = Annotated[
    Name, Parameter(help="A folder that train wrote, a Hugging Face folder or hub id, a peft adapter, or a .gguf file.")
]
Device = Annotated[str | None, Parameter(help="auto (the default), cpu, cuda or mps.")]
Threads = Annotated[int | None, Parameter(help="CPU threads. By default, all the cores allowed.")]
Precision = Annotated[
    Literal["int8", "int4", "bf16", "f32"] | None,
    Parameter(help="f32 is exact. On a CPU, int8 is the default except in eval."),
]
Json = Annotated[bool, Parameter(name="--json", help="Print the result as JSON, and nothing else on stdout.")]
ModelSettings = Annotated[
    dict[str, str] | None, Parameter(name="--model", help="An architecture setting, such as `--model.layers 6`.")
]
TrainSettings = Annotated[
    dict[str, str] | None, Parameter(name="--train", help="A training setting, such as `--train.lr 0.01`.")
]
Text = Annotated[str, Parameter(allow_leading_hyphen=True)]
Plugin = Annotated[Path | None, Parameter(help="A Python file of your own modules for the model. It is run.")]
PluginSettings = Annotated[
    dict[str, str] | None, Parameter(help="One of the plug-in's SETTINGS, such as `--plugin-settings.share 0.5`.")
]
_MOST_STDIN_BYTES = 1 << 25  # any text that fills it is past its command's own limit
_CONTROLS = dict.fromkeys(code for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t")


@Parameter(name="*")
@dataclass(frozen=True)
class Hardware:
    device: Device = None
    threads: Threads = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@Parameter(name="*")
@dataclass(frozen=True)
class Loading(Hardware):
    """How to run a model."""

    precision: Precision = None
    plugin: Plugin = None
    base: Annotated[Name | None, Parameter(name="--from")] = None
    "The model for a peft adapter, in place of the one that it names."

    def load(self, model: Name, **defaults: Any) -> "lmkiln.Model":
        return lmkiln.load(model, **defaults | self.given())


Reading = Annotated[ReadOptions, Parameter(name="*", group="Reading files")]


@Parameter(name="*")
@dataclass(frozen=True)
class Matching:
    """How to match against a sheet."""

    embedder: Name | None = None
    "A model for matching: by default one that suits the language, or none for no download."
    threshold: float | None = None
    "The probability from which an answer is given outright. 0.7 by default."

    def load(
        self, faq: Name, reading: ReadOptions, hardware: Hardware, embedder: "lmkiln.Model | None" = None
    ) -> "Faq":
        options: dict[str, Any] = asdict(self) | reading.given() | {"embedder": embedder or self.embedder}
        return lmkiln.load_faq(faq, **options, device=hardware.device or "auto", threads=hardware.threads)


@Parameter(name="*", group="The reply's format")
@dataclass(frozen=True)
class Format:
    """What a reply is held to."""

    schema: Path | None = None
    "A file with a JSON schema that the reply must fit."
    regex: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    "A regular expression that the whole reply must match."
    choice: Annotated[list[str] | None, Parameter(allow_leading_hyphen=True, json_list=False)] = None
    "One of the texts that the reply may be. Give it for each."

    def given(self) -> dict[str, Any]:
        options: dict[str, Any] = {"regex": self.regex, "choices": self.choice}
        if self.schema is not None:
            from lmkiln.core.checkpoint import read_json

            options["schema"] = read_json(self.schema.expanduser())
        return {name: value for name, value in options.items() if value is not None}


def text_or_stdin(text: str) -> str:
    if text != "-":
        return text
    return sys.stdin.buffer.read(_MOST_STDIN_BYTES).decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")


def printable(text: str) -> str:
    """On a terminal, text from a model or a sheet must not act as commands."""
    return text.translate(_CONTROLS) if sys.stdout.isatty() else text


def json_object(text: str | None, flag: str) -> dict[str, Any]:
    try:
        return {**json.loads(text or "{}")}
    except (ValueError, TypeError):
        raise lmkiln.UserError(f"{flag} takes a JSON object, with its names in double quotes.") from None


def report_unread(reply: "lmkiln.Generation") -> None:
    """Say what the model did not have before it. A prompt that was cut has been reported already."""
    from lmkiln.system.progress import counted

    if reply.messages_dropped:
        print(f"(The model did not read {counted(reply.messages_dropped, 'earlier message')}.)", file=sys.stderr)
    if reply.tokens_forgotten:
        forgotten = counted(reply.tokens_forgotten, "token")
        print(f"(The context filled up, so the model forgot the oldest {forgotten}.)", file=sys.stderr)


def unfinished(reply: "lmkiln.Generation", held: bool) -> str | None:
    """What to say of a reply that ran out of tokens while it was `held` to a format."""
    if not held or reply.finish_reason != "length":
        return None
    return f"The reply ran out of tokens after {len(reply.tokens)}, so it does not fit its format. Raise --max-tokens."


def print_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False))
