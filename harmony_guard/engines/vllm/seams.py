"""Every place where harmony-guard reaches into vLLM, with the reason for each.

vLLM has no registry of structured-output backends, and no plugin can replace its Harmony
parser, so a few functions are wrapped. Each is checked before any is touched. For a model that
is not gpt-oss, every wrapper only passes its call on.
"""

import functools
import importlib
import inspect
import pkgutil
import typing
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from harmony_guard.engines.vllm import log
from harmony_guard.engines.vllm.options import NAME, PLANNED_KEY, WATCHED_KEY, Mode

if TYPE_CHECKING:
    from vllm.sampling_params import SamplingParams

    from harmony_guard.engines.vllm.backend import Backend
    from harmony_guard.engines.vllm.host import Host

_MANAGER = "vllm.v1.structured_output:StructuredOutputManager"
_CORE = "vllm.v1.engine.core:EngineCore"
_INPUTS = "vllm.v1.engine.input_processor:InputProcessor"
_PARAMS = "vllm.sampling_params:SamplingParams"
_CHAT = "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat"
_RESPONSES = "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"
_COMPLETIONS = "vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion"
_MESSAGES = "vllm.entrypoints.anthropic.serving:AnthropicServingMessages"
_DETOKENIZER = "vllm.v1.engine.detokenizer:IncrementalDetokenizer"

# What must exist, with the parameters that a function must start with.
_ENGINE_SEAMS = {
    f"{_MANAGER}.__init__": "self vllm_config",
    f"{_MANAGER}.grammar_init": "self request",
    f"{_MANAGER}.accept_tokens": "self request new_token_ids",
    f"{_CORE}.preprocess_add_request": "self request",
    f"{_INPUTS}.__init__": "self vllm_config",
    f"{_INPUTS}.process_inputs": "self request_id prompt params",
    f"{_PARAMS}._stop_token_ids_set": "",
    f"{_PARAMS}._all_stop_token_ids": "",
    "vllm.sampling_params:StructuredOutputsParams._backend": "",
}
_FRONT_END_SEAMS = {
    f"{_DETOKENIZER}.from_new_request": "tokenizer request",
    f"{_CHAT}.create_chat_completion": "self request raw_request",
    f"{_RESPONSES}.create_responses": "self request raw_request",
    f"{_COMPLETIONS}.create_completion": "self request raw_request",
    f"{_MESSAGES}.messages_full_converter": "self generator",
    # `endpoints` replaces these on its copy of a serving object.
    f"{_CHAT}.beam_search": "self prompt request_id params",
    f"{_RESPONSES}.responses_full_generator": "self request",
    f"{_RESPONSES}.responses_stream_generator": "self request",
    f"{_COMPLETIONS}.render_completion_request": "self request",
    # `TolerantParser` overrides these.
    "vllm.parser.harmony:HarmonyParser.process_chunk": "self token_ids",
    "vllm.parser.harmony:HarmonyParser.flush": "self",
}


def is_guarded(params: "SamplingParams") -> bool:
    """Whether the backend masks the request that has these params."""
    return params.structured_outputs is not None and params.structured_outputs._backend == NAME


def attach() -> None:
    """Raises, having changed nothing, if vLLM is not as expected."""
    _check(_ENGINE_SEAMS)
    _accept_backend_name()
    _wrap(f"{_MANAGER}.__init__", _start_engine)
    _wrap(f"{_CORE}.preprocess_add_request", _admit)
    _wrap(f"{_INPUTS}.__init__", _start_front_end)
    _wrap(f"{_INPUTS}.process_inputs", _check_input)


def _accept_backend_name() -> None:
    """The option's type is a Literal of vLLM's own backends."""
    from pydantic.dataclasses import rebuild_dataclass
    from vllm.config import StructuredOutputsConfig

    config: Any = StructuredOutputsConfig
    field = config.__dataclass_fields__["backend"]
    names = typing.Literal[(*typing.get_args(field.type), NAME)]  # type: ignore[valid-type]
    field.type = config.__annotations__["backend"] = names
    config.__pydantic_fields__["backend"].annotation = names
    rebuild_dataclass(config, force=True)


def _start_engine(stock: Callable[..., None], manager: Any, vllm_config: Any) -> None:
    """The one object of the engine that is made after plugins load and that has the tokenizer."""
    from harmony_guard.engines.vllm.backend import Backend, Grammar, failure_note
    from harmony_guard.engines.vllm.host import inspect_host

    stock(manager, vllm_config)
    host = inspect_host(vllm_config, getattr(manager, "tokenizer", None))
    if host is None:
        return
    manager.harmony_guard = Backend(host, in_lockstep=not manager._use_async_grammar_compilation)
    stock_init, stock_accept = manager.grammar_init, manager.accept_tokens

    def grammar_init(request: Any) -> None:
        """`_admit` has started the compile. vLLM's interface would not show it the prompt."""
        if not is_guarded(request.sampling_params):
            stock_init(request)

    def accept_tokens(request: Any, new_token_ids: list[int]) -> bool:
        """Only sampled tokens come through here, never drafts. False would fail the request."""
        accepted: bool = stock_accept(request, new_token_ids)
        if accepted and not request.is_finished():
            return True
        grammar = getattr(request.structured_output_request, "grammar", None)
        if not isinstance(grammar, Grammar):
            return accepted
        if not accepted:
            grammar.give_up()
        watched = WATCHED_KEY in (request.sampling_params.extra_args or ())
        if grammar.failure and watched and request.is_finished():
            request.stop_reason = failure_note(grammar.failure, request.stop_reason)
        return True

    manager.grammar_init, manager.accept_tokens = grammar_init, accept_tokens


