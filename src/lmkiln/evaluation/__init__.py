"""How good a model is on a user's files. What the files hold decides the measure."""

from typing import TYPE_CHECKING

from lmkiln.errors import UserError
from lmkiln.evaluation.likelihood import likelihood, scored_answers
from lmkiln.evaluation.similarity import similarity
from lmkiln.readers import sheets
from lmkiln.readers.columns import Columns
from lmkiln.readers.documents import stream_documents
from lmkiln.readers.sources import Paths, Source
from lmkiln.readers.token_stream import ScoredText

if TYPE_CHECKING:
    from lmkiln.model import Model


def evaluate(
    model: "Model", data: Paths, column: str | None, encoding: str | None, **named: str | None
) -> dict[str, float]:
    source = Source.find(data, column, encoding)
    columns = Columns(**{name.removesuffix("_column"): value for name, value in named.items()})
    if column is None and (pairs := sheets.read_pairs(source, columns)):
        return similarity(model, pairs)
    if not model.spec.causal:
        raise UserError(f"{model.name} is an encoder. Measure it on scored pairs, or on matching with --faq.")
    if not sheets.holds_conversations(source, columns):
        return likelihood(model, [ScoredText.of(model.tokenizer, stream_documents(source))])
    if not model.tokenizer.special_tokens.chat_template:
        raise UserError(f"{model.name} has no chat template to answer with. Name a --column to score as text.")
    return likelihood(model, scored_answers(model, sheets.read_conversations(source, columns)))
