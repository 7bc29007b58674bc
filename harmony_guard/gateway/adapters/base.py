"""What the gateway needs of an engine: token ids in, token ids out, and `logit_bias`."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, nullcontext
from typing import Any, ClassVar, NamedTuple

from harmony_guard.gateway import sse
from harmony_guard.gateway.ahead import read_ahead
from harmony_guard.gateway.leases import Lease
from harmony_guard.gateway.upstream import Upstream, failure


class Draw(NamedTuple):
    """One request for tokens. Sampling values go by vLLM's names."""

    model: str
    prompt: Sequence[int]
    max_tokens: int
    sampling: Mapping[str, float] = {}
    bias: Mapping[int, float] = {}
    seed: int | None = None
    cache_salt: str | None = None
    xargs: Mapping[str, Any] = {}
    lease: Lease = Lease()
    on_cached: Callable[[int], None] | None = None
    on_begun: Callable[[], None] = lambda: None


class Progress(NamedTuple):
    """What one event of a stream, or one whole reply, adds."""

    tokens: list[int]
    total: int
    """How many the engine has sampled so far."""
    is_last: bool
    cached: int | None = None
    """How many of the prompt's tokens it did not have to compute, if this event tells."""


class Adapter(ABC):
    name: ClassVar[str]
    owner: ClassVar[str]
    """The `owned_by` of its models, by which the engine is recognised."""
    route: ClassVar[str]
    max_biases: ClassVar[int] = 8192
    takes_xargs: ClassVar[bool] = False
    asks_for_cached: ClassVar[Mapping[str, Any]] = {}
    """The fields that make a stream tell how much of its prompt was cached."""
    shares_cache = False
    """Turns that run side by side compute their prompts again."""
    repeats_ids = False
    """Each event of a stream holds all the ids so far, so only the latest needs reading."""

    def __init__(self, upstream: Upstream, card: Mapping[str, Any]) -> None:
        """`card` is the first entry of its `/v1/models`."""
        self.upstream = upstream
        self.model = str(card["id"])
        self.context = int(card.get("max_model_len") or 0)
        """The most tokens that a prompt and its turn may hold together."""
        self.sampling_defaults: dict[str, float] = {}
        """Those that the engine tells of."""

    async def inspect(self) -> "Adapter":
        """Learn what the card does not say. Returns the adapter that suits this server."""
        return self

    def lease(
        self, prompt: Sequence[int], salt: str | None = None
    ) -> AbstractAsyncContextManager[Lease]:
        """For all the draws of one turn."""
        return nullcontext(Lease())

    async def admit(self, path: str, salt: Any, held: AsyncExitStack) -> Mapping[str, Any]:
        """Wait until a body may go to the engine's own route. Returns more fields for it."""
        return {}

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        async with self.upstream.fetch("/tokenize", body) as reply:
            return token_ids(reply["tokens"])

    @abstractmethod
    def write(self, draw: Draw) -> dict[str, Any]:
        """The body of a request to `route`, but for `stream`."""

    @abstractmethod
    def read(self, event: Any, seen: int) -> Progress:
        """`seen` is the `total` of the `Progress` before."""

    def ask_for_ids(self, body: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """For the engine's own chat route, if that lacks vLLM's `return_token_ids`: a body
        whose whole reply `ids_in` can read.
        """
        return None

    def ids_in(self, choice: dict[str, Any]) -> list[int]:
        """Takes out of `choice` what the client did not ask for."""
        raise NotImplementedError

    async def stream(self, draw: Draw) -> AsyncGenerator[list[int], None]:
        """Ends only once the engine has said that it is done."""
        progress = Progress([], 0, False)
        body = self.write(draw) | await draw.lease.next_request() | {"stream": True}
        body |= self.asks_for_cached if draw.on_cached else {}
        async with (
            self.upstream.ask(self.route, body) as response,
            aclosing(read_ahead(sse.whole_lines(response.aiter_bytes()))) as batches,
        ):
            async for lines in batches:
                tokens: list[int] = []
                for data in sse.data_in(lines)[-1 if self.repeats_ids else 0 :]:
                    progress = self._read(json.loads(data), progress.total, draw)
                    tokens += progress.tokens
                if tokens:
                    yield tokens
        if not progress.is_last:
            raise failure("broke off inside a turn")

    async def one(self, draw: Draw) -> int:
        """The next token alone."""
        body = self.write(draw._replace(max_tokens=1)) | await draw.lease.next_request()
        async with self.upstream.fetch(self.route, body | {"stream": False}) as reply:
            return self._read(reply, 0, draw).tokens[0]

    def _read(self, event: Any, seen: int, draw: Draw) -> Progress:
        if error := event.get("error"):
            error = error if isinstance(error, dict) else {"message": error}
            raise self.upstream.refusal(error.get("code"), error.get("message"))
        progress = self.read(event, seen)
        if not seen:
            draw.lease.note_begun()
            draw.on_begun()
        if draw.on_cached and isinstance(progress.cached, int):
            draw.on_cached(progress.cached)
        return progress


def token_ids(value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(each) is int and each >= 0 for each in value):
        raise failure("returns no token ids")
    return value
