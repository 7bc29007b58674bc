"""The routes."""

import asyncio
import json
from collections.abc import AsyncIterator, Collection
from contextlib import aclosing, asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from harmony_guard.apis.body import dump, load
from harmony_guard.apis.reply import Head
from harmony_guard.apis.routes import CHAT, COUNT_TOKENS, RESPONSES, Api, api_at
from harmony_guard.gateway import streaming
from harmony_guard.gateway.admission import AuthAndLimits, refusal
from harmony_guard.gateway.errors import GatewayError, waiting_for_slot
from harmony_guard.gateway.planning import count_tokens, prepare
from harmony_guard.gateway.shared_cache import CURE
from harmony_guard.gateway.startup import SHARED_CACHE, Engine
from harmony_guard.gateway.traffic import CURRENT, HEADER, POSTED, Traffic
from harmony_guard.gateway.turns import run_turns
from harmony_guard.gateway.upstream import Upstream, expecting_shape
from harmony_guard.protocol.errors import ContextError, SpecError
from harmony_guard.serving import background, metrics
from harmony_guard.serving.capture_writer import Capture
from harmony_guard.serving.metrics import TurnOutcome
from harmony_guard.serving.settings import GuardSettings, Mode, with_mode_flag


def create_app(
    upstream: Upstream,
    connecting: "asyncio.Future[Engine]",
    defaults: GuardSettings,
    key: str = "",
    capture: Capture | None = None,
    origins: Collection[str] = (),
) -> FastAPI:
    """`key` is what clients must send, if it is not empty. Web pages must be of `origins`."""

    def connected() -> Engine:
        if not connecting.done() or connecting.exception():
            raise GatewayError(503, "waiting for the upstream to start")
        return connecting.result()

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with upstream:
            yield
        if capture:  # uvicorn goes on to die of the signal, and so waits for no thread.
            await asyncio.to_thread(capture.close)

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.add_middleware(AuthAndLimits, key=key, origins=origins)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=(HEADER,),
            allow_private_network=True,
        )
    app.add_middleware(Traffic)

    async def generate(request: Request) -> Response:
        path, raw, settings = request.scope["path"], await request.body(), defaults
        api, body, engine = api_at(path) or CHAT, {}, connected()
        try:
            body = await background.run_for_body(len(raw), lambda: load(raw))
            settings = defaults.for_request(with_mode_flag(body.get("vllm_xargs"), body))
            if settings.mode is Mode.OFF:
                return await _pass_on(engine, api, path, body, raw)
            if path == COUNT_TOKENS:
                count = await count_tokens(api, body, len(raw), settings, engine.adapter.context)
                return _json({"input_tokens": count})
            recorder = capture.recorder(path, raw) if capture else None
            job = await prepare(api, body, len(raw), settings, engine, recorder)
            writer = api.writer(job.head)
            writer.id = writer.id_prefix + CURRENT.get().id
            steps = run_turns(job, engine.adapter, writer.id)
            if job.options.stream:
                return await streaming.stream(steps, writer)
            async with aclosing(steps):
                return _json(writer.reply([step async for step in steps]))
        except Exception as error:
            if isinstance(error, SpecError):
                metrics.REQUESTS.labels(settings.mode, TurnOutcome.REJECTED).inc()
            if isinstance(error, ContextError) and api is RESPONSES and body.get("stream"):
                # Codex compacts its history only if a stream tells it so.
                return streaming.failed_stream(error, api.writer(Head(engine.adapter.model, ())))
            return refusal(request, error)

    for path in POSTED:
        app.post(path)(generate)

    @app.get("/v1/models")
    async def models() -> Response:
        connected()
        return await streaming.relay(upstream, "/v1/models", CHAT.writer(Head("", ())))

    @app.get("/health")
    async def health() -> Response:
        adapter = connected().adapter
        try:
            async with upstream.ask("/health") as response:
                await response.aread()
        except GatewayError:
            raise GatewayError(503, "the upstream is not healthy") from None
        advice = {"warning": SHARED_CACHE, "fix": CURE} if adapter.shares_cache else {}
        return _json({"status": "ok", "upstream": adapter.name, **advice})

    @app.get("/metrics")
    async def counters() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(GatewayError)
    async def refuse(request: Request, error: GatewayError) -> Response:
        return refusal(request, error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        routes = f"POST {', '.join(POSTED)}, and GET /v1/models, /health and /metrics"
        return refusal(
            request, GatewayError(error.status_code, f"the gateway serves only {routes}")
        )

    return app


async def _pass_on(
    engine: Engine, api: Api, path: str, body: dict[str, Any], raw: bytes
) -> Response:
    adapter, writer = engine.adapter, api.writer(Head(engine.adapter.model, ()))
    if path != COUNT_TOKENS:
        async with waiting_for_slot(adapter.upstream.timeout):
            more = await adapter.admit(path, body.get("cache_salt"), CURRENT.get().held)
        if more:
            raw = dump(body := {**body, **more})
        metrics.REQUESTS.labels(Mode.OFF, TurnOutcome.UNREAD).inc()
    wants_ids = api is CHAT and body.get("return_token_ids") and not body.get("stream")
    if not wants_ids or (asked := adapter.ask_for_ids(body)) is None:
        return await streaming.relay(adapter.upstream, path, writer, raw)
    response = await streaming.relay(adapter.upstream, path, writer, dump(asked))
    if response.status_code != 200:
        return response
    with expecting_shape(path):
        reply = json.loads(bytes(response.body))
        for choice in reply["choices"]:
            choice["token_ids"] = adapter.ids_in(choice)
    return _json(reply)


def _json(value: Any) -> Response:
    return Response(dump(value), media_type="application/json")
