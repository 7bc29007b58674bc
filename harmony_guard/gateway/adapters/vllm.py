"""vLLM's `/v1/completions`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from harmony_guard.apis.request import member
from harmony_guard.gateway.adapters.base import Adapter, Draw, Progress, token_ids
from harmony_guard.gateway.upstream import failure
from harmony_guard.protocol.vocabulary import STOP_TOKENS


class Vllm(Adapter):
    name = owner = "vllm"
    route = "/v1/completions"
    max_biases = 1024
    takes_xargs = True
    asks_for_cached: ClassVar[Mapping[str, Any]] = {"stream_options": {"include_usage": True}}

    def write(self, draw: Draw) -> dict[str, Any]:
        return {
            **draw.sampling,
            "model": draw.model,
            "prompt": draw.prompt,
            "max_tokens": draw.max_tokens,
            "seed": draw.seed,
            "logit_bias": {str(token): bias for token, bias in draw.bias.items()} or None,
            "stop_token_ids": STOP_TOKENS,
            "return_token_ids": True,
            "cache_salt": draw.cache_salt,
            "vllm_xargs": draw.xargs or None,
        }

    def read(self, event: Any, seen: int) -> Progress:
        cached = member(member(event.get("usage"), "prompt_tokens_details"), "cached_tokens")
        if not event["choices"]:  # Only the usage.
            return Progress([], seen, True, cached)
        choice = event["choices"][0]
        if (reason := choice.get("finish_reason")) in ("abort", "error"):
            raise failure(f"ended the turn with {reason!r}")
        tokens = token_ids(choice.get("token_ids"))
        return Progress(tokens, seen + len(tokens), reason is not None, cached)
