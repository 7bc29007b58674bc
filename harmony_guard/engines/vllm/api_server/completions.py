"""Completions. Only the rendered prompts show whether they are Harmony at all."""

import asyncio
from collections.abc import Callable
from typing import Any

from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.api_server.client import GuardedClient
from harmony_guard.engines.vllm.api_server.endpoints import apply_sampling, plan_request
from harmony_guard.engines.vllm.compat import api
from harmony_guard.serving.planner import given_arguments


async def serve(
    client: GuardedClient, served: api.OpenAIServingCompletion, request: api.CompletionRequest
) -> None:
    limit = request.max_tokens
    has_scores = request.logprobs is not None or request.prompt_logprobs is not None
    shared: dict[str, Any] = {
        "arguments": given_arguments(request.vllm_xargs),
        "is_literal": True,
        "wants_scores": has_scores and limit in (0, 1),  # With `echo`, 0 samples one token too.
    }

    async def render(stock: Callable[..., Any], request: api.CompletionRequest) -> Any:
        inputs = await stock(request)
        if not isinstance(inputs, api.ErrorResponse):
            plans = []
            for each in inputs:
                shared["prompt"] = each.get("prompt_token_ids") or []
                plans.append(await plan_request(client, served, request, limit, **shared))
                await asyncio.sleep(0)  # A batch may have thousands.
            if plans and all(plan.sampling for plan in plans):
                apply_sampling(plans[0], request)
            client.plans = iter(plans)
        return inputs

    compat.wrap(served, "render_completion_request", render)
