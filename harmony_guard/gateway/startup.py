"""Before it serves, the gateway finds out which engine it has and what that can do."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing
from typing import NamedTuple

from harmony_guard.apis.routes import RESPONSES
from harmony_guard.connection import UnusableServerError
from harmony_guard.decoding.sampling import SamplingPolicy
from harmony_guard.gateway.adapters import ADAPTERS
from harmony_guard.gateway.adapters.base import Adapter, Draw
from harmony_guard.gateway.errors import GatewayError, UpstreamDownError
from harmony_guard.gateway.sampler import FULL_BIAS
from harmony_guard.gateway.shared_cache import CURE
from harmony_guard.gateway.upstream import Upstream
from harmony_guard.protocol.vocabulary import Marker, encode, encode_text, find_mismatch
from harmony_guard.serving import log
from harmony_guard.serving.prompt import Prompt
from harmony_guard.serving.settings import GuardSettings, Mode

LLAMA_SERVER = (
    "llama-server -hf ggml-org/gpt-oss-20b-GGUF --parallel 2 --ctx-size 131072 "
    "--no-prefill-assistant --temp 1 --top-p 1 --top-k 0 --min-p 0"
)

SHARED_CACHE = "llama.cpp's slots share a cache, so turns that overlap compute their prompts again"

_RETRY_SECONDS = 0.5
_INSTEAD = f"Serve the model with llama.cpp, and make that the upstream: {LLAMA_SERVER}"
_IF_OLLAMA = f"If it is Ollama or LM Studio, the gateway cannot work there. {_INSTEAD}"
_WITHOUT_TOKEN_IDS = {"library": "Ollama", "organization_owner": "LM Studio"}
"""By the `owned_by` of their models."""


class Engine(NamedTuple):
    adapter: Adapter
    conflict: str | None
    """Set if it cannot mask: the `stood_down` of a request that asks for mode `guard`."""


async def connect(upstream: Upstream, name: str | None, mode: Mode) -> Engine:
    """Waits for the engine to be up. Raises UnusableServerError if it is unfit.

    `name` is the engine's, or None to recognise it.
    """
    while True:
        try:
            async with upstream:
                adapter = await _recognise(upstream, name)
                await _check_vocabulary(adapter)
                problem = await _why_no_mask(adapter)
            break
        except UpstreamDownError as error:
            log.warn("waiting", f"waiting for {upstream.url}: {error}")
            await asyncio.sleep(_RETRY_SECONDS)
        except GatewayError as error:
            raise UnusableServerError(f"{upstream.url}: {error}") from None
    if problem and mode is Mode.GUARD:
        raise UnusableServerError(
            f"the gateway cannot mask on {upstream.url}: {problem}. Turn off its speculative "
            "decoding or any guard of its own, or else set HARMONY_GUARD_MODE=repair"
        )
    if problem:
        log.logger.warning("harmony-guard: no request can be masked: %s", problem)
    return Engine(adapter, problem and "no_logit_bias")


def describe(adapter: Adapter, settings: GuardSettings) -> Iterator[str]:
    """For the log."""
    mode = f"in mode {settings.mode} ({settings.describe()})"
    yield f"serving {adapter.model} from {adapter.name}, {mode}"
    if settings.sampling is not SamplingPolicy.OFF:
        changes = settings.sampling.changes({}, adapter.sampling_defaults)
        replaced = ", ".join(f"{name} {was} with {now}" for name, (was, now) in changes.items())
        yield (
            f"of {adapter.name}'s sampling defaults, mode guard replaces {replaced or 'none'}"
            if adapter.sampling_defaults
            else f"{adapter.name} hides its sampling defaults; mode guard uses the recommended ones"
        )
    if adapter.shares_cache:
        yield f"{SHARED_CACHE}. To avoid that, {CURE}"


async def _recognise(upstream: Upstream, name: str | None) -> Adapter:
    async with upstream.fetch("/v1/models") as models:
        card = (models["data"] or [{}])[0]
        owners = {each.owner: each for each in ADAPTERS.values()}
        others = (_WITHOUT_TOKEN_IDS.get(each.get("owned_by")) for each in models["data"] or ())
        if other := next(filter(None, others), None):
            raise UnusableServerError(
                f"{upstream.url} is {other}, where the gateway cannot work: it neither takes nor "
                f"returns token ids. {_INSTEAD}"
            )
        if not card:
            raise UnusableServerError(f"{upstream.url} serves no model. {_IF_OLLAMA}")
        if not (kind := ADAPTERS[name] if name else owners.get(card.get("owned_by"))):
            raise UnusableServerError(
                f"{upstream.url} is no engine that the gateway recognises. "
                f"If it is one of {', '.join(ADAPTERS)}, say which with --engine. {_IF_OLLAMA}"
            )
        adapter = kind(upstream, card)
    adapter = await adapter.inspect()
    if adapter.context < 1:
        raise UnusableServerError(f"{upstream.url} does not say how long its context is")
    return adapter


async def _check_vocabulary(adapter: Adapter) -> None:
    texts: list[str] = []

    def note(text: str) -> list[int]:
        texts.append(text)
        return encode(text)

    find_mismatch(note)  # It cannot wait for an answer, so first learn what it will ask.
    answers = {text: await adapter.tokenize(text) for text in texts}
    if mismatch := find_mismatch(answers.__getitem__):
        raise UnusableServerError(f"the vocabulary of {adapter.model} is not Harmony's: {mismatch}")


async def _why_no_mask(adapter: Adapter) -> str | None:
    """Raises GatewayError if it returns no token ids, which no mode can do without."""
    draw = Draw(adapter.model, Prompt(RESPONSES, {"input": "Hello!"}, fix=True).tokens, 2)
    async with aclosing(adapter.stream(draw)) as steps:
        if not [step async for step in steps]:
            raise GatewayError(502, "the upstream returns no token ids")
    # No turn opens with a plain word or a stop token, so only the bias can have put one there.
    for token in (encode_text("apple")[0], Marker.CALL.value):
        try:
            if await adapter.one(draw._replace(bias={token: FULL_BIAS})) != token:
                return "it ignores logit_bias"
        except UpstreamDownError:
            raise
        except GatewayError as error:
            return f"it refuses logit_bias ({error})"
    return None
