"""What the HTTP endpoints share.

In modes `guard` and `repair`, vLLM's own handler runs on a shallow copy of its serving object,
which has our parser, and an `Exchange` for its engine. In mode `off` it runs on the original.
"""

import copy
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing
from typing import Any, TypeVar

from harmony_guard.engines.vllm.compat import api
from harmony_guard.engines.vllm.compat.engine import (
    SamplingParams,
    VLLMClientError,
    VLLMValidationError,
)
from harmony_guard.engines.vllm.exchange import Exchange
from harmony_guard.engines.vllm.generation import Outputs
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.params import turn_request
from harmony_guard.engines.vllm.parser import TolerantParser
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.vocabulary import Marker
from harmony_guard.serving import background, metrics
from harmony_guard.serving.metrics import TurnOutcome
from harmony_guard.serving.plan import Plan, plan
from harmony_guard.serving.review import make_strict_where_possible, review_on_loop
from harmony_guard.serving.settings import NAME, GuardSettings, Mode, with_mode_flag

_Serving = TypeVar("_Serving", bound=api.Serving)
_WithMessages = TypeVar("_WithMessages", api.OpenAIServingChat, api.OpenAIServingResponses)


def handler(serve: Callable[..., Awaitable[api.Serving]]) -> Callable[..., Awaitable[Any]]:
    """`serve` makes the copy that is to serve a request."""

    async def handle(
        stock: Callable[..., Any],
        serving: api.Serving,
        request: api.ApiRequest,
        raw_request: Any,
    ) -> Any:
        host: Host | None = getattr(serving.input_processor, NAME, None)
        if host is None:
            return await stock(serving, request, raw_request)
        settings, served = host.settings, serving
        try:
            with metrics.contained("request", VLLMClientError):
                request.vllm_xargs = with_mode_flag(request.vllm_xargs, request.model_extra or {})
                settings = host.settings.for_request(request.vllm_xargs)
                if settings.mode is Mode.OFF:
                    metrics.REQUESTS.labels(Mode.OFF, TurnOutcome.UNREAD).inc()
                else:
                    if host.capture and raw_request is not None:
                        route, body = raw_request.url.path, await raw_request.body()
                        host = host._replace(recorder=host.capture.recorder(route, body))
                    served = await serve(host, settings, serving, request)
            reply = await stock(served, request, raw_request)
        except SpecError as error:
            metrics.REQUESTS.labels(settings.mode, TurnOutcome.REJECTED).inc()
            raise VLLMValidationError(f"harmony-guard: {error}") from None
        exchange: object = served.engine_client
        if not isinstance(exchange, Exchange) or isinstance(request, api.ResponsesRequest):
            return reply
        is_stream = isinstance(reply, AsyncGenerator)
        return _text_stream(reply, exchange) if is_stream else with_report(reply, exchange)

    return handle


async def plan_request(
    host: Host,
    settings: GuardSettings,
    serving: api.Serving,
    request: api.ApiRequest,
    max_tokens: int | None,
    **more: Any,
) -> Plan:
    """Raises now what the engine would refuse, while a stream can still get a 400."""
    more["sampling_defaults"] = serving.default_sampling_params
    more["is_prefill"] = host.is_prefill(max_tokens, request.kv_transfer_params)
    constraint = request.extract_structured_outputs()
    planned = plan(turn_request(host, settings, request, constraint, **more))
    return await review_on_loop(planned)


async def serve_messages(
    host: Host,
    settings: GuardSettings,
    serving: _WithMessages,
    request: api.ChatCompletionRequest | api.ResponsesRequest,
    max_tokens: int | None,
    arguments: Mapping[str, Any],
    passes: Callable[[Plan], Iterator[Plan]],
) -> tuple[_WithMessages, Exchange]:
    """`passes` gives the plan of each generation, from that of the first."""
    unenforced: list[str] = []
    all_strict = TolerantParser.tool_strict_level is api.ToolStrictLevel.PARAMETER
    if all_strict and settings.mode is Mode.GUARD:
        unenforced = await background.run(lambda: make_strict_where_possible(arguments["tools"]))
    first = await plan_request(
        host, settings, serving, request, max_tokens, arguments=arguments, can_retry=True
    )
    apply_sampling(first, request)

    served = copy.copy(serving)
    exchange = set_exchange(served, host, settings, passes(first), raw=False)
    if first.guarded_spec:
        exchange.report.add_unenforced(unenforced)
    if first.guarded_spec or _has_whole_turn_tag(request):
        # Without a parser the renderer builds no structural tag of its own around the request's.
        served.online_renderer = copy.copy(serving.online_renderer)
        served.online_renderer.parser = None
    return served, exchange


def apply_sampling(planned: Plan, request: api.ApiRequest) -> None:
    """Before vLLM derives anything from these values, or echoes them."""
    for name, change in planned.sampling.items():
        setattr(request, name, change.now)


def set_exchange(
    served: _Serving, host: Host, settings: GuardSettings, plans: Iterator[Plan], raw: bool
) -> Exchange:
    search = copy.copy(served).beam_search  # It makes its own requests, which we leave alone.
    exchange = Exchange(served.engine_client, host, settings.mode, plans, raw)

    def beam_search(
        *, prompt: api.EngineInput, params: api.BeamSearchParams, **rest: Any
    ) -> Outputs:
        watcher = exchange.watch(prompt, SamplingParams(n=params.beam_width))
        return exchange.read(watcher, search(prompt=prompt, params=params, **rest))

    vars(served).update(engine_client=exchange, beam_search=beam_search)
    return exchange


def with_report(response: Any, exchange: Exchange) -> Any:
    if not isinstance(response, api.ErrorResponse):
        setattr(response, NAME, exchange.report.to_json())
        if exchange.withheld and (usage := response.usage):
            for name, value in _counting_withheld(dict(usage), exchange).items():
                setattr(usage, name, value)
    return response


def _counting_withheld(usage: Mapping[str, Any], exchange: Exchange) -> dict[str, int]:
    """vLLM counts the tokens that it is handed, and the model has sampled more."""
    counts = usage.keys() & {"completion_tokens", "output_tokens", "total_tokens"}
    return {name: usage[name] + exchange.withheld for name in counts}


def function_fields(tool: Any) -> dict[str, Any]:
    return {"name": tool.name, "parameters": tool.parameters, "strict": tool.strict}


def plain_choice(tool_choice: Any) -> Any:
    return tool_choice if isinstance(tool_choice, str | None) else tool_choice.model_dump()


async def _text_stream(
    chunks: AsyncGenerator[str, None], exchange: Exchange
) -> AsyncGenerator[str, None]:
    """Server-sent events, with the report in the last that holds JSON."""
    ending = []  # These come all at once, after the last token, so holding them delays nothing.
    async with aclosing(chunks):
        async for chunk in chunks:
            if exchange.finished:
                ending.append(chunk)
            else:
                yield chunk
    with_json = [index for index, chunk in enumerate(ending) if chunk.rstrip().endswith("}")]
    for index in with_json if exchange.withheld else with_json[-1:]:
        head, field, text = ending[index].partition("data: ")
        data = json.loads(text)
        if (usage := data.get("usage")) and not data.get("choices"):
            usage |= _counting_withheld(usage, exchange)
        if index == with_json[-1]:
            data[NAME] = exchange.report.to_json()
        ending[index] = f"{head}{field}{json.dumps(data, separators=(',', ':'))}\n\n"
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
