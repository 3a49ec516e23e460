"""Who may ask, checked before anything else is done."""

import hmac
import ipaddress
import re
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lmkiln.errors import UserError, reading
from lmkiln.server.errors import ApiError

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Max-Age": "600",
}


def checked_origin(url: str) -> str:
    """A site's address, as a browser sends it."""
    found = re.fullmatch(r"(https?)://([\w.-]+|\[[0-9a-f:]+])(:\d{1,5})?(/[^*]*)?", url.lower())
    if found is None:
        raise UserError(f"--allow-origin takes one site's address, such as https://example.com, not {url!r}.")
    scheme, host, port = found[1], found[2], found[3] or ""
    usual = port == (":443" if scheme == "https" else ":80")
    with reading(url, "a site's address"):
        return f"{scheme}://{host if host.isascii() else host.encode('idna').decode()}{'' if usual else port}"


class Guard:
    """A web page on another site can reach a local port, or point a name of its own at it. Its requests then
    carry that site's Origin, or that name as their Host."""

    def __init__(
        self,
        app: ASGIApp,
        names: Collection[str],
        origins: Collection[str],
        public: bool,
        key: str | None,
        answered: Callable[[int], None],
    ) -> None:
        """`origins` are the other sites whose pages may ask, as `checked_origin` gives them."""
        self._origins = origins
        self._app, self._public, self._key, self._answered = app, public, key, answered
        self._names = {"localhost", *(name.lower() for name in names)}

    def _is_ours(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or ipaddress.ip_address(name).is_loopback or self._public
        except ValueError:
            return False

    def _check(self, path: str, headers: Headers, preflight: bool) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._is_ours(host):
            raise ApiError(403, "This Host is not one of the server's names. Add it with --allow-host.")
        if origin is not None and origin.lower() not in (
            f"http://{host}".lower(),
            f"https://{host}".lower(),
            *self._origins,
        ):
            raise ApiError(403, "Requests from other sites' pages are refused. Name a site with --allow-origin.")
        if self._key and not preflight and path not in ("/", "/health") and not path.startswith("/static/"):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self._key.encode()):
                raise ApiError(
                    401, "Send the API key as the header `Authorization: Bearer KEY`.", code="invalid_api_key"
                )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        headers = Headers(scope=scope)
        allowed = headers.get("origin", "").lower() in self._origins
        # A browser asks first whether a site may call, and sends no key with that.
        preflight = allowed and scope["method"] == "OPTIONS"

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
                if allowed:
                    MutableHeaders(scope=message).update(
                        {"Access-Control-Allow-Origin": headers["origin"], "Vary": "Origin"}
                    )
                self._answered(message["status"])
            await send(message)

        try:
            self._check(scope["path"], headers, preflight)
        except ApiError as refusal:
            return await refusal.response()(scope, receive, send_with_headers)
        if preflight:
            asked = {"Access-Control-Allow-Headers": headers.get("access-control-request-headers", "")}
            return await Response(status_code=204, headers=_PREFLIGHT | asked)(scope, receive, send_with_headers)
        return await self._app(scope, receive, send_with_headers)
