"""Models by hub id."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from lmkiln.errors import UserError
from lmkiln.system import storage

log = logging.getLogger(__name__)

_SETTINGS = ["*.json", "merges.txt", "vocab.txt", "chat_template.jinja", "README.md"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "speaker_embeddings/*"]
# The hub's oldest models are known without their owner. Any other bare name is a mistyped path, and is not sent there.
_OWNERS = {
    r"gpt2(-medium|-large|-xl)?": "openai-community",
    r"distil(gpt2|bert-base-[a-z0-9-]+|roberta-base)": "distilbert",
    r"(xlm-)?roberta-(base|large)": "FacebookAI",
    r"bert-(base|large)-[a-z-]+": "google-bert",
}


def full_id(name: object) -> str | None:
    """The hub id that a name stands for, with any @revision, or None if it cannot be one."""
    if not isinstance(name, str) or name.lower().endswith(".gguf"):
        return None
    for pattern, owner in _OWNERS.items():
        if re.fullmatch(pattern, name.partition("@")[0]):
            return f"{owner}/{name}"
    return name if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", name) else None


def fetch(model_id: str) -> Path:
    """The model's folder. Once it is complete here, the network is not asked again."""
    record = storage.cache_path("hub", storage.digest(model_id, HF_HUB_CACHE, _SETTINGS))
    if storage.is_cached(record):
        folder, *files = map(Path, storage.read_cached(record).decode().splitlines())
        if all(file.exists() for file in files):
            return folder
    log.info(f"Fetching {model_id} from the Hugging Face hub.")
    folder = _download(model_id, [*_SETTINGS, "model*.safetensors", "adapter_model.*", "*_Dense/*.safetensors"])
    if not any(folder.glob("*model*.safetensors")):
        folder = _download(model_id, [*_SETTINGS, "pytorch_model*.bin"])
    if any(not any(stage.glob("*.safetensors")) for stage in folder.glob("*_Dense")):
        folder = _download(model_id, ["*_Dense/pytorch_model.bin"])
    if any(folder.glob("*model*.safetensors")) or any(folder.glob("*.bin")):
        with suppress(storage.WriteFailed):  # a stale record in a read-only cache
            storage.write_cached(record, "\n".join(map(str, [folder, *folder.rglob("*")])).encode())
    return folder


def fetch_file(model_id: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, _, revision = model_id.partition("@")
    with _explained(f"{name} of {model_id}"):
        cached = try_to_load_from_cache(repository, name, revision=revision or None)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name, revision=revision or None))


def _download(model_id: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = model_id.partition("@")
    with _explained(model_id):
        folder = snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES
        )
        return Path(folder)


@contextmanager
def _explained(wanted: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise UserError(f"{wanted} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except (
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.RemoteEntryNotFoundError,
        errors.HFValidationError,
    ):
        raise UserError(f"There is no {wanted} here or on the hub. Check the name.") from None
    except Exception as error:  # the HTTP client's own types come through
        reason = str(error.__cause__ or error).strip().split("\n")[0]
        raise UserError(f"Cannot fetch {wanted} ({reason}). Check the name and the network.") from error
