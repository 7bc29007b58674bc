"""Server-sent events, as OpenAI's API uses them: one line of JSON each."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import orjson

from harmony_guard.streams import event_data

MEDIA_TYPE = "text/event-stream"
DONE = b"data: [DONE]\n\n"

_READ_AHEAD = 256
_ENDING = re.compile(rb'^data: ?(\[DONE]|\{\s*"error")', re.MULTILINE)


def write(value: Any) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(value)


async def whole_lines(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """All the lines that have come since the last yield. An unfinished last line is dropped.

    A task reads ahead, so a gateway that falls behind handles many tokens for the price of one.
    """
    queue: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(_READ_AHEAD)

    async def read_ahead() -> None:
        try:
            async for chunk in chunks:
                await queue.put(chunk)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    reader, pending = asyncio.create_task(read_ahead()), b""
    try:
        item: bytes | Exception | None = b""
        while isinstance(item, bytes):
            items = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
            item = items[-1]
            pending += b"".join(each for each in items if isinstance(each, bytes))
            lines, end, pending = pending.rpartition(b"\n")
            if end:
                yield lines + end
        if item:
            raise item
    finally:
        reader.cancel()
        await asyncio.wait((reader,))


def read(lines: bytes) -> list[Any]:
    """Raises ValueError for data that is not JSON."""
    found = (event_data(line.decode()) for line in lines.splitlines())
    return [orjson.loads(data) for data in found if data]


def has_ending(lines: bytes) -> bool:
    """Whether the stream ends in these lines, with `[DONE]` or with an error."""
    return bool(_ENDING.search(lines))
