"""What an operator sees of each request: its id, a line in the access log, and metrics."""

import logging
import re
import secrets
import time
from contextlib import AsyncExitStack
from contextvars import ContextVar

from prometheus_client import Counter, Gauge, Histogram
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from harmony_guard.apis.routes import APIS, COUNT_TOKENS
from harmony_guard.serving import metrics
from harmony_guard.serving.settings import NAME

HEADER = "X-Request-Id"
POSTED = (*(api.path for api in APIS), COUNT_TOKENS)
OPEN_PATHS = ("/health", "/metrics")
"""For monitors. They need no key, and are neither logged nor counted."""

_PREFIX = f"{NAME}_gateway_"
_SECONDS = (0.01, 0.03, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)
RESPONSES = Counter(_PREFIX + "responses", "Requests, by how they ended.", ["route", "status"])
TOKENS = Counter(_PREFIX + "tokens", "Of turns that were read to their end.", ["kind"])
FIRST_TOKEN = Histogram(_PREFIX + "first_token_seconds", "Since arrival.", buckets=_SECONDS)
DURATION = Histogram(_PREFIX + "duration_seconds", "Of a request.", ["route"], buckets=_SECONDS)
WAITING = Gauge(_PREFIX + "waiting_turns", "Turns that wait for a slot or a cache of llama.cpp.")

_WORD = re.compile(r"[!-~]{1,128}")
_CLIENT_LEFT = 499
_log = logging.getLogger(f"{NAME}.access")


class Exchange:
    """One request, for as long as it is served."""

    def __init__(self, given_id: str = "") -> None:
        self.id = given_id if _WORD.fullmatch(given_id) else secrets.token_hex(12)
        self.status = _CLIENT_LEFT
        """Until its reply is whole. A stream that fails has the status of its error."""
        self.tokens: dict[str, int] = {}
        self.held = AsyncExitStack()
        """What is let go once the reply has been sent."""
        self._began = time.monotonic()
        self._first_token: float | None = None

    def note_token(self) -> None:
        if self._first_token is None:
            self._first_token = time.monotonic() - self._began
            FIRST_TOKEN.observe(self._first_token)

    def end(self, scope: Scope) -> None:
        seconds, path = time.monotonic() - self._began, scope["path"]
        route = path if path in (*POSTED, "/v1/models") else "other"
        RESPONSES.labels(route, self.status).inc()
        DURATION.labels(route).observe(seconds)
        for kind, count in self.tokens.items():
            TOKENS.labels(kind).inc(count)
        client = (scope.get("client") or "-")[0]
        client = client if _WORD.fullmatch(client) else "-"  # It may be from X-Forwarded-For.
        fields: dict[str, object] = {"id": self.id, "seconds": f"{seconds:.3f}"}
        fields |= {"first_token": f"{self._first_token:.3f}"} if self._first_token else {}
        rest = " ".join(f"{name}={value}" for name, value in (fields | self.tokens).items())
        _log.info("%s %s %a %d %s", client, scope["method"], path[:200], self.status, rest)


CURRENT: ContextVar[Exchange] = ContextVar(NAME)


class Traffic:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, status = Headers(scope=scope), 500
        metrics.note_trial(headers)
        CURRENT.set(exchange := Exchange(headers.get(HEADER, "")))

        async def watched(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, MutableHeaders(scope=message)[HEADER] = message["status"], exchange.id
            elif not message.get("more_body") and exchange.status == _CLIENT_LEFT:
                exchange.status = status
            await send(message)

        try:
            async with exchange.held:
                await self._app(scope, receive, watched)
        finally:
            if scope["path"] not in OPEN_PATHS:
                exchange.end(scope)
