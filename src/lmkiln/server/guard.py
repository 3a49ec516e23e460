"""Who may ask, checked before anything else is done."""

import hmac
import ipaddress
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lmkiln.server.errors import ApiError

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-RunConfig": "nosniff",
    "Referrer-Policy": "no-referrer",
}


class Guard:
    """A web page on another site can reach a local port, or point a name of its own at it. Its requests then
    carry that site's Origin, or that name as their Host."""

    def __init__(
        self, app: ASGIApp, names: Collection[str], public: bool, key: str | None, answered: Callable[[int], None]
    ) -> None:
        self._app, self._public, self._key, self._answered = app, public, key, answered
        self._names = {"localhost", *(name.lower() for name in names)}

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or ipaddress.ip_address(name).is_loopback or self._public
        except ValueError:
            return False

    def _check(self, path: str, headers: Headers) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_ours(host):
            raise ApiError(403, "This Host is not one of the server's names. Add it with --allow-host.")
        if origin is not None and origin.lower() not in (f"http://{host}".lower(), f"https://{host}".lower()):
            raise ApiError(403, "Requests from other sites' pages are refused.")
        if self._key and path not in ("/", "/health") and not path.startswith("/static/"):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self._key.encode()):
                raise ApiError(
                    401, "Send the API key as the header `Authorization: Bearer KEY`.", code="invalid_api_key"
                )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                self._answered(message["status"])
            await send(message)

        try:
            self._check(scope["path"], Headers(scope=scope))
        except ApiError as refusal:
            return await refusal.response()(scope, receive, send_with_headers)
        return await self._app(scope, receive, send_with_headers)
