"""SGLang's `/generate`."""

from collections.abc import Mapping
from typing import Any

from harmony_guard.gateway.adapters.base import Adapter, Draw, Progress, token_ids
from harmony_guard.gateway.upstream import failure
from harmony_guard.protocol.vocabulary import STOP_TOKENS


class Sglang(Adapter):
    name = owner = "sglang"
    route = "/generate"

    async def inspect(self) -> None:
        # It refuses a request that its KV cache could not hold, whatever the model's context.
        async with self.upstream.fetch("/server_info") as info:
            self.context = int(info["max_req_input_len"])

    def write(self, draw: Draw) -> dict[str, Any]:
        params = {
            **draw.sampling,
            "max_new_tokens": draw.max_tokens,
            "sampling_seed": draw.seed,
            "logit_bias": {str(token): bias for token, bias in draw.bias.items()} or None,
            "stop_token_ids": STOP_TOKENS,
        }
        if params.get("top_k") == 0:
            params["top_k"] = -1
        return {"input_ids": draw.prompt, "sampling_params": params, "cache_salt": draw.cache_salt}

    def read(self, event: Any, seen: int) -> Progress:
        reason, total = (event["meta_info"][key] for key in ("finish_reason", "completion_tokens"))
        if reason and reason["type"] == "abort":
            raise failure("ended the turn with 'abort'")
        # By default each event repeats all the ids so far. Either way the new ones come last.
        tokens = event.get("output_ids")
        return Progress(
            token_ids(tokens and tokens[len(tokens) - total + seen :]), total, bool(reason)
        )

    def ask_for_ids(self, body: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return body

    def ids_in(self, choice: dict[str, Any]) -> list[int]:
        return token_ids(choice.pop("response_token_ids", None))
