"""Server-sent events, as OpenAI's API uses them: one line of JSON each."""

import re
from collections.abc import AsyncIterator
from typing import Any

import orjson

MEDIA_TYPE = "text/event-stream"
DONE = b"data: [DONE]\n\n"

_ENDING = re.compile(rb'^data: ?(\[DONE]|\{\s*"error")', re.MULTILINE)


def write(value: Any) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(value)


async def whole_lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """The same bytes, cut only after a line. An unfinished last line is dropped."""
    pending = b""
    async for chunk in chunks:
        lines, end, pending = (pending + chunk).rpartition(b"\n")
        if end:
            yield lines + end


def read(lines: bytes) -> list[Any]:
    """Raises ValueError for data that is not JSON."""
    fields = (line[5:] for line in lines.splitlines() if line.startswith(b"data:"))
    return [orjson.loads(data) for data in fields if data.strip() != b"[DONE]"]


def has_ending(lines: bytes) -> bool:
    """Whether the stream ends in these lines, with `[DONE]` or with an error."""
    return bool(_ENDING.search(lines))
