"""Replies that are sent as the engine writes them, and that say so if it breaks off."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from harmony_guard.gateway import sse
from harmony_guard.gateway.errors import explain
from harmony_guard.gateway.upstream import Upstream, failure

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def stream(chunks: AsyncGenerator[Any, None]) -> Response:
    async def events() -> AsyncGenerator[bytes, None]:
        async with aclosing(chunks):
            async for chunk in chunks:
                yield sse.write(chunk)
        yield sse.DONE

    return await _EventStream.start(events())


async def relay(upstream: Upstream, path: str, body: bytes | None = None) -> Response:
    """The engine's own reply to these very bytes."""
    async with AsyncExitStack() as stack:
        response = await stack.enter_async_context(upstream.relay(path, body))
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
                is_over |= sse.has_ending(lines)
                yield lines
        if not is_over:
            raise failure("broke off inside a turn")

    return await _EventStream.start(events())


class _EventStream(StreamingResponse):
    def __init__(self, first: bytes, rest: AsyncGenerator[bytes, None]) -> None:
        super().__init__(_or_error(first, rest), headers=_HEADERS, media_type=sse.MEDIA_TYPE)
        self._rest = rest

    @classmethod
    async def start(cls, events: AsyncGenerator[bytes, None]) -> Response:
        """The status waits for the first event, so that an early failure is an HTTP error."""
        return cls(await anext(events), events)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):  # The door watches for a client that leaves.
            await self.stream_response(send)


async def _or_error(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    try:
        async for event in rest:
            yield event
    except Exception as error:
        yield b"\n" + sse.write(explain(error).to_json())
