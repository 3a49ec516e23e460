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
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[str | None, Parameter(env_var="LMKILN_API_KEY")] = None,
    allow_host: list[str] | None = None,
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
        A sheet of questions and answers to match against.
    host
        The address to listen on. Any but loopback needs an API key.
    port
        0 takes a free one.
    api_key
        The key that clients must send.
    allow_host
        Another name that the server is reached by. Can be given several times.
    """
    embedder = None if matching.embedder == "none" else matching.embedder
    if not (model or faq or embedder):
        raise lmkiln.UserError("Name a model, a --faq sheet, an --embedder, or several of them.")
    from lmkiln.server import app
    from lmkiln.server.service import Service

    def open_service() -> Service:
        served = loading.load(model) if model else None
        encoder = Loading(loading.device, loading.threads).load(embedder) if embedder else None
        return Service(served, matching.load(faq, reading, loading, encoder) if faq else None, encoder)

    def announce(address: str) -> None:
        print(address, flush=True)
        print(f"Open {address} in a browser, or give {address}/v1 to an OpenAI client. Ctrl-C stops.", file=sys.stderr)

    app.serve(open_service, host, port, api_key, allow_host or [], announce)
