"""Completions. Only the rendered prompts show whether they are Harmony at all."""

import asyncio
import copy
from typing import Any

from harmony_guard.engines.vllm.api_server.endpoints import apply_sampling, plan_request, set_client
from harmony_guard.engines.vllm.compat import api
from harmony_guard.engines.vllm.host import Host
from harmony_guard.serving.planner import given_arguments
from harmony_guard.serving.settings import GuardSettings


async def serve(
    host: Host,
    settings: GuardSettings,
    serving: api.OpenAIServingCompletion,
    request: api.CompletionRequest,
) -> api.OpenAIServingCompletion:
    served, limit = copy.copy(serving), request.max_tokens
    has_scores = request.logprobs is not None or request.prompt_logprobs is not None
    shared: dict[str, Any] = {
        "arguments": given_arguments(request.vllm_xargs),
        "is_literal": True,
        "wants_scores": has_scores and limit in (0, 1),  # With `echo`, 0 samples one token too.
    }

    async def render(request: api.CompletionRequest) -> list[api.EngineInput] | api.ErrorResponse:
        inputs = await serving.render_completion_request(request)
        if not isinstance(inputs, api.ErrorResponse):
            plans = []
            for each in inputs:
                shared["prompt"] = each.get("prompt_token_ids") or []
                plans.append(await plan_request(host, settings, serving, request, limit, **shared))
                await asyncio.sleep(0)  # A batch may have thousands.
            if plans and all(plan.sampling for plan in plans):
                apply_sampling(plans[0], request)
            set_client(served, host, settings, iter(plans), raw=True)
        return inputs

    vars(served).update(render_completion_request=render)
    return served
