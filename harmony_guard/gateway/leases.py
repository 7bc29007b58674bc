"""What a turn holds at its engine from its first request to its last, so that its cache lasts.

vLLM and SGLang find any cached prefix by themselves. llama.cpp keeps a cache in each of a few
slots, and has two ways of doing so: `OwnCaches` and `SharedCache`. It knows no `cache_salt`, so a
turn computes its prompt again wherever it could otherwise find that of another salt.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from itertools import takewhile
from operator import eq
from typing import Any

from cachetools import LRUCache

from harmony_guard.serving import log

_WORTH_WAITING = 512
"""In tokens. A turn that could reuse fewer computes them again, if it can then start at once."""


class Lease:
    async def next_request(self) -> dict[str, Any]:
        """Wait until the turn may send one. Returns more fields for its body."""
        return {}

    def note_streaming(self) -> None:
        """The engine is generating for that request, and will go on by itself."""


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

        async with self._room:
            number = max(self._free, key=worth)
            slot = _Slot(number, salt in self._free.pop(number) and self._salts.stay_in_slots)
            try:
                yield slot
            finally:
                self._free[number] = {salt: prompt} if slot.is_ours else {}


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

    def note_streaming(self) -> None:
        self.is_ours = True


class SharedCache:
    """llama.cpp's default: one cache for all slots, which is safe to go back in only when alone.

    Each request moves the caches of idle slots out to host memory. Busy slots overwrite the keys
    that have just left each other's sliding window. To get either back needs the whole window
    cache, so beside a busy slot the server computes the prompt again, or aborts.

    So turns stream side by side, but a request with much to reuse waits until none does, and no
    other starts meanwhile. That is each redraw, and a turn that begins as a recent one did.
    Such a turn takes over that one's cache, so it also waits until that one can redraw no more.

    The server searches all that it has cached. So among several salts, only a redraw reuses any.

    Args:
        until_idle: returns once no slot is busy, or False if that cannot be had.
        park: has the server move every idle slot's cache to host memory.
    """

    def __init__(
        self,
        slots: int,
        salts: Salts,
        until_idle: Callable[[], Awaitable[bool]],
        park: Callable[[], Awaitable[None]],
    ) -> None:
        self._salts, self._until_idle, self._park = salts, until_idle, park
        self._room = asyncio.Semaphore(slots)  # One that waited in the server could start any time.
        self._beginnings: LRUCache[tuple[int, ...], asyncio.Lock] = LRUCache(64)
        self._floor = asyncio.Lock()
        """Only its holder sends requests, until one of them streams."""
        self._holder: Lease | None = None
        self._last_sender: Lease | None = None
        self._streaming: set[Lease] = set()
        self._none_streams = asyncio.Event()
        self._none_streams.set()
        self._is_alone = False

    @asynccontextmanager
    async def lease(self, prompt: Sequence[int], salt: str | None = None) -> AsyncIterator[Lease]:
        beginning, is_long = tuple(prompt[:_WORTH_WAITING]), len(prompt) > _WORTH_WAITING
        is_known = beginning in self._beginnings
        if self._salts.are_mixed:
            cure = "start llama-server with --parallel 4 to keep a cache for each"
            log.warn("cache_salt", f"among several salts, each turn computes its prompt: {cure}")
        # Before a salt's first turn, the server may hold prompts from before this gateway's time.
        is_fresh = bool(salt) and not is_known
        share = _Share(self, is_long and is_known, lambda: is_fresh or self._salts.are_mixed)
        one_at_a_time = self._beginnings.setdefault(beginning, asyncio.Lock())
        async with one_at_a_time if is_long else nullcontext(), self._room:
            try:
                yield share
            finally:
                self.set_streaming(share, False)

    async def take_floor(self, share: Lease, must_be_alone: bool, is_redraw: bool) -> bool:
        """Returns whether its request may use the cache."""
        if self._holder is not share:
            self.set_streaming(share, False)
            await self._floor.acquire()
            self._holder, self._is_alone = share, not self._streaming
            if must_be_alone:
                await self._none_streams.wait()
                self._is_alone = await self._until_idle()
            if is_redraw and self._is_alone and self._last_sender is not share:
                # Its cache may be in host memory, which is searched only if no slot is similar.
                await self._park()
            self._last_sender = share
        return self._is_alone

    def set_streaming(self, share: Lease, is_streaming: bool) -> None:
        (self._streaming.add if is_streaming else self._streaming.discard)(share)
        (self._none_streams.clear if self._streaming else self._none_streams.set)()
        if self._holder is share:
            self._holder = None
            self._floor.release()


class _Share(Lease):
    def __init__(
        self, cache: SharedCache, has_much_to_reuse: bool, may_meet_others: Callable[[], bool]
    ) -> None:
        self._cache, self._must_be_alone, self._has_begun = cache, has_much_to_reuse, False
        self._may_meet_others = may_meet_others

    async def next_request(self) -> dict[str, Any]:
        may_reuse = await self._cache.take_floor(self, self._must_be_alone, self._has_begun)
        may_reuse &= self._has_begun or not self._may_meet_others()
        self._must_be_alone = self._has_begun = True
        return {"cache_prompt": may_reuse}

    def note_streaming(self) -> None:
        self._cache.set_streaming(self, True)
