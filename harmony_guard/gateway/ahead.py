"""Reading an asynchronous iterator ahead of its consumer."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TypeVar

_T = TypeVar("_T")


async def read_ahead(items: AsyncIterator[_T], most: int = 0) -> AsyncGenerator[list[_T], None]:
    """All that has come since the last yield, up to `most` if that is set. Errors come in turn."""
    queue: asyncio.Queue[list[_T]] = asyncio.Queue(most)

    async def read() -> Exception | None:
        failure = None
        try:
            async for item in items:
                await queue.put([item])
        except Exception as error:
            failure = error
        await queue.put([])
        return failure

    reader = asyncio.create_task(read())
    try:
        is_over = False
        while not is_over:
            found = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
            is_over = not found[-1]
            if batch := [item for each in found for item in each]:
                yield batch
        if failure := await reader:
            raise failure
    finally:
        reader.cancel()
        await asyncio.wait((reader,))