def _admit(stock: Callable[..., Any], core: Any, request: Any) -> Any:
    """Every front end's requests pass here, the Rust one's too, with their prompt and limits."""
    backend: Backend | None = getattr(core.structured_output_manager, NAME, None)
    admission = backend and backend.admit(request)
    if not admission:
        return stock(core, request)

    from vllm.sampling_params import StructuredOutputsParams

    params = request.sampling_params = admission.params
    # vLLM derives these once, and in a single process never again.
    params._stop_token_ids_set = frozenset(params.stop_token_ids or ())
    params._all_stop_token_ids = params._all_stop_token_ids | params._stop_token_ids_set
    if admission.grammar is None:
        return stock(core, request)
    params.structured_outputs = StructuredOutputsParams(grammar=NAME)
    params.structured_outputs._backend = NAME
    request.reasoning_ended = True  # Mask from the first token.
    admitted, wave = stock(core, request)
    admitted.structured_output_request.grammar = admission.grammar
    return admitted, wave


def _start_front_end(stock: Callable[..., None], inputs: Any, *args: Any, **kwargs: Any) -> None:
    """Only a front end makes this object, so the engine and the workers skip the imports."""
    from vllm.config import replace

    from harmony_guard.engines.vllm.host import inspect_host

    stock(inputs, *args, **kwargs)
    if inputs.structured_outputs_config.backend == NAME:
        # What we leave to vLLM, it must validate as if its backend were the default.
        inputs.structured_outputs_config = replace(inputs.structured_outputs_config, backend="auto")
    if host := inspect_host(inputs.vllm_config, inputs.tokenizer):
        try:
            _attach_front_end()
        except Exception as error:
            problem = f"harmony-guard cannot attach to this vLLM's front end: {error}"
            if host.options.mode is not Mode.OFF:
                raise RuntimeError(problem) from error
            log.logger.warning("%s. Responses will not be repaired.", problem)
        else:
            inputs.harmony_guard = host


def _check_input(
    stock: Callable[..., Any],
    inputs: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """vLLM validates here, and would refuse schemas and thinking budgets that we can enforce."""
    host: Host | None = getattr(inputs, NAME, None)
    if host and isinstance(prompt, dict) and not kwargs.get("resumable"):
        from harmony_guard.engines.vllm.front_end import check_params

        params = check_params(host, params, prompt.get("prompt_token_ids"))
    return stock(inputs, request_id, prompt, params, *args, **kwargs)


@functools.cache
def _attach_front_end() -> None:
    _check(_FRONT_END_SEAMS)
    from harmony_guard.engines.vllm import endpoints, front_end, metrics, replies

    def handler(endpoint: endpoints.Endpoint) -> Callable[..., Any]:
        async def handle(stock: Any, serving: Any, request: Any, raw_request: Any = None) -> Any:
            host = getattr(serving.input_processor, NAME, None)
            if host is None:
                return await stock(serving, request, raw_request)
            return await endpoints.serve(endpoint, stock, host, serving, request, raw_request)

        return handle

    def convert(stock: Any, serving: Any, generator: Any) -> Any:
        """vLLM's converter drops unknown fields, and raises on the arguments of a cut call."""
        return replies.anthropic_message(functools.partial(stock, serving), generator)

    def detokenizer(stock: Any, tokenizer: Any, request: Any) -> Any:
        """vLLM looks for stop strings here, and ends the request if it finds one."""
        made, params = stock(tokenizer, request), request.sampling_params
        if tokenizer is None or not params.stop or PLANNED_KEY not in (params.extra_args or ()):
            return made
        return front_end.AnswerStops(made, params, request.prompt_token_ids)

    _wrap(f"{_CHAT}.create_chat_completion", handler(endpoints.chat))
    _wrap(f"{_RESPONSES}.create_responses", handler(endpoints.responses))
    _wrap(f"{_COMPLETIONS}.create_completion", handler(endpoints.completions))
    _wrap(f"{_MESSAGES}.messages_full_converter", convert)
    _wrap(f"{_DETOKENIZER}.from_new_request", detokenizer)
    metrics.start_at_zero()
    importlib.import_module("harmony_guard.parsing.schemas")  # Not later, on the event loop.


def _check(seams: dict[str, str]) -> None:
    for name, parameters in seams.items():
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise RuntimeError(f"{name} is missing ({error})") from error
        expected = parameters.split()
        if expected and list(inspect.signature(found).parameters)[: len(expected)] != expected:
            raise RuntimeError(f"{name} no longer takes ({', '.join(expected)})")


def _wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a method by `wrapper`, which gets the original as its first argument."""
    path, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(path)
    stock = getattr(owner, attribute)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, attribute, staticmethod(wrapped) if inspect.ismethod(stock) else wrapped)
