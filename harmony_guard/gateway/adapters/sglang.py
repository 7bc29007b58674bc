"""SGLang's `/v1/completions`, or its `/generate` where that is the only route with token ids."""

from collections.abc import Mapping
from typing import Any, ClassVar

from harmony_guard.gateway.adapters.base import Adapter, Draw, Progress, token_ids
from harmony_guard.gateway.adapters.vllm import Vllm
from harmony_guard.gateway.errors import GatewayError
from harmony_guard.protocol.vocabulary import STOP_TOKENS, Marker
from harmony_guard.serving import log


class Sglang(Vllm):
    name = owner = "sglang"
    max_biases = Adapter.max_biases
    takes_xargs = False

    async def inspect(self) -> Adapter:
        # It refuses a request that its KV cache could not hold, whatever the model's context.
        async with self.upstream.fetch("/server_info") as info:
            self.context = int(info["max_req_input_len"])
        try:
            await self.one(Draw(self.model, [Marker.START.value], 1))
        except GatewayError:
            return _Generate(self, not info.get("incremental_streaming_output"))
        return self

    def write(self, draw: Draw) -> dict[str, Any]:
        body = super().write(draw)
        return body | {"top_k": body.get("top_k") or -1}

    def ask_for_ids(self, body: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return body

    def ids_in(self, choice: dict[str, Any]) -> list[int]:
        return token_ids(choice.pop("response_token_ids", None))


class _Generate(Sglang):
    route = "/generate"
    asks_for_cached: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, found: Sglang, repeats_ids: bool) -> None:
        super().__init__(found.upstream, {"id": found.model, "max_model_len": found.context})
        self.repeats_ids = repeats_ids
        if repeats_ids:
            log.logger.warning(
                "harmony-guard: this SGLang sends the whole turn again with each token, which "
                "slows long turns. Start it with --incremental-streaming-output"
            )

    def write(self, draw: Draw) -> dict[str, Any]:
        params = {
            **draw.sampling,
            "top_k": draw.sampling.get("top_k") or -1,
            "max_new_tokens": draw.max_tokens,
            "sampling_seed": draw.seed,
            "logit_bias": {str(token): bias for token, bias in draw.bias.items()} or None,
            "stop_token_ids": STOP_TOKENS,
        }
        # Before July 2026 it knows the salt only by the second name, and drops the first.
        salt = dict.fromkeys(("cache_salt", "extra_key"), draw.cache_salt)
        return {"input_ids": draw.prompt, "sampling_params": params, **salt}

    def read(self, event: Any, seen: int) -> Progress:
        reason = event["meta_info"]["finish_reason"]
        if reason and reason["type"] == "abort":
            raise self.upstream.refusal(reason.get("status_code"), reason.get("message") or "abort")
        tokens, total = event.get("output_ids"), event["meta_info"]["completion_tokens"]
        new = tokens and tokens[len(tokens) - total + seen :]
        return Progress(
            token_ids(new), total, bool(reason), event["meta_info"].get("cached_tokens")
        )
