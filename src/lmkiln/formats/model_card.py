"""What a model is and where it comes from, for people."""

import json
import re
from pathlib import Path
from typing import Any

from lmkiln.core.checkpoint import Checkpoint, Pooling, Provenance, Stage
from lmkiln.errors import validated

_TASKS = {
    "text": "plain text",
    "chat": "questions and answers",
    "embed": "embedding",
    "rerank": "ranking",
    "classify": "labelled texts",
    "extract": "texts with fields",
    "preference": "chosen and rejected replies",
}


def _top_level(front_matter: str, key: str) -> str:
    """A key's value in a card's YAML, or the first of its list. A YAML parser takes a second over some cards."""
    found = re.search(rf"(?m)^{key}:[ \t]*(?:\n[ \t]*- )?(.*)$", front_matter)
    return found[1].strip() if found else ""


def read_provenance(folder: Path) -> Provenance:
    """From a Hugging Face folder's README, which holds the whole history if we wrote it."""
    card = (folder / "README.md").read_text("utf-8", "replace") if (folder / "README.md").is_file() else ""
    front_matter = card.partition("\n---")[0] if card.startswith("---") else ""
    if ours := _top_level(front_matter, "lmkiln"):
        return validated(Provenance, json.loads(ours), "model card")
    license, license_name = (_top_level(front_matter, key).strip("\"'[]") for key in ("license", "license_name"))
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", folder.resolve().as_posix())
    name = cached[1].replace("--", "/", 1) if cached else folder.resolve().name
    return Provenance(base=name, license=license_name or license or None)


def _described(stage: Stage) -> str:
    adapters = f" with LoRA of rank {stage.lora}" if stage.lora else ""
    task = _TASKS.get(stage.task, stage.task)
    return f"{stage.tokens:,} tokens in {stage.steps:,} steps, {stage.seconds:.0f} s, on {task}{adapters}"


def facts(checkpoint: Checkpoint) -> dict[str, str]:
    spec = checkpoint.spec
    found = {
        "Parameters": f"{spec.num_parameters():,}",
        "Shape": f"{spec.layers} layers, width {spec.width}, {spec.heads} heads",
        "Context": f"{spec.context:,} tokens",
        "Vocabulary": f"{spec.vocab_size:,} tokens",
        "Chat template": "yes" if checkpoint.tokenizer.special_tokens.chat_template else "no",
    }
    if checkpoint.manifest.labels.names[1:]:
        found["Labels"] = f"{len(checkpoint.manifest.labels.names):,}"
    if checkpoint.manifest.answers:
        found["Answers"] = "JSON, by tagging its input" if checkpoint.manifest.extracts else "JSON"
    history = checkpoint.manifest.history
    if history.base and history.stages:
        found["Base model"] = history.base
    if history.base:
        found["Base model's licence" if history.stages else "Licence"] = history.license or "not stated"
    for number, stage in enumerate(history.stages, 1):
        found["Training" if len(history.stages) == 1 else f"Training, run {number}"] = _described(stage)
    if result := checkpoint.manifest.result:
        if result.val_bits_per_byte is not None:
            found["Validation"] = f"{result.val_bits_per_byte:.3f} bits per byte"
        elif result.val_loss is not None:
            found["Validation"] = f"loss {result.val_loss:.3f}"
    return found


def markdown(checkpoint: Checkpoint, library: str | None = None) -> str:
    """It names no file or path of the user's, since a card is made to be published."""
    history, embeds = checkpoint.manifest.history, checkpoint.manifest.pooling != Pooling()
    job = "text-ranking" if checkpoint.manifest.reranks else "text-classification" if checkpoint.spec.scorer else None
    metadata: dict[str, Any] = {
        "library_name": library or ("sentence-transformers" if embeds else "transformers"),
        "pipeline_tag": job or ("sentence-similarity" if embeds else "text-generation"),
        "tags": ["lmkiln"],
        "base_model": history.base if "/" in (history.base or "") else None,  # the hub takes only its own ids
        "license": history.license,
        "lmkiln": history.model_dump(exclude_defaults=True),
    }
    front_matter = "".join(f"{key}: {_yaml(value)}\n" for key, value in metadata.items() if value is not None)
    rows = "".join(f"| {name} | {_cell(value)} |\n" for name, value in facts(checkpoint).items())
    return (
        f"---\n{front_matter}---\n\n# A small language model\n\nExported with lmkiln.\n\n| | |\n|---|---|\n{rows}\n"
        "A model of this size can repeat its training text, and what it writes is often untrue.\n"
    )


def _yaml(value: Any) -> str:
    """JSON is YAML too, and quotes whatever a name holds."""
    return value if isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./-]+", value) else json.dumps(value)


def _cell(text: str) -> str:
    return re.sub(r"[\\|<>\[\]*`]", r"\\\g<0>", " ".join(text.split()))
