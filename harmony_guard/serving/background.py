"""Slow work on a thread, beside a scheduler or an event loop that must not wait for it.

Each time that the host's thread gives up the GIL, a busy thread keeps it for a whole switch
interval, which is 5 ms. A step does so dozens of times. So the interval is shortened, for the whole
process, for as long as any such work runs. docs/benchmarks.md has what that gains.
"""

import asyncio
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from harmony_guard import cancellation

QUICK_BYTES = 16_384
"""A body of this size renders in a few milliseconds."""

_T = TypeVar("_T")
_INTERVAL = 0.0002


class Background:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(thread_name_prefix="harmony-guard")
        self._compilers = ThreadPoolExecutor(thread_name_prefix="harmony-guard-compile")
        """A compile can take seconds, so no other work queues behind one."""
        self._lock = threading.Lock()
        self._pending = 0
        self._usual_interval = 0.0

    def submit(self, work: Callable[[], _T], compiles: bool = False) -> Future[_T]:
        with self._lock:
            if not self._pending:
                self._usual_interval = sys.getswitchinterval()
                sys.setswitchinterval(_INTERVAL)
            self._pending += 1
        future = (self._compilers if compiles else self._threads).submit(work)
        future.add_done_callback(self._end)
        return future

    def _end(self, _: object) -> None:
        with self._lock:
            self._pending -= 1
            if not self._pending:
                sys.setswitchinterval(self._usual_interval)


submit = Background().submit


async def run(work: Callable[[], _T], compiles: bool = False) -> _T:
    """If the caller is cancelled, the work ends at its next `cancellation.check`."""
    unwanted = threading.Event()
    try:
        return await asyncio.wrap_future(submit(cancellation.until(unwanted, work), compiles))
    finally:
        unwanted.set()


async def run_for_body(size: int, work: Callable[[], _T]) -> _T:
    """For work that grows with a request of `size` bytes. A small one is not worth a thread."""
    return work() if size < QUICK_BYTES else await run(work)
