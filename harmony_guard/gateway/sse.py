"""Server-sent events with one line of JSON each."""

import re
from collections.abc import AsyncGenerator, AsyncIterator

MEDIA_TYPE = "text/event-stream"
DONE = b"data: [DONE]\n\n"

_ENDING = re.compile(
    rb'^data: ?(\[DONE]|\{\s*"error")'
    rb'|"type": ?"(message_stop|error|response\.(completed|incomplete|failed))"',
    re.MULTILINE,
)


async def whole_lines(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """An unfinished last line is dropped."""
    pending = b""
    async for chunk in chunks:
        lines, end, pending = (pending + chunk).rpartition(b"\n")
        if end:
            yield lines + end


def data_in(lines: bytes) -> list[bytes]:
    """The JSON of each event, unread."""
    found = (line[5:].strip() for line in lines.split(b"\n") if line.startswith(b"data:"))
    return [data for data in found if data not in (b"", b"[DONE]")]


def has_ending(lines: bytes) -> bool:
    """Whether the stream ends in these lines, with its API's last event or with an error."""
    return bool(_ENDING.search(lines))
