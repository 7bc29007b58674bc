"""What a turn holds at its engine from its first request to its last, so that its cache lasts.

vLLM and SGLang find any cached prefix by themselves. llama.cpp keeps a cache in each of a few
slots, and has two ways of doing so: `OwnCaches` and `SharedCache`. It knows no `cache_salt`, so a
turn computes its prompt again wherever it could otherwise find that of another salt.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any

from cachetools import LRUCache

from harmony_guard.gateway.traffic import WAITING
from harmony_guard.serving import log

CURE = "start llama-server with --parallel 4, which gives each slot a quarter of the context"

_WORTH_WAITING = 512
"""In tokens. A turn that could reuse fewer computes them again, if it can then start at once."""
_PATIENCE, _MOMENT = 1.5, 0.25
"""The seconds that a turn waits for the cache, and those that each of two last checks may take."""


class Lease:
    async def next_request(self) -> dict[str, Any]:
        """Wait until the turn may send one. Returns more fields for its body."""
        return {}

    def note_begun(self) -> None:
        """The engine has sent the first event for that request."""


class Salts:
    """Those that the engine has seen. To have none counts as one."""

    def __init__(self) -> None:
        self._seen: list[object] = []
        self.stay_in_slots = True
        """False once a request of one among several has gone to a slot of the engine's choice."""

    def add(self, salt: object) -> None:
        if not self.are_mixed and (salt or None) not in self._seen:
            self._seen.append(salt or None)

    @property
    def are_mixed(self) -> bool:
        return len(self._seen) > 1


class OwnCaches:
    """Slots that keep their caches whatever the others do. A turn has one to itself."""

    def __init__(self, slots: int, salts: Salts) -> None:
        self._room, self._salts = asyncio.Semaphore(slots), salts
        self._free: dict[int, dict[str | None, Sequence[int]]] = {n: {} for n in range(slots)}
        """The last prompt of each under its salt, if it is known. From the least recently used."""

    @asynccontextmanager
    async def lease(self, prompt: Sequence[int], salt: str | None = None) -> AsyncIterator[Lease]:
        def worth(number: int) -> int:
            held = self._free[number]
            return _worth(held.get(salt, ()), prompt) if salt in held or not held else -1

        with WAITING.track_inprogress():
            await self._room.acquire()
        number = max(self._free, key=worth)
        slot = _Slot(number, salt in self._free.pop(number) and self._salts.stay_in_slots)
        try:
            yield slot
        finally:
            self._free[number] = {salt: prompt} if slot.is_ours else {}
            self._room.release()


def _worth(cached: Sequence[int], prompt: Sequence[int]) -> int:
    """The tokens that `prompt` would reuse, unless it would throw away more than that."""
    common = sum(takewhile(bool, map(eq, cached, prompt)))
    return common if 2 * common >= len(cached) else -1


class _Slot(Lease):
    def __init__(self, number: int, is_ours: bool) -> None:
        self._number, self.is_ours = number, is_ours

    async def next_request(self) -> dict[str, Any]:
        # The server queues it behind the dropped stream, and looks in no other slot.
        return {"id_slot": self._number, "cache_prompt": self.is_ours}

    def note_begun(self) -> None:
        self.is_ours = True


class SharedCache:
    """llama.cpp's default: one cache for all slots, which is safe to go back in only when alone.

    Each request moves the caches of idle slots out to host memory. Busy slots overwrite the keys
    that have just left each other's sliding window. To get either back needs the whole window
    cache, so beside a busy slot the server computes the prompt again, or aborts.

    So a request uses the cache only if no other turn runs. A turn that begins as a recent one did
    waits a little for that. Nobody waits for one that waits.

    The server searches all that it has cached. So among several salts, only a redraw reuses any.

    Args:
        until_busy: returns once at most so many slots are, or False if that cannot be had.
        park: has the server move every idle slot's cache to host memory.
    """

    def __init__(
        self,
        slots: int,
        context: int,
        salts: Salts,
        until_busy: Callable[[int], Awaitable[bool]],
        park: Callable[[], Awaitable[None]],
    ) -> None:
        self._slots, self._context, self._salts = slots, context, salts
        self._until_busy, self._park = until_busy, park
        self._beginnings: LRUCache[tuple[int, ...], None] = LRUCache(64)
        self._running: set[_Share] = set()
        self._last_sender: _Share | None = None
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def lease(self, prompt: Sequence[int], salt: str | None = None) -> AsyncIterator[Lease]:
        is_known = (beginning := tuple(prompt[:_WORTH_WAITING])) in self._beginnings
        self._beginnings[beginning] = None
        # Before a salt's first turn, the server may hold prompts from before our time.
        is_fresh, began = bool(salt) and not is_known, time.monotonic()
        share = _Share(self, len(prompt) + self._context // 16, is_fresh, _PATIENCE)
        if self._salts.are_mixed:
            log.warn("cache_salt", f"among several salts, each turn computes its prompt: {CURE}")
        elif is_known and len(prompt) > _WORTH_WAITING:
            await share.bear(self._until(lambda: not self._running))
            share.patience -= time.monotonic() - began
        await self._until(lambda: not self._running or self._has_room(share))
        self._running.add(share)
        try:
            yield share
        finally:
            self._running.remove(share)
            self.notify()

    async def may_reuse(self, share: "_Share") -> bool:
        """Returns once its next request may be sent."""
        await share.bear(self._until(lambda: not any(each.is_loading for each in self._running)))
        others = len(self._running) - 1
        is_safe = not others
        if is_safe or share.has_begun:
            # A dropped stream holds its slot, and its part of the context, for a token or two.
            is_safe &= await share.bear(self._until_busy(others))
        if not share.has_begun:
            is_safe &= not (share.is_fresh or self._salts.are_mixed)
        elif is_safe and self._last_sender is not share:
            await self._park()  # Its cache may be in host memory, which is the last place searched.
        self._last_sender = share
        return is_safe and len(self._running) == 1

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _has_room(self, share: "_Share") -> bool:
        """Past the context, which the slots share too, the server would fail every turn."""
        size = sum(each.size for each in (share, *self._running))
        return len(self._running) < self._slots and size <= self._context

    async def _until(self, holds: Callable[[], bool]) -> bool:
        with WAITING.track_inprogress():
            while not holds():
                await self._changed.wait()
        return True


@dataclass(eq=False)
class _Share(Lease):
    cache: SharedCache
    size: int
    """Its prompt, and some output."""
    is_fresh: bool
    patience: float
    has_begun = False
    is_loading = False
    """Its request may use the cache, and nothing may overtake that."""

    async def next_request(self) -> dict[str, Any]:
        self.is_loading, self.has_begun = await self.cache.may_reuse(self), True
        return {"cache_prompt": self.is_loading}

    def note_begun(self) -> None:
        self.is_loading = False
        self.cache.notify()

    async def bear(self, wait: Awaitable[bool]) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(max(self.patience, _MOMENT)):
                return await wait
        self.patience = 0
        return False
