"""One trial's request to the server, sent again for as long as its reply is lost."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import httpx

from harmony_guard.ab.outcome import Outcome
from harmony_guard.ab.wire import Received
from harmony_guard.connection import Connection, NoReplyError
from harmony_guard.streams import event_data, json_values

BACKOFF_SECONDS = (0.5, 2.0, 6.0)
"""The wait before each retry."""

_TRY_AGAIN = (408, 429, 502, 503, 504)


async def generate(
    attempt: Callable[[], Awaitable[Received]], is_up: Callable[[], Awaitable[bool]]
) -> Received:
    """Send a request until a whole reply comes, be it an error, or the retries run out.

    An error is the request's own only if the server still answers others.
    """
    always_cut = True
    for retries, wait in enumerate((0, *BACKOFF_SECONDS)):
        await asyncio.sleep(wait)
        reply = await attempt()
        if reply.outcome.status is not None and not await is_up():
            reply = Received(Outcome(error=f"HTTP {reply.outcome.status}: {reply.outcome.error}"))
        reply.always_cut = always_cut = always_cut and reply.always_cut
        reply.outcome.retries = retries
        if not reply.outcome.undelivered:
            break
    return reply


async def send_once(
    server: Connection, http: httpx.AsyncClient, path: str, body: dict[str, Any]
) -> Received:
    reply, start = Received(), time.perf_counter()
    try:
        async with server.stream(http, path, body) as response:
            await _read(server, response, reply, start)
    except NoReplyError as error:
        cut = reply.started and not reply.finished and not isinstance(error.__cause__, TimeoutError)
        return Received(Outcome(error=str(error)), always_cut=cut)
    return reply


async def _read(
    server: Connection, response: httpx.Response, reply: Received, start: float
) -> None:
    status = response.status_code
    if not response.is_success:
        await response.aread()
        message = server.error_message(response)
        if status in _TRY_AGAIN:
            raise NoReplyError(f"HTTP {status}: {message}".removesuffix(": "))
        reply.outcome = Outcome(error=message, status=status)
        return
    is_stream = "text/event-stream" in response.headers.get("Content-Type", "")
    async for value in _values(response, is_stream):
        try:
            reply.feed(value)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise NoReplyError("the reply is not JSON in the API's shape") from None
        if is_stream and reply.started and reply.outcome.first_token_seconds is None:
            reply.outcome.first_token_seconds = round(time.perf_counter() - start, 5)
    if not reply.finished:
        raise NoReplyError("the reply stopped before its end")
    if reply.outcome.finish_reason in ("abort", "error") and reply.outcome.error is None:
        raise NoReplyError("the server aborted the request")
    if (error := reply.outcome.error) is not None:
        reply.outcome = Outcome(error=server.redact(error), status=status)
    reply.outcome.seconds = round(time.perf_counter() - start, 5)


async def _values(response: httpx.Response, is_stream: bool) -> AsyncIterator[Any]:
    if is_stream:
        pending = ""
        async for text in response.aiter_text():
            # Not `aiter_lines`, which also splits at U+2028 and its kin. A model may write those.
            *lines, pending = (pending + text).split("\n")
            for line in lines:
                for _, value in json_values(event_data(line)):
                    yield value
    else:
        await response.aread()
        for _, value in json_values(response.text):
            yield value
