"""What every request passes first: its origin, its key, its size, and a watch on its client."""

import asyncio
import secrets
from collections.abc import Collection

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from harmony_guard.apis.body import dump
from harmony_guard.apis.routes import CHAT, api_at
from harmony_guard.gateway.errors import GatewayError, explain
from harmony_guard.gateway.traffic import OPEN_PATHS

KEY_VARIABLE = "HARMONY_GUARD_API_KEY"
MAX_BODY_MIB = 8


class AuthAndLimits:
    """ASGI middleware. It cancels the work of a request as soon as its client has left."""

    def __init__(self, app: ASGIApp, key: str, origins: Collection[str]) -> None:
        self._app, self._key, self._origins = app, key.encode(), origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._check_origin(request)
            self._check_key(request)
            body = await _read(request)
        except GatewayError as error:
            return await refusal(request, error)(scope, receive, send)
        except ClientDisconnect:
            return None

        async def replay() -> Message:
            return {"type": "http.request", "body": body}

        work = asyncio.ensure_future(self._app(scope, replay, send))
        left = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
        try:
            await asyncio.wait((work, left), return_when=asyncio.FIRST_COMPLETED)
        finally:
            left.cancel()
            work.cancel()
        await asyncio.wait((work,))
        return None if work.cancelled() else work.result()

    def _check_origin(self, request: Request) -> None:
        """A browser posts `text/plain` for any page without asking first, but names the page."""
        origin = request.headers.get("Origin")
        if origin is not None and origin not in self._origins and "*" not in self._origins:
            raise GatewayError(403, f"pages of {origin!r:.200} may not use it; see --allow-origin")

    def _check_key(self, request: Request) -> None:
        if not self._key or request.scope["path"] in OPEN_PATHS:
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        keys = (key if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
        if not any(secrets.compare_digest(each.encode("latin-1"), self._key) for each in keys):
            raise GatewayError(401, "the API key is missing or wrong")


def refusal(request: Request, error: Exception) -> Response:
    """In the shape of the API that was asked."""
    api, failure = api_at(request.scope["path"]) or CHAT, explain(error)
    return Response(dump(api.writer.error(failure)), failure.status, media_type="application/json")


async def _read(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_MIB << 20:
            raise GatewayError(413, f"the request's body is larger than {MAX_BODY_MIB} MiB")
    return bytes(body)
