"""How good a model is on a user's files. What the files hold decides the measure."""

from typing import TYPE_CHECKING, Any

from lmkiln.errors import UserError
from lmkiln.evaluation.answering import have_one_form, outcomes
from lmkiln.evaluation.classification import measure
from lmkiln.evaluation.fields import measure_answers
from lmkiln.evaluation.likelihood import likelihood, scored_answers
from lmkiln.evaluation.similarity import ranking, similarity
from lmkiln.readers.layouts.answered import read_answered
from lmkiln.readers.layouts.conversations import read_conversations
from lmkiln.readers.layouts.kinds import kind_of, read_ranked
from lmkiln.readers.layouts.pairs import read_pairs
from lmkiln.readers.layouts.texts import stream_documents
from lmkiln.readers.options import ReadOptions
from lmkiln.readers.sources import Paths, Source
from lmkiln.readers.token_stream import ScoredText

if TYPE_CHECKING:
    from lmkiln.model import Model


def evaluate(model: "Model", data: Paths, options: ReadOptions) -> dict[str, Any]:
    source = Source.find(data, options)
    if model.checkpoint.manifest.extracts:
        return measure_answers(list(outcomes(model, read_conversations(source))))
    if model.checkpoint.manifest.reranks:
        return ranking(model, read_ranked(source))
    if model.checkpoint.manifest.labels.names:
        return measure(model, read_answered(source))
    kind = kind_of(source, for_encoder=not model.checkpoint.manifest.writes)
    if kind == "pairs":
        return similarity(model, read_pairs(source))
    if not model.checkpoint.manifest.writes:
        raise UserError(f"{model.name} is an encoder. Measure it on scored pairs, or on matching with --faq.")
    if kind != "conversations":
        return likelihood(model, [ScoredText.of(model.tokenizer, stream_documents(source))])
    if not model.tokenizer.special_tokens.chat_template:
        raise UserError(f"{model.name} has no chat template to answer with. Name a --column to score as text.")
    rows = read_conversations(source)
    scores = likelihood(model, scored_answers(model, rows))
    return measure_answers(list(outcomes(model, rows))) | scores if model.schema or have_one_form(rows) else scores
