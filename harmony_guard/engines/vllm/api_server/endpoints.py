"""What the HTTP endpoints share.

In modes `guard` and `repair`, vLLM's own handler runs on a shallow copy of its serving object,
which has our parser, and a `GuardedClient` for its engine. In mode `off` it runs on the original.
"""

import copy
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

from pydantic import BaseModel

from harmony_guard.apis.reply import Failure, Head
from harmony_guard.apis.responses import ResponsesWriter
from harmony_guard.apis.routes import CHAT
from harmony_guard.engines.vllm.api_server.admission import Source, source_of
from harmony_guard.engines.vllm.api_server.client import GuardedClient
from harmony_guard.engines.vllm.api_server.prompts import PromptHooks, made_strict
from harmony_guard.engines.vllm.compat import api
from harmony_guard.engines.vllm.compat.engine import VLLMClientError, VLLMValidationError
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.params import turn_request
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.vocabulary import Marker
from harmony_guard.serving import metrics
from harmony_guard.serving.metrics import TurnOutcome
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.planner import plan_async
from harmony_guard.serving.settings import NAME, Mode, with_mode_flag


def handler(serve: Callable[..., Awaitable[None]]) -> Callable[..., Awaitable[Any]]:
    """`serve` fits the copy to its API, and gives the client its plans."""

    async def handle(
        stock: Callable[..., Any],
        serving: api.Serving,
        request: api.ApiRequest,
        raw_request: Any,
    ) -> Any:
        host: Host | None = getattr(serving.input_processor, NAME, None)
        if host is None:
            return await stock(serving, request, raw_request)
        settings, source, served = host.settings, Source(), serving
        try:
            with metrics.contained("request", VLLMClientError):
                request.vllm_xargs = with_mode_flag(request.vllm_xargs, request.model_extra or {})
                settings = host.settings.for_request(request.vllm_xargs)
                if settings.mode is Mode.OFF:
                    metrics.REQUESTS.labels(Mode.OFF, TurnOutcome.UNREAD).inc()
                else:
                    source = await source_of(serving, raw_request)
                    is_raw = isinstance(request, api.CompletionRequest)
                    client = GuardedClient(serving.engine_client, host, settings, source, is_raw)
                    own = _copy_with(serving, client)
                    await serve(client, own, request)
                    served = own  # After an error of ours, the original serves it.
            reply = await stock(served, request, raw_request)
        except SpecError as error:
            metrics.REQUESTS.labels(settings.mode, TurnOutcome.REJECTED).inc()
            return _refuse(Failure.of(error), request, source)
        is_responses = isinstance(request, api.ResponsesRequest)
        is_chat = source.api is CHAT if source.api else not is_responses
        if served is serving or not is_chat:
            return reply  # The other APIs' replies get their report where they are made.
        is_stream = isinstance(reply, AsyncGenerator)
        return _text_stream(reply, client) if is_stream else with_report(reply, client)

    return handle


def _copy_with(serving: api.Serving, client: GuardedClient) -> api.Serving:
    served, search = copy.copy(serving), partial(client.search, serving.beam_search)
    vars(served).update(engine_client=client, beam_search=search)
    return served


class _Event(BaseModel, extra="allow"):
    type: str


def _refuse(
    failure: Failure, request: api.ApiRequest, source: Source
) -> AsyncGenerator[_Event, None]:
    """Tells of an overflow as the gateway does, so that an agent compacts its history."""

    async def stream(model: str) -> AsyncGenerator[_Event, None]:
        for event in ResponsesWriter(Head(model, ())).fail(failure):
            yield _Event(**event)

    if failure.overflow and isinstance(request, api.ResponsesRequest) and request.stream:
        return stream(request.model or "")
    error = (source.api or CHAT).writer.error(failure)["error"]
    raise VLLMValidationError(error["message"]) from None


