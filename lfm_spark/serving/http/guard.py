"""The checks that a request passes before its body is read: the token or the Host header, and the body's size."""

from __future__ import annotations

import hmac
import ipaddress
import re
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

TOKEN_VARIABLE = "LFM_SERVE_TOKEN"
MAX_BODY_BYTES = 2**20


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address. No other name is resolved or trusted."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _check_host(headers: Headers) -> None:
    """Reject DNS rebinding, by which a web page reaches a loopback port under its own site's name."""
    if not is_loopback(re.sub(r":\d*$", "", headers.get("host", "localhost")).strip("[]")):
        raise HTTPException(403, f"The Host header must name loopback, unless the server has {TOKEN_VARIABLE}.")


def _check_token(headers: Headers, token: bytes) -> None:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(credentials.strip(" ").encode("latin-1"), token):
        detail = "The bearer token is missing or wrong. Send the header `Authorization: Bearer <token>`."
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is too large: the limit is {MAX_BODY_BYTES:,} bytes.")


def _limit_body(receive: Receive) -> Receive:
    """Return a `receive` that raises at the first chunk past the limit."""
    byte_count = 0

    async def receive_within_limit() -> Message:
        nonlocal byte_count
        message = await receive()
        byte_count += len(message.get("body", b""))
        _check_body_size(byte_count)
        return message

    return receive_within_limit


@dataclass
class RequestGuard:
    """ASGI middleware. `public_paths` need no `token`."""

    app: ASGIApp
    token: bytes | None
    public_paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        try:
            if self.token is None:
                _check_host(headers)
            elif scope["path"] not in self.public_paths:
                _check_token(headers, self.token)
            _check_body_size(int(headers.get("content-length", 0)))
        except HTTPException as error:
            await JSONResponse({"detail": error.detail}, error.status_code, error.headers)(scope, receive, send)
        else:
            await self.app(scope, _limit_body(receive), send)
