"""llama.cpp's default: one cache for all slots, which is safe to go back in only when alone.

Each request moves the caches of idle slots out to host memory. Busy slots overwrite the keys
that have just left each other's sliding window. To get either back needs the whole window
cache, so beside a busy slot the server computes the prompt again, or aborts.

So a request uses the cache only if no other turn runs. A turn that begins as a recent one did
waits a little for that. Nobody waits for one that waits.

The server searches all that it has cached. So among several salts, only a redraw that follows its
own turn's last request reuses any.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from harmony_guard.gateway.leases import Lease, Salts
from harmony_guard.gateway.traffic import WAITING
from harmony_guard.serving import log

CURE = "start llama-server with --parallel 4, which gives each slot a quarter of the context"

_WORTH_WAITING = 512
"""In tokens. A turn that could reuse fewer computes them again, if it can then start at once."""
_PATIENCE = 1.95
"""The seconds that a turn waits for other turns' caches, over all its requests."""


class SharedCache:
    """Says when a turn may start, and which of its requests may use the cache.

    Args:
        until_busy: returns once at most so many slots are busy, or False if that cannot be had.
        park: has the server move every idle slot's cache to host memory.
    """

    def __init__(
        self,
        slots: int,
        context: int,
        salts: Salts,
        until_busy: Callable[[Callable[[], int]], Awaitable[bool]],
        park: Callable[[], Awaitable[None]],
    ) -> None:
        self._slots, self._context, self._salts = slots, context, salts
        self._until_busy, self._park = until_busy, park
        self._beginnings: LRUCache[tuple[int, ...], None] = LRUCache(64)
        self._running: set[_Share] = set()
        self._queued: list[_Share] = []
        self._last_sender: _Share | None = None
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def lease(self, prompt: Sequence[int], salt: str | None = None) -> AsyncIterator[Lease]:
        is_known = (beginning := tuple(prompt[:_WORTH_WAITING])) in self._beginnings
        self._beginnings[beginning] = None
        # Before a salt's first turn, the server may hold prompts from before our time.
        is_fresh = bool(salt) and not is_known
        share = _Share(self, beginning, len(prompt) + self._context // 32, is_fresh, _PATIENCE)
        if self._salts.are_mixed:
            log.warn("cache_salt", f"among several salts, each turn computes its prompt: {CURE}")
        elif is_known and len(prompt) > _WORTH_WAITING:
            await share.bear(self._until(lambda: not self._running), 0.8)
            share.has_much_cached = True
        try:
            await self.queue(share)
            yield share
        finally:
            (self._running if share in self._running else self._queued).remove(share)
            self.notify()

    async def queue(self, share: "_Share") -> None:
        self._running.discard(share)
        self._queued.append(share)
        self.notify()
        await self._until(lambda: self._may_start(share))
        self._queued.remove(share)
        self._running.add(share)

    async def may_reuse(self, share: "_Share") -> bool:
        """Returns once its next request may be sent."""
        await share.bear(self._until(lambda: not any(each.is_loading for each in self._running)))
        is_safe = share.has_begun or not (share.is_fresh or self._salts.are_mixed)
        if share.has_begun or (is_safe and len(self._running) == 1):
            # A dropped stream holds its slot, and its part of the context, for a token or two.
            left = share.patience
            is_safe = left > 0 and await share.bear(
                self._until_busy(lambda: len(self._running) - 1)
            )
            if is_safe and share.has_begun:
                share.patience = left  # The stream was its own.
        last = self._last_sender or share
        is_safe &= len(self._running) == 1 and (last is share or not self._salts.are_mixed)
        follows_another = share.has_much_cached and last.beginning != share.beginning
        if is_safe and last is not share and (share.has_begun or follows_another):
            await self._park()  # Its cache may be in host memory, which is the last place searched.
        self._last_sender = share
        return is_safe and len(self._running) == 1

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _may_start(self, share: "_Share") -> bool:
        """It may overtake a larger turn only for as long as older turns keep that one out."""
        return self._fits(share, self._running) and not any(
            self._fits(ahead, [each for each in self._running if each.since < ahead.since])
            for ahead in self._queued[: self._queued.index(share)]
        )

    def _fits(self, share: "_Share", beside: Collection["_Share"]) -> bool:
        """Past the context, which the slots share too, the server would fail every turn."""
        size = sum(each.size for each in (share, *beside))
        return not beside or (len(beside) < self._slots and size <= self._context)

    async def _until(self, holds: Callable[[], bool]) -> bool:
        with WAITING.track_inprogress():
            while not holds():
                await self._changed.wait()
        return True


@dataclass(eq=False)
class _Share(Lease):
    cache: SharedCache
    beginning: tuple[int, ...]
    size: float
    """Its prompt, and some output."""
    is_fresh: bool
    patience: float
    since: float = field(default_factory=time.monotonic)
    has_much_cached = has_begun = False
    is_loading = False
    """Its request may use the cache, and nothing may overtake that."""

    async def next_request(self) -> dict[str, Any]:
        self.is_loading, self.has_begun = await self.cache.may_reuse(self), True
        self.recomputes = not self.is_loading
        return {"cache_prompt": self.is_loading}

    async def recovers(self, error: Exception) -> bool:
        """Turns that outgrow the context together fail. Such a one goes on alone."""
        if "Context size has been exceeded" not in str(error) or self.size == math.inf:
            return False
        self.size, self.is_loading, self.has_begun = math.inf, False, False  # Its cache is gone.
        await self.cache.queue(self)
        return True

    def note_begun(self) -> None:
        self.is_loading = False
        self.cache.notify()

    async def bear(self, wait: Awaitable[bool], part: float = 1) -> bool:
        """Spend up to that part of its patience."""
        began = time.monotonic()
        try:
            async with asyncio.timeout(self.patience * part):
                return await wait
        except TimeoutError:
            return False
        finally:
            self.patience -= time.monotonic() - began
