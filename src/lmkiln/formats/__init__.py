"""Other projects' model files, in and out."""

from os import PathLike
from pathlib import Path

from lmkiln.core import checkpoint
from lmkiln.core.checkpoint import Checkpoint
from lmkiln.core.tokenizer import Tokenizer
from lmkiln.errors import UserError


def open_checkpoint(
    name: str | PathLike[str], base: str | PathLike[str] | None = None, within_adapter: bool = False
) -> Checkpoint:
    """Open a folder of ours, a Hugging Face folder or hub id, a peft adapter or a GGUF file. None can run code.

    `base` is the model for an adapter, in place of the one that it names.
    """
    path = Path(name).expanduser()
    if not path.exists():
        from lmkiln.formats import hub

        if not (hub_id := hub.full_id(name)):
            raise UserError(
                f"There is no model at {name}. Name a folder, a .gguf file, or a hub id such as owner/name."
            )
        path, name = hub.fetch(hub_id), hub_id
    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        from lmkiln.formats import peft

        if within_adapter:
            raise UserError(f"{name} is an adapter itself, so it cannot be the base of another.")
        return peft.read_peft(path, str(name), open_checkpoint(base or peft.base_of(path), within_adapter=True))
    if base is not None:
        raise UserError(f"{name} is a whole model, and only a peft adapter takes a base.")
    if (path / checkpoint.MANIFEST).exists():
        return checkpoint.read_folder(path)
    if path.is_file():
        if path.suffix.lower() != ".gguf":
            raise UserError(f"{name} is a file. Name the model's folder, or convert a torch file with `import`.")
        from lmkiln.formats.gguf_reader import read_gguf

        return read_gguf(path)
    if not (path / "config.json").exists():
        raise UserError(f"{name} holds no model: it has neither {checkpoint.MANIFEST} nor config.json.")
    from lmkiln.formats import huggingface

    return huggingface.read_folder(path, str(name))


def open_tokenizer(name: str | PathLike[str]) -> Tokenizer:
    """A tokenizer.json file, or the tokenizer of any model."""
    path = Path(name).expanduser()
    if path.is_dir() and not any(
        (path / file).exists() for file in (checkpoint.MANIFEST, "config.json", "adapter_config.json")
    ):
        path /= checkpoint.TOKENIZER
    if path.suffix.lower() == ".json" or (path.is_file() and path.suffix.lower() != ".gguf"):
        return Tokenizer.from_file(path)
    return open_checkpoint(name).tokenizer
