"""`LLM`'s own methods: each output gets a report, and `chat` gets our prompt."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from harmony_guard.apis.request import Json, given_fields
from harmony_guard.apis.routes import CHAT
from harmony_guard.decoding.sampling import RECOMMENDED
from harmony_guard.engines.conversations import read_tools
from harmony_guard.engines.vllm.api_server.inputs import BadRequestError
from harmony_guard.engines.vllm.api_server.outputs import TrackedRequest
from harmony_guard.engines.vllm.channels import EnginePlan
from harmony_guard.engines.vllm.compat import api
from harmony_guard.engines.vllm.compat.engine import SamplingParams, VLLMClientError
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.params import params_for, raw_request, warn_of_changes
from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.errors import ContextError, SpecError
from harmony_guard.protocol.prompt_faults import PromptFault
from harmony_guard.serving import log, metrics
from harmony_guard.serving.planner import TurnRequest, plan
from harmony_guard.serving.prompt import Prompt
from harmony_guard.serving.report import Report
from harmony_guard.serving.settings import NAME, Mode

_HIDDEN_BY_TEMPLATE = {PromptFault.HIDDEN_SCHEMA, PromptFault.HIDDEN_FORMAT}
"""The other faults are those of vLLM's server."""


def host_of(llm: api.LLM) -> Host | None:
    return getattr(llm.llm_engine.input_processor, NAME, None)


def new_report(host: Host, mode: Mode, body: Json, params: SamplingParams) -> Report:
    """If the host captures turns, it has them as those of a request with this `body`."""
    if host.capture is None:
        return Report(mode)
    body = (
        given_fields({name: getattr(params, name) for name in (*RECOMMENDED, "max_tokens")}) | body
    )
    route = CHAT.path if "messages" in body else "/v1/completions"
    sent = json.dumps(body, default=str).encode()
    return Report(mode, host.capture.recorder(route, sent, waits=True))


def add_chats(stock: Callable[..., Any], llm: api.LLM, *args: Any, **kwargs: Any) -> Any:
    """vLLM renders a conversation without its params, which hold the mode. So that is put off."""
    if host_of(llm):
        served = copy.copy(llm)
        vars(served).update(_preprocess_chat_one=partial(_Chat, llm))
        llm = served
    return stock(llm, *args, **kwargs)


def add_requests(
    stock: Callable[..., Any],
    llm: api.LLM,
    prompts: Iterable[Any],
    params: Sequence[Any],
    **rest: Any,
) -> Any:
    if (host := host_of(llm)) is None:
        return stock(llm, prompts, params, **rest)
    own = list(params)

    def planned() -> Iterator[api.EngineInput]:
        """vLLM takes each prompt before it looks at its params."""
        for index, given in enumerate(prompts):
            tracked = None
            try:
                with metrics.contained("input", VLLMClientError):
                    given, tracked = _track(host, given, own[index])
            except SpecError as error:
                raise BadRequestError(str(error)) from None
            if tracked:
                own[index] = params_for(tracked.plan, tracked.params, tracked.number)
            yield given.by_template() if isinstance(given, _Chat) else given

    return stock(llm, planned(), own, **rest)


class _Chat:
    """A conversation of `LLM.chat`, with the options for its template."""

    def __init__(self, llm: api.LLM, messages: Any, **options: Any) -> None:
        self._llm, self._options = llm, options
        self.by_template = partial(llm._preprocess_chat_one, messages, **options)
        self.body: Json = {"messages": messages}
        self.faults: list[dict[str, object]] = []

    def render(self, request: TurnRequest, context: int) -> tuple[Any, TurnRequest]:
        """The prompt, and the request with the tools. What we cannot read is the template's."""
        try:
            prompt = self._read(request)
            offer = prompt.conversation.offer
            # With no `tools`, the text of the prompt may still offer some.
            if offer["tools"] and not request.wants_scores:
                tools = {name: offer[name] for name in ("tools", "builtin_tools")}
                given = request.arguments
                request = request._replace(
                    arguments=tools | dict(given or {}), is_literal=bool(given)
                )
            has_template = self._options["chat_template"] or self._llm.chat_template
            ends_alike = prompt.conversation.is_open != self._options["add_generation_prompt"]
            if request.settings.fixes_prompt and ends_alike and not has_template:
                with suppress(ContextError):  # The template's prompt may be shorter.
                    return self._as_input(prompt.within(context)), request
            hidden = (
                () if has_template else _HIDDEN_BY_TEMPLATE & {k for k, _ in prompt.fixes.found}
            )
            self.faults = [{"kind": kind.value, "fixed": False} for kind in sorted(hidden)]
        except SpecError:
            log.warn("prompt", "a conversation cannot be read, so the chat template renders it")
        return self.by_template(), request

    def _read(self, request: TurnRequest) -> Prompt:
        options = self._options
        variables = given_fields(options["chat_template_kwargs"] or {})
        shape = request.response_format or (request.arguments or {}).get("response_format")
        fields = {
            "tools": read_tools(options["tools"] or variables.pop("tools", None)),
            "response_format": shape,
            "reasoning_effort": variables.pop("reasoning_effort", None),
            "continue_final_message": options["continue_final_message"] or None,
        }
        builtins = variables.pop("builtin_tools", ())
        self.body |= given_fields(fields | {"chat_template_kwargs": variables or None})
        return Prompt(CHAT, self.body, True, builtins)

    def _as_input(self, prompt: Prompt) -> api.EngineInput:
        renderer, tokens = self._llm.renderer, api.TokensPrompt(prompt_token_ids=prompt.tokens)
        asked = self._options["tokenization_kwargs"] or {}
        limits = renderer.default_chat_tok_params.with_kwargs(**asked)
        limits.apply_post_tokenization(renderer.tokenizer, tokens)
        self.faults, kept = prompt.fixes.to_json(), tokens["prompt_token_ids"]
        return api.tokens_input(kept, prompt=spell(kept))


def _track(host: Host, given: Any, params: object) -> tuple[Any, TrackedRequest | None]:
    """The prompt, and None if no turn of it is to be read."""
    if not isinstance(params, SamplingParams) or EnginePlan.of(params):
        return given, None
    settings = host.settings.for_request(params.extra_args)
    if settings.mode is Mode.OFF:
        return given, None
    chat = given if isinstance(given, _Chat) else None
    request = raw_request(host, settings, params, ())
    prompt, request = chat.render(request, host.max_model_len) if chat else (given, request)
    tokens = prompt.get("prompt_token_ids") or []
    planned = plan(request._replace(prompt=tokens, room=host.room(tokens, params.max_tokens)))
    if planned.settings.mode is Mode.OFF and not chat:
        return prompt, None
    warn_of_changes(planned)
    report = new_report(host, settings.mode, chat.body if chat else {"prompt": tokens}, params)
    report.add_plan(planned)
    report.prompt = chat.faults if chat else []
    tracked = TrackedRequest(planned, params, tokens)
    tracked.on_end = partial(_add_report, report, host.max_model_len)
    return prompt, tracked


def _add_report(
    report: Report, context: int, tracked: TrackedRequest, output: api.RequestOutput
) -> None:
    with metrics.contained("parser"):
        for choice in output.outputs:
            if tracked.plan.settings.mode is Mode.OFF:
                report.add_unread_turn(tracked.plan.stood_down)
                continue
            reader = tracked.reader(choice.index)
            reader.feed(choice.token_ids)
            reader.end_generation(tracked.status(choice.index), context)
            reader.finish(ended=bool(reader.stops.matched))
            report.add_turn(choice.index, reader, output.request_id)
        setattr(output, NAME, report.to_json())
