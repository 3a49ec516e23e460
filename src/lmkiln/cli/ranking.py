"""The command that ranks texts with a cross-encoder."""

from typing import Annotated

from cyclopts import Parameter

import lmkiln
from lmkiln.cli.common import Data, Json, Loading, ModelName, Reading, print_json, printable
from lmkiln.readers.options import ReadOptions

_SHOWN = 300  # characters of a text


def rerank(
    model: ModelName,
    query: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *data: Data,
    top: int = 10,
    truncate: bool = False,
    reading: Reading = ReadOptions(),
    loading: Loading = Loading(),
    as_json: Json = False,
) -> None:
    """Rank the lines of a text file, rows of a table or passages of a document by how well they answer a query.

    ```
    lmkiln rerank cross-encoder/ms-marco-MiniLM-L6-v2 "how do I descale it" manual.pdf
    ```

    Parameters
    ----------
    query
        What is asked.
    data
        Files, folders or globs.
    top
        How many texts to show.
    truncate
        Read only the start of a text that is too long for the model. Otherwise it scores as its best window does.
    """
    if top < 1:
        raise lmkiln.UserError("--top must be at least 1.")
    passages = lmkiln.read_passages(data, **reading.given())
    scores = loading.load(model).rerank(query, [each.text for each in passages], truncate=truncate)
    best = [(at, float(scores[at]), passages[at]) for at in (-scores).argsort(kind="stable")[:top].tolist()]
    if as_json:
        results = [{"index": at, "score": score, "text": each.text, "source": each.source} for at, score, each in best]
        print_json({"query": query, "results": results})
        return
    for _, score, each in best:
        text = " ".join(each.text.split())
        print(printable(f"{score:7.3f}  ({each.source})\n         {text[:_SHOWN]}{'...' if text[_SHOWN:] else ''}"))
