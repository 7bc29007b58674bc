"""What a turn holds at its engine from its first request to its last, so that its cache lasts.

vLLM and SGLang find any cached prefix by themselves. llama.cpp keeps a cache in each of a few
slots, and has two ways of doing so: `OwnCaches` and `shared_cache`. It knows no `cache_salt`, so a
turn computes its prompt again wherever it could otherwise find that of another salt.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from typing import Any

from harmony_guard.gateway.traffic import WAITING


class Lease:
    recomputes = False
    """Its last request had to compute the whole prompt, and the next is likely to."""

    async def next_request(self) -> dict[str, Any]:
        """Wait until the turn may send one. Returns more fields for its body."""
        return {}

    def note_begun(self) -> None:
        """The engine has sent the first event for that request."""

    async def recovers(self, error: Exception) -> bool:
        """Whether the turn may send a failed request again, once this has returned."""
        return False


class Salts:
    """Those that the engine has seen. To have none counts as one."""

    def __init__(self) -> None:
        self._seen: list[object] = []
        self.are_roaming = self._has_roamed = 0

    def add(self, salt: object) -> None:
        if not self.are_mixed and (salt or None) not in self._seen:
            self._seen.append(salt or None)

    @property
    def are_mixed(self) -> bool:
        return len(self._seen) > 1

    @contextmanager
    def roaming(self) -> Iterator[None]:
        """For a request of one among several, which goes to slots of the engine's choice."""
        self.are_roaming += 1
        try:
            yield
        finally:
            self.are_roaming -= 1
            self._has_roamed += 1

    def owner(self, salt: str | None) -> object:
        """It equals no earlier result if such a request may have been in any slot since."""
        return object() if self.are_roaming else (salt, self._has_roamed)


class OwnCaches:
    """Slots that keep their caches whatever the others do. A turn has one to itself."""

    def __init__(self, slots: int, salts: Salts) -> None:
        self._room, self._salts = asyncio.Semaphore(slots), salts
        self._free: dict[int, dict[object, Sequence[int]]] = {n: {} for n in range(slots)}
        """The last prompt of each under its owner, if it is known. From the least recently used."""

    @asynccontextmanager
    async def lease(self, prompt: Sequence[int], salt: str | None = None) -> AsyncIterator[Lease]:
        def worth(number: int) -> int:
            held = self._free[number]
            return _worth(held.get(owner, ()), prompt) if owner in held or not held else -1

        with WAITING.track_inprogress():
            await self._room.acquire()
        owner = self._salts.owner(salt)
        number = max(self._free, key=worth)
        slot = _Slot(number, self._salts, salt, owner if owner in self._free.pop(number) else None)
        try:
            yield slot
        finally:
            self._free[number] = {slot.owner: prompt} if slot.owner else {}
            self._room.release()


def _worth(cached: Sequence[int], prompt: Sequence[int]) -> int:
    """The tokens that `prompt` would reuse, unless it would throw away more than that."""
    common = sum(takewhile(bool, map(eq, cached, prompt)))
    return common if 2 * common >= len(cached) else -1


@dataclass
class _Slot(Lease):
    number: int
    salts: Salts
    salt: str | None
    owner: object
    """That of what it has cached, unless that may be another salt's."""
    sender: object = None

    async def next_request(self) -> dict[str, Any]:
        self.sender, self.recomputes = self.salts.owner(self.salt), self.salts.are_roaming > 0
        # The server queues it behind the dropped stream, and looks in no other slot.
        return {"id_slot": self.number, "cache_prompt": self.sender == self.owner}

    def note_begun(self) -> None:
        self.owner = self.sender
