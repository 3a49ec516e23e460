"""The command that serves a model."""

import sys
from dataclasses import asdict
from typing import Annotated, Any

from cyclopts import Parameter

import lmkiln
from lmkiln.cli.common import Device, Embedder, Encoding, Plugin, Precision, SheetColumns, Threads, Threshold


def serve(
    model: Annotated[str | None, Parameter(help="The model to serve.")] = None,
    /,
    *,
    faq: str | None = None,
    embedder: Embedder = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: Annotated[str | None, Parameter(env_var="LMKILN_API_KEY")] = None,
    allow_host: list[str] | None = None,
    threshold: Threshold = None,
    columns: SheetColumns | None = None,
    encoding: Encoding = None,
    precision: Precision = None,
    plugin: Plugin = None,
    device: Device = "auto",
    threads: Threads = None,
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
    if model is None and faq is None and embedder in (None, "none"):
        raise lmkiln.UserError("Name a model, a --faq sheet, an --embedder, or several of them.")
    from lmkiln.server import app
    from lmkiln.server.service import Service

    def open_service() -> Service:
        served = (
            lmkiln.load(model, precision=precision, plugin=plugin, device=device, threads=threads) if model else None
        )
        encoder = lmkiln.load(embedder, device=device, threads=threads) if embedder and embedder != "none" else None
        named: dict[str, Any] = asdict(columns or SheetColumns()) | {
            "threshold": threshold,
            "encoding": encoding,
            "threads": threads,
        }
        return Service(served, lmkiln.load_faq(faq, embedder=encoder or embedder, **named) if faq else None, encoder)

    def announce(address: str) -> None:
        print(address, flush=True)
        print(f"Open {address} in a browser, or give {address}/v1 to an OpenAI client. Ctrl-C stops.", file=sys.stderr)

    app.serve(open_service, host, port, api_key, allow_host or [], announce)
