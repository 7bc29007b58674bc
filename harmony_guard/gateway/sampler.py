"""The mask on demand, over HTTP.

A turn streams with no mask. At an illegal token the stream is dropped, that one token is asked
for again under a `logit_bias` that does the mask's work, and a new stream goes on from there.
"""

import math
import random
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import partial

import numpy as np

from harmony_guard.decoding.fail_open import FailOpenGuard
from harmony_guard.decoding.sampling import Change
from harmony_guard.gateway.adapters.base import Adapter, Draw
from harmony_guard.gateway.errors import GatewayError, waiting_for_slot
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, STOP_TOKENS, TOKENIZER_SIZE
from harmony_guard.serving import background, guards
from harmony_guard.serving.checker import MaskStatus, TurnChecker
from harmony_guard.serving.retry import Generation
from harmony_guard.serving.settings import MaskPolicy

MAX_REQUESTS = 256
"""A turn that has made this many runs on as `repair`, unless its mask is to be on `always`."""
FULL_BIAS = 100.0

_MAX_REJECTIONS = 8


class Sampler:
    """Draws one turn. `draw` has the client's sampling, to which it adds prompts and masks."""

    def __init__(self, adapter: Adapter, draw: Draw, request_id: str) -> None:
        self._adapter, self._draw, self._request_id = adapter, draw, request_id
        self._requests = 0
        self.cached: int | None = None
        """How much of the prompt its first request found cached, if the engine has told."""
        self.suspended: dict[str, Change] = {}
        """The sampling values that some redraw had to do without."""

    def status(self) -> MaskStatus:
        """On the latest generation."""
        return self._checker.status()

    async def generate(self, generation: Generation) -> AsyncGenerator[list[int], None]:
        """The tokens that may stand, up to a stop token or the end of the room."""
        plan, prompt, room = generation
        guard = FailOpenGuard()
        if spec := plan.guarded_spec:
            build = partial(guards.new_guard, spec, plan.policy, prompt, self._request_id)
            is_slow = guards.is_slow(spec, prompt)
            guard = await background.run(build, spec.is_constrained) if is_slow else build()
        checker = TurnChecker(guard, always=False, may_stay_on=False)
        self._checker, tokens = checker, list(prompt)
        end, stray = len(prompt) + room, None
        limit = math.inf if plan.settings.mask is MaskPolicy.ALWAYS else MAX_REQUESTS

        while len(tokens) < end and tokens[-1] not in STOP_TOKENS:
            if checker.wants_mask and self._requests >= limit:
                checker.stand_down("redraw_limit")
            async with self._unless_it_recovers():
                if checker.wants_mask:
                    mask = checker.mask()
                    token = await (
                        self._one(tokens) if mask is None else self._under(mask, tokens, stray)
                    )
                    # The rest of a header would cost a whole prompt for each token.
                    checker.commit([token], masks_header=not self._draw.lease.recomputes)
                    tokens.append(token)
                    stray = None
                    yield [token]
                    continue
                async with aclosing(self._adapter.stream(self._next(tokens, end))) as steps:
                    async for step in steps:
                        length = _within_turn(step, tokens, end)
                        if count := checker.check(step[:length]):
                            tokens += step[:count]
                            yield step[:count]
                        if checker.has_strayed:
                            stray = step[count]
                            checker.redraw()
                        if count < len(step):
                            break
                if not checker.has_strayed:
                    return

    @asynccontextmanager
    async def _unless_it_recovers(self) -> AsyncIterator[None]:
        try:
            yield
        except GatewayError as error:
            async with waiting_for_slot(self._adapter.upstream.timeout):
                if not await self._draw.lease.recovers(error):
                    raise

    async def _under(self, mask: rows.Bitmask, prompt: list[int], stray: int | None) -> int:
        """One token under the mask. `stray` is one that the model is known to want instead."""
        own, most = self._draw.bias, self._adapter.max_biases
        legal = np.flatnonzero(rows.unpack(mask))
        if len(legal) == 1:
            return int(legal[0])
        if len(legal) > most:
            specials = range(FIRST_SPECIAL, TOKENIZER_SIZE)
            banned = {token for token in (*specials, *own) if not rows.allows(mask, token)}
            banned.update(() if stray is None else [stray])
            for _ in range(_MAX_REJECTIONS):
                token = await self._one(prompt, {**own, **dict.fromkeys(banned, -FULL_BIAS)})
                if rows.allows(mask, token):
                    return token
                banned.add(token)
            # Keep the closer, and the lowest ids, which are the most common tokens.
            legal = np.concatenate((legal[legal >= FIRST_SPECIAL], legal))[:most]
        # The same bias on all of them leaves their odds among themselves as they were.
        bias = {token: own.get(token, 0) for token in legal.tolist()}
        lift = FULL_BIAS - max(bias.values())
        lifted = {token: value + lift for token, value in bias.items()}
        # This penalty divides a logit with its bias, which would as good as ban what it touches.
        sampling = {**self._adapter.sampling_defaults, **self._draw.sampling}
        if (penalty := sampling.get("repetition_penalty", 1)) != 1:
            self.suspended["repetition_penalty"] = Change(penalty, 1.0)
        return await self._one(prompt, lifted, repetition_penalty=1.0)

    async def _one(
        self, prompt: list[int], bias: Mapping[int, float] | None = None, **sampling: float
    ) -> int:
        draw = self._next(prompt, len(prompt) + 1)
        draw = draw._replace(bias=bias or draw.bias, sampling={**draw.sampling, **sampling})
        return await self._adapter.one(draw)

    def _next(self, prompt: list[int], end: int) -> Draw:
        seed = self._draw.seed
        if seed is not None and self._requests:
            # An engine starts its random numbers afresh with each request.
            seed = random.Random(f"{seed} {self._requests}").getrandbits(31)
        draw = self._draw._replace(prompt=prompt, max_tokens=end - len(prompt), seed=seed)
        self._requests += 1
        return draw if self._requests > 1 else draw._replace(on_cached=self._note_cached)

    def _note_cached(self, count: int) -> None:
        self.cached = count


def _within_turn(step: list[int], tokens: list[int], end: int) -> int:
    """How many of `step` belong to the turn. An engine may run past a stop token, or the room."""
    if tokens[-1] in STOP_TOKENS:
        return 0
    stops = (at + 1 for at, token in enumerate(step) if token in STOP_TOKENS)
    return min(next(stops, len(step)), end - len(tokens))
