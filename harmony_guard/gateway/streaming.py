"""Replies that are sent as the engine writes them, and that say so if it breaks off."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing

from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from harmony_guard.apis.reply import Update, Writer
from harmony_guard.gateway import sse, traffic
from harmony_guard.gateway.ahead import read_ahead
from harmony_guard.gateway.errors import explain
from harmony_guard.gateway.upstream import Upstream, failure

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_KEEP_ALIVE, _QUIET_SECONDS = b": keep-alive\n\n", 1.5


async def stream(steps: AsyncGenerator[Update, None], writer: Writer) -> Response:
    async def events() -> AsyncGenerator[bytes, None]:
        # The turn runs at the engine's pace, so a client that stops reading holds no lease.
        async with aclosing(steps), aclosing(read_ahead(steps)) as batches:
            async for batch in batches:
                if written := [event for step in batch for event in writer.write(step)]:
                    yield writer.frame(written)
        if not writer.names_events:
            yield sse.DONE

    return await _EventStream.start(events(), writer)


def failed_stream(error: Exception, writer: Writer) -> Response:
    return Response(_failure(error, writer), headers=_HEADERS, media_type=sse.MEDIA_TYPE)


async def relay(
    upstream: Upstream, path: str, writer: Writer, body: bytes | None = None
) -> Response:
    """The engine's own reply to these very bytes. `writer` is only to tell of a failure."""
    exchange = traffic.CURRENT.get()
    named = {traffic.HEADER: exchange.id}
    async with AsyncExitStack() as stack:
        response = await stack.enter_async_context(upstream.relay(path, body, named))
        kind = response.headers.get("Content-Type", "")
        if not (response.is_success and kind.startswith(sse.MEDIA_TYPE)):
            await response.aread()
            text = response.content if response.is_success else upstream.mask_secrets(response.text)
            return Response(text, response.status_code, media_type=kind or None)
        opened = stack.pop_all()

    async def events() -> AsyncGenerator[bytes, None]:
        is_over = False
        async with opened, aclosing(sse.whole_lines(response.aiter_bytes())) as batches:
            async for lines in batches:
                exchange.note_token()
                is_over |= sse.has_ending(lines)
                yield lines
        if not is_over:
            raise failure("broke off inside a turn")

    return await _EventStream.start(events(), writer)


class _EventStream(StreamingResponse):
    def __init__(self, first: bytes, rest: AsyncGenerator[bytes, None], writer: Writer) -> None:
        events = _or_error(first, rest, writer)
        super().__init__(events, headers=_HEADERS, media_type=sse.MEDIA_TYPE)
        self._rest = rest

    @classmethod
    async def start(cls, events: AsyncGenerator[bytes, None], writer: Writer) -> Response:
        """The status waits for the first event, so that an early failure is an HTTP error."""
        return cls(await anext(events), events, writer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_quiet = is_between_events = False

        async def watched(message: Message) -> None:
            nonlocal is_quiet, is_between_events
            is_quiet, is_between_events = False, message.get("body", b"").endswith(b"\n\n")
            await send(message)

        async def keep_alive() -> None:
            nonlocal is_quiet
            while True:
                if is_quiet and is_between_events:
                    await send(
                        {"type": "http.response.body", "body": _KEEP_ALIVE, "more_body": True}
                    )
                is_quiet = True
                await asyncio.sleep(_QUIET_SECONDS)

        beside = asyncio.create_task(keep_alive())
        try:
            await self.stream_response(watched)  # `AuthAndLimits` watches for a client that leaves.
        finally:
            beside.cancel()
            await self._rest.aclose()


async def _or_error(
    first: bytes, rest: AsyncIterator[bytes], writer: Writer
) -> AsyncIterator[bytes]:
    yield first
    try:
        async for event in rest:
            yield event
    except Exception as error:
        yield b"\n" + _failure(error, writer)


def _failure(error: Exception, writer: Writer) -> bytes:
    told = explain(error)
    traffic.CURRENT.get().status = told.status
    return writer.frame(writer.fail(told))