async def plan_request(
    client: GuardedClient,
    served: api.Serving,
    request: api.ApiRequest,
    max_tokens: int | None,
    **more: Any,
) -> Plan:
    """Raises now what the engine would refuse, while a stream can still get a 400."""
    host, source = client.host, client.source
    more["sampling_defaults"] = served.default_sampling_params
    more["is_prefill_only"] = host.is_prefill_only(max_tokens, request.kv_transfer_params)
    constraint = request.extract_structured_outputs()
    size = len(source.body) if source.api else 0
    return await plan_async(turn_request(host, client.settings, request, constraint, **more), size)


async def serve_messages(
    client: GuardedClient,
    served: api.OpenAIServingChat | api.OpenAIServingResponses,
    request: api.ChatCompletionRequest | api.ResponsesRequest,
    max_tokens: int | None,
    arguments: Mapping[str, Any],
) -> Plan:
    """Gives `served` our prompt. Returns the plan of its first generation."""
    settings, source = client.settings, client.source
    arguments = {**arguments, "tools": made_strict(arguments["tools"], settings)}
    # vLLM's loop for built-in tools runs only the last call of a turn.
    is_parallel = request.parallel_tool_calls is not False and not arguments.get("builtin_tools")
    more = {"arguments": arguments, "can_retry": True, "parallel_calls": is_parallel}
    first = await plan_request(client, served, request, max_tokens, **more)
    apply_sampling(first, request)

    renderer = served.online_renderer = copy.copy(served.online_renderer)
    if first.guarded_spec or _has_whole_turn_tag(request):
        # Without a parser the renderer builds no structural tag of its own around the request's.
        renderer.parser = None
    if source.api:
        on_faults = client.report.add_prompt_faults
        PromptHooks(renderer, source, settings, client.host.max_model_len, on_faults)
    return first


def apply_sampling(planned: Plan, request: api.ApiRequest) -> None:
    """Before vLLM derives anything from these values, or echoes them."""
    for name, change in planned.sampling.items():
        setattr(request, name, change.now)


def with_report(response: Any, client: GuardedClient) -> Any:
    if not isinstance(response, api.ErrorResponse):
        setattr(response, NAME, client.report.to_json())
        count_withheld(response.usage, client)
    return response


def count_withheld(usage: Any, client: GuardedClient) -> None:
    """vLLM counts the tokens that it is handed, and the model has sampled more."""
    for name in ("completion_tokens", "output_tokens", "total_tokens") if client.withheld else ():
        if hasattr(usage, name):
            setattr(usage, name, getattr(usage, name) + client.withheld)


def function_fields(tool: Any) -> dict[str, Any]:
    return {"name": tool.name, "parameters": tool.parameters, "strict": tool.strict}


def plain_choice(tool_choice: Any) -> Any:
    return tool_choice if isinstance(tool_choice, str | None) else tool_choice.model_dump()


async def _text_stream(
    chunks: AsyncGenerator[str, None], client: GuardedClient
) -> AsyncGenerator[str, None]:
    """Server-sent events, with the report in the last that holds JSON."""
    ending = []  # These come all at once, after the last token, so holding them delays nothing.
    async with aclosing(chunks):
        async for chunk in chunks:
            if client.finished:
                ending.append(chunk)
            else:
                yield chunk
    for index in reversed(range(len(ending))):
        if (event := ending[index].rstrip()).endswith("}"):
            report = json.dumps(client.report.to_json(), separators=(",", ":"))
            ending[index] = f'{event[:-1]},"{NAME}":{report}}}\n\n'
            break
    for chunk in ending:
        yield chunk


def _has_whole_turn_tag(request: api.ApiRequest) -> bool:
    """Whether a client's tag writes its own headers. Stock vLLM would nest it in an answer."""
    constraint = request.extract_structured_outputs()
    if constraint is None or constraint.structural_tag is None:
        return False
    try:
        tag = json.dumps(json.loads(constraint.structural_tag), separators=(",", ":"))
    except (ValueError, RecursionError):
        return False  # vLLM will say what is wrong with it.
    return Marker.MESSAGE.text in tag or f'"token":{Marker.MESSAGE.value}' in tag
