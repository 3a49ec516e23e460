"""Models by hub id."""

import logging
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from lmkiln import storage
from lmkiln.errors import UserError

log = logging.getLogger(__name__)

_SETTINGS = ["*.json", "merges.txt", "chat_template.jinja"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "runs/*", "speaker_embeddings/*"]


def fetch(model_id: str) -> Path:
    """The model's folder. Once it is complete here, the network is not asked again."""
    record = storage.cache_folder("hub") / storage.digest(model_id, HF_HUB_CACHE)
    if storage.is_cached(record):
        folder, *files = map(Path, storage.read_cached(record).decode().splitlines())
        if all(file.exists() for file in files):
            return folder
    log.info(f"Fetching {model_id} from the Hugging Face hub.")
    folder = _download(model_id, [*_SETTINGS, "model*.safetensors"])
    if not any(folder.glob("model*.safetensors")):
        folder = _download(model_id, [*_SETTINGS, "pytorch_model*.bin"])
    if any(folder.glob("*model*.safetensors")) or any(folder.glob("*.bin")):
        with storage.caching(record) as partial:
            partial.write_bytes("\n".join(map(str, [folder, *folder.rglob("*")])).encode())
    return folder


def _download(model_id: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = snapshot_download(model_id, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIMES)
    except errors.GatedRepoError:
        raise UserError(
            f"{model_id} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"There is no folder {model_id}, and the hub shows no such model. Check the name."
        ) from None
    except Exception as error:  # the HTTP client's own types come through
        reason = str(error.__cause__ or error).strip().split("\n")[0]
        raise UserError(f"Cannot fetch {model_id} ({reason}). Check the name and the network.") from error
    return Path(folder)
