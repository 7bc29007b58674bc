"""What every request passes first: its key, its size, and a watch on its client."""

import asyncio
import secrets

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from harmony_guard.gateway.errors import GatewayError

KEY_VARIABLE = "HARMONY_GUARD_API_KEY"
MAX_BODY_MIB = 8

_OPEN_PATHS = ("/health", "/metrics")


class Door:
    """ASGI middleware. It cancels the work of a request as soon as its client has left."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._check_key(request)
            body = await _read(request)
        except GatewayError as error:
            return await refusal(error)(scope, receive, send)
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

    def _check_key(self, request: Request) -> None:
        if not self._key or request.scope["path"] in _OPEN_PATHS:
            return
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(
            key.encode("latin-1"), self._key
        ):
            raise GatewayError(401, "the API key is missing or wrong")


def refusal(error: GatewayError) -> Response:
    return JSONResponse(error.to_json(), error.status)


async def _read(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_MIB << 20:
            raise GatewayError(413, f"the request's body is larger than {MAX_BODY_MIB} MiB")
    return bytes(body)
