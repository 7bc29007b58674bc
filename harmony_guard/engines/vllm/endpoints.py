"""The HTTP endpoints, in modes `guard` and `repair`.

Each runs vLLM's own handler on a shallow copy of the serving object, which has our parser and
an `Exchange` for its engine. In mode `off` the handler runs on the original, and nothing differs.
"""

import asyncio
import copy
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMValidationError
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from harmony_guard.engines.vllm import metrics, replies, requests
from harmony_guard.engines.vllm.exchange import Exchange
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.metrics import Outcome
from harmony_guard.engines.vllm.options import Mode, Options, with_mode_flag
from harmony_guard.engines.vllm.params import apply_sampling_policy
from harmony_guard.engines.vllm.parser import TolerantParser
from harmony_guard.engines.vllm.plan import Plan, plan_for, spec_arguments
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.prompt import open_message

Handler = Callable[[Any, Any, Any], Awaitable[Any]]
Endpoint = Callable[[Host, Options, Any, Any], Awaitable[Any]]
"""Takes the serving object and the request. Returns the copy that is to serve it."""


async def serve(
    endpoint: Endpoint, handler: Handler, host: Host, serving: Any, request: Any, raw_request: Any
) -> Any:
    options, served = host.options, None
    try:
        with metrics.contained("request"):
            request.vllm_xargs = with_mode_flag(request.vllm_xargs, request.model_extra or {})
            options = host.options.for_request(request.vllm_xargs)
            if options.mode is Mode.OFF:
                metrics.REQUESTS.labels(Mode.OFF, Outcome.UNREAD).inc()
            else:
                served = await endpoint(host, options, serving, request)
        reply = await handler(served or serving, request, raw_request)
    except SpecError as error:
        metrics.REQUESTS.labels(options.mode, Outcome.REJECTED).inc()
        raise VLLMValidationError(f"harmony-guard: {error}") from None
    if served is None or endpoint is responses or isinstance(reply, ErrorResponse):
        return reply
    report_on = replies.text_stream if isinstance(reply, AsyncGenerator) else replies.with_report
    return report_on(reply, served.engine_client)


async def chat(host: Host, options: Options, serving: Any, request: Any) -> Any:
    """Also `/v1/messages`, which vLLM turns into a chat completion."""
    if request.tool_choice is None and request.tools:
        request.tool_choice = "auto"
    served, _ = await _with_messages(
        host, options, serving, request, requests.chat_arguments(request)
    )
    served.parser_cls, served.enable_auto_tools = TolerantParser, True
    return served


async def responses(host: Host, options: Options, serving: Any, request: Any) -> Any:
    history = serving.msg_store.get(request.previous_response_id, ())
    arguments = requests.responses_arguments(request, serving.tool_server, history)
    served, exchange = await _with_messages(host, options, serving, request, arguments)
    if arguments["builtin_tools"]:
        exchange.next_spec = _plan(options, requests.after_a_call(arguments), request).spec
    served.parser = TolerantParser

    # A background response outlives its handler, so the reply is mended where it is made.
    async def full_generator(*args: Any, **kwargs: Any) -> Any:
        response = await serving.responses_full_generator(*args, **kwargs)
        failed = isinstance(response, ErrorResponse)
        return response if failed else replies.with_report(response, exchange)

    def stream_generator(*args: Any, **kwargs: Any) -> Any:
        events = type(served).responses_stream_generator(served, *args, **kwargs)
        return replies.event_stream(events, exchange)

    served.responses_full_generator = full_generator
    served.responses_stream_generator = stream_generator
    return served


async def completions(host: Host, options: Options, serving: Any, request: Any) -> Any:
    """Only the rendered prompts show whether this is Harmony at all."""
    served = copy.copy(serving)
    _set_exchange(served, Exchange(serving.engine_client, host, Plan(options), raw=True))

    async def render(request: Any) -> Any:
        inputs = await serving.render_completion_request(request)
        if isinstance(inputs, ErrorResponse):
            return inputs
        prompts = [engine_input.get("prompt_token_ids") or [] for engine_input in inputs]
        if harmony := [prompt for prompt in prompts if open_message(prompt) is not None]:
            plan = _plan(options, spec_arguments(request.vllm_xargs, harmony[0]), request)
            await requests.check(plan)
            _set_exchange(served, Exchange(serving.engine_client, host, plan, raw=True))
            if len(harmony) == len(prompts):  # Or else `Exchange` applies it prompt by prompt.
                _apply_sampling_policy(plan, served, request)
        return inputs

    served.render_completion_request = render
    return served


async def _with_messages(
    host: Host, options: Options, serving: Any, request: Any, arguments: dict[str, Any]
) -> tuple[Any, Exchange]:
    unenforced: list[str] = []
    plan = _plan(options, arguments, request)
    masked = plan.options.mode is Mode.GUARD
    if masked and TolerantParser.tool_strict_level is ToolStrictLevel.PARAMETER:
        tools = arguments["tools"]
        unenforced = await asyncio.to_thread(requests.make_strict_where_possible, tools)
        plan = _plan(options, arguments, request)
    await requests.check(plan)

    served, exchange = copy.copy(serving), Exchange(serving.engine_client, host, plan)
    _set_exchange(served, exchange)
    if masked or requests.is_whole_turn_tag(request.extract_structured_outputs()):
        # Without a parser the renderer builds no structural tag of its own around the request's.
        served.online_renderer = copy.copy(serving.online_renderer)
        served.online_renderer.parser = None
    exchange.report.add_unenforced(unenforced)
    _apply_sampling_policy(plan, served, request)
    return served, exchange


def _plan(options: Options, arguments: dict[str, Any], request: Any) -> Plan:
    return plan_for(options, arguments, request, request.extract_structured_outputs())


def _set_exchange(served: Any, exchange: Exchange) -> None:
    def beam_search(*, prompt: Any, params: Any, **kwargs: Any) -> Any:
        unwatched = copy.copy(served)
        unwatched.engine_client = exchange.engine
        beams = type(served).beam_search(unwatched, prompt=prompt, params=params, **kwargs)
        return exchange.read_beams(beams, prompt, params.beam_width)

    served.engine_client, served.beam_search = exchange, beam_search


def _apply_sampling_policy(plan: Plan, served: Any, request: Any) -> None:
    """Here None still means that the client left a value unset."""
    changes = apply_sampling_policy(plan, request, served.default_sampling_params)
    served.engine_client.report.add_sampling_changes(changes)
