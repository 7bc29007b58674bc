"""Replies that are sent as the engine writes them, and that say so if it breaks off."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from harmony_guard.apis.reply import Update, Writer
from harmony_guard.gateway import sse, traffic
from harmony_guard.gateway.ahead import MAX_CHUNKS, read_ahead
from harmony_guard.gateway.errors import explain
from harmony_guard.gateway.upstream import Upstream, failure

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_KEEP_ALIVE, _QUIET_SECONDS = b": keep-alive\n\n", 1.5


async def stream(steps: AsyncGenerator[Update, None], writer: Writer) -> Response:
    async def events() -> AsyncGenerator[bytes, None]:
        async with aclosing(steps):
            async for step in steps:
                if written := writer.write(step):
                    yield writer.frame(written)
        if not writer.names_events:
            yield sse.DONE

    # The turn runs at the engine's pace, so a client that stops reading holds no lease.
    return await _EventStream(events(), writer, most_ahead=0).begun()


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
        async with opened:
            async for lines in sse.whole_lines(response.aiter_bytes()):
                exchange.note_token()
                is_over |= sse.has_ending(lines)
                yield lines
        if not is_over:
            raise failure("broke off inside a turn")

    return await _EventStream(events(), writer, MAX_CHUNKS).begun()


class _EventStream(StreamingResponse):
    def __init__(
        self, events: AsyncGenerator[bytes, None], writer: Writer, most_ahead: int
    ) -> None:
        self._chunks, self._last = read_ahead(events, most_ahead, _QUIET_SECONDS), b""
        super().__init__(self._body(writer), headers=_HEADERS, media_type=sse.MEDIA_TYPE)

    async def begun(self) -> Response:
        """The status waits for the first event, so that an early failure is an HTTP error."""
        while not self._last:
            self._last = await anext(self._chunks)
        return self

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks):
            await self.stream_response(send)  # `AuthAndLimits` watches for a client that leaves.

    async def _body(self, writer: Writer) -> AsyncIterator[bytes]:
        yield self._last
        try:
            async for chunk in self._chunks:
                if chunk or self._last.endswith(b"\n\n"):  # A comment must not split an event.
                    self._last = chunk or _KEEP_ALIVE
                    yield self._last
        except Exception as error:
            yield b"\n" + _failure(error, writer)


def _failure(error: Exception, writer: Writer) -> bytes:
    told = explain(error)
    traffic.CURRENT.get().status = told.status
    return writer.frame(writer.fail(told))
