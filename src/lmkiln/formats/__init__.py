"""Other projects' model files, in and out."""

from os import PathLike
from pathlib import Path

from lmkiln.core import checkpoint
from lmkiln.core.checkpoint import Checkpoint
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError


def open_checkpoint(name: str | PathLike[str]) -> Checkpoint:
    """Open a folder of ours, a Hugging Face folder or hub id, or a GGUF file. None of them can run code."""
    path = Path(name).expanduser()
    if (path / checkpoint.MANIFEST).exists():
        return checkpoint.read_folder(path)
    if path.is_file():
        if path.suffix.lower() != ".gguf":
            raise UserError(f"{name} is a file. Name the model's folder, or convert a torch file with `import`.")
        from lmkiln.formats.gguf_reader import read_gguf

        return read_gguf(path)

    from lmkiln.formats import hub, huggingface

    if path.is_dir():
        if not (path / "config.json").exists():
            raise UserError(f"{name} holds no model: it has neither {checkpoint.MANIFEST} nor config.json.")
        return huggingface.read_folder(path, str(name))
    if hub_id := hub.full_id(name):
        return huggingface.read_folder(hub.fetch(hub_id), hub_id)
    raise UserError(f"There is no model at {name}. Name a folder, a .gguf file, or a hub id such as owner/name.")


def open_tokenizer(name: str | PathLike[str]) -> Tokenizer:
    """A tokenizer.json file, or the tokenizer of any model."""
    path = Path(name).expanduser()
    if path.is_dir() and not any((path / file).exists() for file in (checkpoint.MANIFEST, "config.json")):
        path /= checkpoint.TOKENIZER
    if path.suffix.lower() == ".json" or (path.is_file() and path.suffix.lower() != ".gguf"):
        return Tokenizer.from_file(path)
    return open_checkpoint(name).tokenizer
