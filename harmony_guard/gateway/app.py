"""The routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from harmony_guard.gateway import responses
from harmony_guard.gateway.completion import Completion
from harmony_guard.gateway.door import Door, refusal
from harmony_guard.gateway.errors import GatewayError, explain
from harmony_guard.gateway.planning import prepare
from harmony_guard.gateway.request import ChatRequest
from harmony_guard.gateway.startup import Engine
from harmony_guard.gateway.upstream import expecting_shape
from harmony_guard.protocol.errors import SpecError
from harmony_guard.serving import metrics
from harmony_guard.serving.capture import Capture
from harmony_guard.serving.metrics import TurnOutcome
from harmony_guard.serving.settings import GuardSettings, Mode, with_mode_flag

_CHAT = "/v1/chat/completions"


def create_app(
    engine: Engine, defaults: GuardSettings, key: str = "", capture: Capture | None = None
) -> FastAPI:
    """`key` is what clients must send, if it is not empty."""
    upstream = engine.adapter.upstream

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with upstream:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.add_middleware(Door, key=key)

    @app.post(_CHAT)
    async def chat(request: Request) -> Response:
        settings, raw = defaults, await request.body()
        try:
            body = _read(raw)
            settings = defaults.for_request(with_mode_flag(body.get("vllm_xargs"), body))
            if settings.mode is Mode.OFF:
                return await _pass_on(engine, body, raw)
            recorder = capture.recorder(_CHAT, raw) if capture else None
            job = await prepare(ChatRequest.read(body), len(raw), settings, engine, recorder)
            completion = Completion(job, engine.adapter)
            if job.request.stream:
                return await responses.stream(completion.chunks())
            return _json(await completion.whole())
        except SpecError as error:
            metrics.REQUESTS.labels(settings.mode, TurnOutcome.REJECTED).inc()
            return refusal(GatewayError(400, str(error)))
        except Exception as error:
            return refusal(explain(error))

    @app.get("/v1/models")
    async def models() -> Response:
        try:
            return await responses.relay(upstream, "/v1/models")
        except GatewayError as error:
            return refusal(explain(error))

    @app.get("/health")
    async def health() -> Response:
        try:
            async with upstream.ask("/health") as response:
                await response.aread()
        except GatewayError:
            return refusal(GatewayError(503, "the upstream is not healthy"))
        return _json({"status": "ok", "upstream": engine.adapter.name})

    @app.get("/metrics")
    async def counters() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        routes = f"POST {_CHAT}, and GET /v1/models, /health and /metrics"
        return refusal(GatewayError(error.status_code, f"the gateway serves only {routes}"))

    return app


def _read(raw: bytes) -> dict[str, Any]:
    try:
        body = orjson.loads(raw)
    except ValueError as error:
        raise SpecError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict) or not isinstance(body.get("vllm_xargs") or {}, dict):
        raise SpecError("the body, and its vllm_xargs, must be a JSON object")
    return body


async def _pass_on(engine: Engine, body: dict[str, Any], raw: bytes) -> Response:
    metrics.REQUESTS.labels(Mode.OFF, TurnOutcome.UNREAD).inc()
    adapter, wants_ids = engine.adapter, body.get("return_token_ids") and not body.get("stream")
    if not wants_ids or (asked := adapter.ask_for_ids(body)) is None:
        return await responses.relay(adapter.upstream, _CHAT, raw)
    response = await responses.relay(adapter.upstream, _CHAT, orjson.dumps(asked))
    if response.status_code != 200:
        return response
    with expecting_shape(_CHAT):
        reply = orjson.loads(response.body)
        for choice in reply["choices"]:
            choice["token_ids"] = adapter.ids_in(choice)
    return _json(reply)


def _json(value: Any) -> Response:
    return Response(orjson.dumps(value), media_type="application/json")
