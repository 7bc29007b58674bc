"""Planning for requests that pass no endpoint of ours, such as those to vLLM's other routes."""

import asyncio
import copy
from collections.abc import Callable
from typing import Any

from harmony_guard.engines.vllm.channels import EnginePlan
from harmony_guard.engines.vllm.compat.engine import (
    InputProcessor,
    SamplingParams,
    VLLMValidationError,
)
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.params import params_for, raw_request
from harmony_guard.protocol.errors import SpecError
from harmony_guard.serving.planner import plan
from harmony_guard.serving.settings import NAME


class BadRequestError(VLLMValidationError, SpecError):
    """vLLM answers any other error from a generation with an empty 500."""


def process_inputs(
    stock: Callable[..., Any],
    processor: InputProcessor,
    request_id: str,
    prompt: object,
    params: object,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """vLLM validates here, and would refuse schemas and thinking budgets that we can enforce."""
    host: Host | None = getattr(processor, NAME, None)
    if host and isinstance(params, SamplingParams) and not kwargs.get("resumable"):
        tokens = prompt.get("prompt_token_ids") if isinstance(prompt, dict) else None
        params = _planned(host, params, tokens)
    return stock(processor, request_id, prompt, params, *args, **kwargs)


def _planned(host: Host, params: SamplingParams, prompt: list[int] | None) -> SamplingParams:
    from harmony_guard.serving.metrics import contained  # Only a front end keeps counters.

    try:
        with contained("input"):
            if EnginePlan.of(params):
                return params
            settings = host.settings.for_request(params.extra_args)
            if prompt is not None:
                # Offline, wait for the schemas: the engine's refusal would be an empty output.
                may_wait = not _on_event_loop()
                request = raw_request(host, settings, params, prompt, compiles_schemas=may_wait)
                if may_wait or not request.may_compile:
                    return params_for(plan(request), params)
            # It is still text, or would hold the loop. The engine plans it, with our settings.
            params = copy.copy(params)
            EnginePlan(settings).put_on(params)
    except SpecError as error:
        raise BadRequestError(str(error)) from None
    return params


def _on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
