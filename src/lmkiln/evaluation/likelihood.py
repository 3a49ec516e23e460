"""Bits per byte and perplexity, of plain text or of the answers in conversations."""

from collections.abc import Iterator
from itertools import islice
from math import exp, log
from typing import TYPE_CHECKING

import numpy as np

from lmkiln.core.chat import Conversation
from lmkiln.core.chat_fields import fit_fields
from lmkiln.errors import UserError
from lmkiln.readers.token_stream import ScoredText
from lmkiln.system.progress import progress_bar

if TYPE_CHECKING:
    from lmkiln.model import Model


def scored_answers(model: "Model", conversations: list[Conversation]) -> list[ScoredText]:
    fit_fields(model.tokenizer, conversations)
    texts = []
    for examples in model.chat_format.examples(conversations):
        for ids, loss_mask in examples:
            tokens, counted = np.array(ids), np.array(loss_mask)
            texts.append(ScoredText(tokens, counted, len(model.tokenizer.decode(tokens[counted].tolist()).encode())))
    return texts


def likelihood(model: "Model", texts: list[ScoredText]) -> dict[str, float]:
    """Each text is read in windows of the context that do not overlap."""
    count, size = sum(int(text.counted.sum()) for text in texts), sum(text.size for text in texts)
    if not (count and size):
        raise UserError("There is no text to evaluate on.")
    if (highest := max(text.tokens.max() for text in texts)) >= model.scheduler.choices:
        raise UserError(f"The text has the token id {highest}, which this model cannot predict.")
    windows, nats, done = _windows(texts, model.spec.context), 0.0, 0
    with progress_bar("Scoring") as show:
        while some := list(islice(windows, 64)):
            endings = [(tokens, len(counted)) for tokens, counted in some]
            for (_, counted), scores in zip(some, model.score_endings(endings), strict=True):
                nats -= float(scores.logprobs[counted].sum(dtype=float))
                done += int(counted.sum())
                show(done / count, f"{done:,} tokens")
    return {
        "bits_per_byte": nats / log(2) / size,
        "perplexity": exp(min(700, nats / count)),
        "tokens": count,
        "bytes": size,
    }


def _windows(texts: list[ScoredText], context: int) -> Iterator[tuple[list[int], np.ndarray]]:
    """Tokens, and which of the last ones count, from the first that does."""
    for text in texts:
        for start in range(0, len(text.tokens) - 1, context):
            counted = text.counted[start + 1 : start + context + 1]
            if counted.any():
                yield text.tokens[start : start + context + 1].tolist(), counted[counted.argmax() :]
