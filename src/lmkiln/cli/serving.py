"""The command that serves a model."""

import sys
from typing import Annotated

from cyclopts import Parameter

import lmkiln
from lmkiln.cli.common import Loading, Matching, Name, Reading
from lmkiln.readers.options import ReadOptions


def serve(
    model: Annotated[Name | None, Parameter(help="The model to serve.")] = None,
    /,
    *,
    faq: Name | None = None,
    invent: bool = False,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[str | None, Parameter(env_var="LMKILN_API_KEY")] = None,
    allow_host: list[str] | None = None,
    allow_origin: list[str] | None = None,
    matching: Matching = Matching(),
    reading: Reading = ReadOptions(),
    loading: Loading = Loading(),
) -> None:
    """Serve an OpenAI-compatible API and a web page, and print the address.

    ```
    lmkiln serve HuggingFaceTB/SmolLM2-135M-Instruct --faq faq.xlsx
    ```

    Parameters
    ----------
    faq
        A sheet of questions and answers, or documents. Chats are then answered from it.
    invent
        With --faq and a model: let the model write an answer when nothing matches.
    host
        The address to listen on. Any but loopback needs an API key.
    port
        0 takes a free one.
    api_key
        The key that clients must send.
    allow_host
        Another name that the server is reached by. Can be given several times.
    allow_origin
        A website whose pages may call the server, such as https://example.com. Can be given several times.
    """
    embedder = None if matching.embedder == "none" else matching.embedder
    if not (model or faq or embedder):
        raise lmkiln.UserError("Name a model, a --faq sheet, an --embedder, or several of them.")
    if invent and not (model and faq):
        raise lmkiln.UserError("--invent needs both a model and --faq.")
    from lmkiln.server import app
    from lmkiln.server.service import Service

    def open_service() -> Service:
        served = loading.load(model) if model else None
        encoder = Loading(loading.device, loading.threads).load(embedder) if embedder else None
        sheet = matching.load(faq, reading, loading, encoder) if faq else None
        if served and invent:
            served.check_chats()  # before the first question
        if sheet is not None:
            sheet.prepare_other_languages()
        return Service(served, sheet, encoder, invent)

    def announce(address: str) -> None:
        print(address, flush=True)
        print(f"Open {address} in a browser, or give {address}/v1 to an OpenAI client. Ctrl-C stops.", file=sys.stderr)

    app.serve(open_service, host, port, api_key, allow_host or [], allow_origin or [], announce)
