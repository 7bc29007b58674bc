"""Reading a stream ahead, so that a gateway that falls behind handles many tokens at a time."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

MAX_CHUNKS = 256


async def read_ahead(
    chunks: AsyncGenerator[bytes, None], most: int = MAX_CHUNKS, patience: float | None = None
) -> AsyncGenerator[bytes, None]:
    """All that has come since the last yield, or no bytes after a pause of `patience` seconds.

    Up to `most` chunks may wait, or any number if that is 0. Errors come in turn.
    """
    queue: asyncio.Queue[bytes | None] = asyncio.Queue(most)

    async def read() -> Exception | None:
        failure = None
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    await queue.put(chunk)
        except Exception as error:
            failure = error
        await queue.put(None)
        return failure

    reader = asyncio.create_task(read())
    try:
        found: list[bytes | None] = []
        while None not in found:
            found = []
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    found = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
            if found != [None]:
                yield b"".join(filter(None, found))
        if failure := await reader:
            raise failure
    finally:
        reader.cancel()
        await asyncio.wait((reader,))
