"""The routes, and the server that listens for them."""

import asyncio
import ipaddress
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any

import prometheus_client
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from lmkiln.errors import UserError
from lmkiln.server import limits, schemas
from lmkiln.server.errors import ApiError
from lmkiln.server.guard import Guard, checked_origin
from lmkiln.server.schemas import read_body
from lmkiln.server.service import Service

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its documentation pages load scripts from elsewhere
    folders = (files("lmkiln.server") / "static", files("lmkiln.inspection") / "static")
    assets = {file.name: file.read_bytes() for folder in folders for file in folder.iterdir()}

    @app.exception_handler(ApiError)
    @app.exception_handler(UserError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, error.detail)
        return (error if isinstance(error, ApiError) else ApiError(400, str(error))).response()

    @app.get("/")
    async def page() -> Response:
        return await static("index.html")

    @app.get("/static/{name}")
    async def static(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        return Response(assets[name], media_type=_TYPES[name.rpartition(".")[2]], headers={"Cache-Control": "no-cache"})

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse(await service.health())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(
            prometheus_client.generate_latest(service.metrics.registry),
            media_type=prometheus_client.CONTENT_TYPE_LATEST,
        )

    @app.get("/v1/about")
    def about() -> Response:
        return JSONResponse(service.about())

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": service.models()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        for found in (each for each in service.models() if each["id"] == name):
            return JSONResponse(found)
        raise ApiError(404, "There is no such model here.", "model", "model_not_found")

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await service.complete(await read_body(request, schemas.Completion))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await service.complete(await read_body(request, schemas.Chat))

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await service.respond(await read_body(request, schemas.Responses))

    @app.post("/v1/systemone")
    async def decisions(request: Request) -> Response:
        return await service.decide(await read_body(request, schemas.Decisions))

    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        return await service.embed(await read_body(request, schemas.Embeddings))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return JSONResponse(service.tokenizer_info())

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await service.tokenize(await read_body(request, schemas.Tokenizing))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await service.detokenize(await read_body(request, schemas.Detokenizing))

    @app.post("/v1/match")
    async def match(request: Request) -> Response:
        return await service.match(await read_body(request, schemas.Matching))

    @app.post("/v1/classify")
    async def classify(request: Request) -> Response:
        return await service.classify(await read_body(request, schemas.Classifying))

    @app.post("/v1/rerank")
    @app.post("/v1/reranking")
    @app.post("/rerank")
    async def rerank(request: Request) -> Response:
        return await service.rerank(await read_body(request, schemas.Ranking))

    @app.post("/v1/attention")
    async def attention(request: Request) -> Response:
        return await service.attention(await read_body(request, schemas.Attention))

    @app.post("/v1/markdown")
    async def render(request: Request) -> Response:
        return await service.render(await read_body(request, schemas.Markdown))

    return app


class _Server(uvicorn.Server):
    """Closing a connection waits until its client has read everything, and so would a shutdown: for ever, if the
    client has stopped reading. Such connections are cut."""

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watchdog = asyncio.create_task(self._cut_stalled_connections())
        try:
            await super().serve(sockets)
        finally:
            watchdog.cancel()

    async def _cut_stalled_connections(self) -> None:
        checks = 5  # in the time that a client is allowed
        stalled: dict[Any, tuple[int, int]] = {}  # for each transport, its unsent bytes and the checks that saw them
        while True:
            await asyncio.sleep(limits.IDLE_SECONDS / checks)
            before, stalled = stalled, {}
            for transport in [connection.transport for connection in self.server_state.connections]:
                if unsent := transport.get_write_buffer_size():
                    earlier, count = before.get(transport, (0, 0))
                    stalled[transport] = (unsent, count + 1 if unsent == earlier else 1)
                    if stalled[transport][1] >= checks:
                        transport.abort()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def serve(
    open_service: Callable[[], Service],
    host: str,
    port: int,
    key: str | None,
    names: Sequence[str],
    origins: Sequence[str],
    announce: Callable[[str], None],
) -> None:
    """Listen until SIGTERM or Ctrl-C, then finish the requests in flight."""
    public, origins = not _is_loopback(host), list(map(checked_origin, origins))
    if public and not key:
        raise UserError(
            f"Other machines could reach {host or 'that address'}, so it needs --api-key KEY (or LMKILN_API_KEY)."
        )
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise UserError("An API key must be printable ASCII, and not empty.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {host}, port {port}: {str(error).rstrip('.')}. Choose another --port."
        ) from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        service = open_service()
        own = [*names, host, socket.gethostname()] if public else names
        guarded = Guard(make_app(service), own, origins, public, key, service.metrics.answered)
        quiet: dict[str, Any] = {"log_level": "warning", "access_log": False, "server_header": False}
        server = _Server(uvicorn.Config(guarded, ws="none", timeout_graceful_shutdown=limits.SHUTDOWN_SECONDS, **quiet))
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again once it has finished
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        announce(f"http://{f'[{shown}]' if ':' in shown else shown}:{listener.getsockname()[1]}")
        server.run([listener])
