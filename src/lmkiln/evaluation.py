"""How good a model is on a user's files."""

from collections.abc import Callable, Iterator
from itertools import islice
from math import exp, log

import numpy as np

from lmkiln.chat import ChatFormat
from lmkiln.checkpoint import Checkpoint
from lmkiln.data import sheets
from lmkiln.data.columns import Columns
from lmkiln.data.documents import stream_documents
from lmkiln.data.sources import Paths, Source
from lmkiln.data.tokens import ScoredText
from lmkiln.engine.reading import score_endings
from lmkiln.engine.scheduler import Scheduler
from lmkiln.errors import UserError
from lmkiln.progress import progress_bar


def evaluate(
    scheduler: Scheduler,
    checkpoint: Checkpoint,
    embed: Callable[..., np.ndarray],
    data: Paths,
    column: str | None,
    encoding: str | None,
    **named: str | None,
) -> dict[str, float]:
    source = Source.find(data, column, encoding)
    columns = Columns(**{name.removesuffix("_column"): value for name, value in named.items()})
    if column is None and (pairs := sheets.read_pairs(source, columns)):
        return _similarity(pairs, embed)
    if not checkpoint.spec.causal:
        raise UserError(f"{checkpoint.name} is an encoder. Measure it on scored pairs, or on matching with --faq.")
    if not sheets.holds_conversations(source, columns):
        return _likelihood(scheduler, checkpoint, [ScoredText.of(checkpoint.tokenizer, stream_documents(source))])
    if not checkpoint.tokenizer.markers.chat_template:
        raise UserError(f"{checkpoint.name} has no chat template to answer with. Name a --column to score as text.")
    chat, texts = ChatFormat(checkpoint.tokenizer), []
    for lessons in chat.lessons(sheets.read_conversations(source, columns)):
        for ids, learnt in lessons:
            tokens, counted = np.array(ids), np.array(learnt)
            texts.append(ScoredText(tokens, counted, len(chat.tokenizer.decode(tokens[counted].tolist()).encode())))
    return _likelihood(scheduler, checkpoint, texts)


def _likelihood(scheduler: Scheduler, checkpoint: Checkpoint, texts: list[ScoredText]) -> dict[str, float]:
    """Each text is read in windows of the context that do not overlap."""
    count, size = sum(int(text.counted.sum()) for text in texts), sum(text.size for text in texts)
    if not (count and size):
        raise UserError("There is no text to evaluate on.")
    if (highest := max(text.tokens.max() for text in texts)) >= scheduler.choices:
        raise UserError(f"The text has the token id {highest}, which this model cannot predict.")
    windows, nats, done = _windows(texts, checkpoint.spec.context), 0.0, 0
    with progress_bar("Scoring") as show:
        while some := list(islice(windows, 64)):
            endings = [(tokens, len(counted)) for tokens, counted in some]
            for (_, counted), scores in zip(some, score_endings(scheduler, endings), strict=True):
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


def _similarity(pairs: sheets.Pairs, embed: Callable[..., np.ndarray]) -> dict[str, float]:
    from scipy.stats import spearmanr

    if len(set(pairs.scores or ())) < 2:
        raise UserError("To measure similarity, the pairs need a column of scores that are not all the same.")
    cosines = (embed(pairs.firsts, normalize=True) * embed(pairs.seconds, normalize=True)).sum(axis=1)
    return {"spearman": float(spearmanr(cosines, pairs.scores).statistic), "pairs": len(cosines)}
