"""Who may call: the Host and Origin checks that keep web pages out, and the API key."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kapitsad.api.config import ApiConfig
from kapitsad.api.errors import ApiError
from kapitsad.api.http.refusals import RequestLog


def _host_name(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _digest(key: bytes) -> bytes:
    """Digests are compared, so that the time taken does not tell the key's length either."""
    return hashlib.sha256(key).digest()


class Access:
    """Host and Origin come first, then CORS, and the key last: a browser's preflight carries none."""

    def __init__(self, app: ASGIApp, config: ApiConfig, log: RequestLog) -> None:
        self._log = log
        self._app = app
        self._key_digest = _digest(config.api_key.encode()) if config.api_key else None
        self._hosts = {"localhost", *map(_host_name, config.allowed_hosts)} - {""}
        self._origins = [origin.lower().rstrip("/") for origin in config.allowed_origins]
        self._cors = CORSMiddleware(
            self._check_key,
            allow_origins=self._origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),
            allow_private_network=True,
            expose_headers=("Retry-After",),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif refusal := self._foreign(Headers(scope=scope)):
            await self._log.refuse(scope, ApiError(403, refusal))(scope, receive, send)
        else:
            await self._cors(scope, receive, send)

    def _foreign(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        name = _host_name(host)
        # A page can point a name of its own at this machine, but it cannot do that with an address.
        if not (_is_address(name) or self._hosts & {name, "*"}):
            return f"The host {host!r} is not allowed. Add it to the server's allowed hosts."
        if origin is None or {origin.lower(), "*"} & {f"http://{host}", f"https://{host}", *self._origins}:
            return None
        return f"The origin {origin!r} is not allowed. Add it to the server's allowed origins."

    async def _check_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        # Probes carry no key, and the page is static: it asks for the key itself.
        is_open = scope["method"] in ("GET", "HEAD") and (path in ("/", "/health") or path.startswith("/page/"))
        if is_open or self._has_key(Headers(scope=scope)):
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        await self._log.refuse(scope, ApiError(401, message, code="invalid_api_key"))(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        if self._key_digest is None:
            return True
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        return sum(hmac.compare_digest(_digest(key.encode("latin-1")), self._key_digest) for key in offered) > 0
