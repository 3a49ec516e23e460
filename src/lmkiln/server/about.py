"""What the page needs to lay itself out. It does not look at a sheet's files, so no trouble with them holds it up."""

from pathlib import Path
from typing import Any

from lmkiln.core import encoders
from lmkiln.core.checkpoint import Pooling, curve, read_metrics
from lmkiln.formats import model_card
from lmkiln.match.faq import Faq
from lmkiln.model import Model

_CURVE_POINTS = 500


def _embeds_sentences(model: Model) -> bool:
    """Any model gives vectors, but unless it was trained for that, all texts come out alike."""
    manifest = model.checkpoint.manifest
    return manifest.pooling != Pooling() and not (manifest.extracts or model.spec.scorer)


def describe(model: Model | None, faq: Faq | None, embedder: Model | None) -> dict[str, Any]:
    shown, manifest = model or embedder, model.checkpoint.manifest if model else None
    metrics = read_metrics(Path(shown.name)) if shown and shown.checkpoint.manifest.training else []
    curves = {key: curve(metrics, key) for key in ("loss", "val_loss")}
    writes = bool(manifest and (manifest.writes or manifest.extracts))
    real = next((each for each in (embedder, model) if each and _embeds_sentences(each)), None)
    others = faq.other_languages_embedder if faq is not None else None
    return {
        "name": faq.name if faq is not None and model is None else shown and shown.short_name,
        "writes": writes,
        "chats": bool(model and writes and (model.schema or model.tokenizer.special_tokens.chat_template)),
        "schema": model and model.schema,
        "classifies": bool(manifest and manifest.labels.names and not manifest.reranks),
        "reranks": bool(manifest and manifest.reranks),
        "embedder": real
        and {
            "name": real.short_name,
            "english_only": real.name in (encoders.ENGLISH, encoders.FAST_ENGLISH),
            "for_other_languages": others and others.short_name,
        },
        "inspects": model is not None,
        "questions": None if faq is None else faq.last_size,
        "sampling": manifest and manifest.sampling.model_dump(),
        "facts": shown and model_card.facts(shown.checkpoint) | {"Runs as": str(shown.runtime)},
        "curves": {key: points[:: len(points) // _CURVE_POINTS + 1] for key, points in curves.items()},
    }
