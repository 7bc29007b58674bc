"""llama.cpp's `/completion`."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

from harmony_guard.apis.request import member
from harmony_guard.apis.routes import MESSAGES
from harmony_guard.decoding.sampling import RECOMMENDED
from harmony_guard.gateway.adapters.base import Adapter, Draw, Progress, token_ids
from harmony_guard.gateway.adapters.llama_cpp_gaps import INVALID, fill_gap
from harmony_guard.gateway.errors import GatewayError
from harmony_guard.gateway.leases import Lease, OwnCaches, Salts
from harmony_guard.gateway.shared_cache import SharedCache
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.vocabulary import Marker, token_bytes
from harmony_guard.serving import log

_NAMES = {name: name for name in RECOMMENDED} | {"repetition_penalty": "repeat_penalty"}
_RANDOM_SEED = 2**32 - 1
_PARSE_NOTHING = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'
"""Even this route runs a chat parser. The default one answers text that is not UTF-8 with a 500,
as is that of a request which starts inside a character."""
_POLL_SECONDS, _LOADING_SECONDS = 0.005, 0.25


class LlamaCpp(Adapter):
    name, owner = "llama.cpp", "llamacpp"
    route = "/completion"

    async def inspect(self) -> Adapter:
        async with self.upstream.fetch("/props") as props:
            settings = props["default_generation_settings"]
            self.context = int(settings["n_ctx"])
            # They are 32-bit floats, so 0.8 comes as 0.800000011920929.
            self.sampling_defaults = {
                ours: round(settings["params"][theirs], 6) for ours, theirs in _NAMES.items()
            }
            slots = int(props["total_slots"])
        self._salts = Salts()
        self._slots: OwnCaches | SharedCache = OwnCaches(slots, self._salts)
        if slots > 1 and await self._clears_idle_slots():
            self.shares_cache = True
            self._slots = SharedCache(
                slots, self.context, self._salts, self._until_busy, self._park
            )
        return self

    def lease(
        self, prompt: Sequence[int], salt: str | None = None
    ) -> AbstractAsyncContextManager[Lease]:
        self._salts.add(salt)
        return self._slots.lease(prompt, salt or None)

    async def admit(self, path: str, salt: Any, held: AsyncExitStack) -> Mapping[str, Any]:
        self._salts.add(salt)
        if self._salts.are_mixed:
            if path == MESSAGES.path:  # That route drops `cache_prompt`.
                raise SpecError(
                    "llama.cpp's own /v1/messages would share a cache between clients with "
                    "different values of cache_salt; use mode repair, or another API"
                )
            held.enter_context(self._salts.roaming())
        may_reuse = not self._salts.are_mixed
        if self.shares_cache:
            lease = await held.enter_async_context(self._slots.lease(()))
            may_reuse = (await lease.next_request())["cache_prompt"]
            # Its own routes send nothing before the first token, or the last.
            asyncio.get_running_loop().call_later(_LOADING_SECONDS, lease.note_begun)
        return {} if may_reuse else {"cache_prompt": False}

    async def _clears_idle_slots(self) -> bool:
        """No route tells, so see whether a slot's cache outlasts a request to another."""
        for slot in (0, 1, 0):
            cached = await self._touch([Marker.START.value] * 4, slot)
        return not cached

    async def _park(self) -> None:
        """A request clears all slots but its own, and beside even one token a cache that had
        filled the window's cells does not fit back in. So the last is empty. Not both, as some
        builds abort after a few empty ones in a row.
        """
        await self._touch([Marker.END.value])  # No prompt starts so, and so it takes no one's slot.
        await self._touch("")  # An empty list would be refused.

    async def _touch(self, prompt: list[int] | str, slot: int = -1) -> int:
        """Compute a tiny prompt. Returns how many of its tokens were cached."""
        body = self.write(Draw(self.model, (), 1, {"top_k": 1}))
        body |= {"prompt": prompt, "id_slot": slot}
        async with self.upstream.fetch(self.route, body) as reply:
            return len(prompt) - int(reply["timings"]["prompt_n"])

    async def _until_busy(self, most: Callable[[], int]) -> bool:
        try:
            while True:
                async with self.upstream.fetch("/slots") as slots:
                    if sum(slot["is_processing"] for slot in slots) <= most():
                        return True
                await asyncio.sleep(_POLL_SECONDS)
        except GatewayError as error:  # Such as under --no-slots.
            log.warn("slots", f"without /slots, each request computes its whole prompt: {error}")
            return False

    async def tokenize(self, text: str) -> list[int]:
        async with self.upstream.fetch("/tokenize", {"content": text}) as reply:
            return token_ids(reply["tokens"])

    def write(self, draw: Draw) -> dict[str, Any]:
        return {
            **{_NAMES[name]: value for name, value in draw.sampling.items()},
            "prompt": draw.prompt,
            "n_predict": draw.max_tokens,
            "seed": _RANDOM_SEED if draw.seed is None else draw.seed % _RANDOM_SEED,
            "logit_bias": list(draw.bias.items()),
            "return_tokens": True,
            "return_progress": True,
            "cache_prompt": True,
            "chat_parser": _PARSE_NOTHING,
        }

    def read(self, event: Any, seen: int) -> Progress:
        if "prompt_progress" in event:  # Its count of tokens may be the slot's last turn's.
            return Progress([], seen, False, event["prompt_progress"]["cache"])
        tokens, total = token_ids(event.get("tokens")), event["tokens_predicted"]
        if (missing := total - seen - len(tokens)) > 0:
            if tokens:
                tokens = [*fill_gap(event["content"], tokens[0], missing), *tokens]
            elif event["stop_type"] == "eos" or missing > 3:
                # It stopped inside a character, or no character has ended for too long.
                tokens = [INVALID]
        return Progress(tokens, total, event["stop"], member(event.get("timings"), "cache_n"))

    def ask_for_ids(self, body: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Only logprobs show them. Those from after sampling cost next to nothing."""
        more = {"logprobs": True, "top_logprobs": 1, "post_sampling_probs": True}
        return None if body.get("logprobs") else {**body, **more}

    def ids_in(self, choice: dict[str, Any]) -> list[int]:
        tokens = []
        for entry in (choice.pop("logprobs", None) or {"content": ()})["content"]:
            token, data = entry["id"], bytes(entry["bytes"])
            if len(data) > len(token_bytes(token)):
                tokens += fill_gap(data.decode(errors="replace"), token)
            tokens.append(token)
        return tokens
