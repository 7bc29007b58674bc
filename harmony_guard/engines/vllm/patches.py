"""The classes of vLLM that harmony-guard patches. `backend` and `scheduler` wrap instances too.

vLLM has no registry of structured-output backends, and no plugin can replace its Harmony
parser. For a model that is not gpt-oss, every wrapper only passes its call on.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.api_server import inputs
from harmony_guard.engines.vllm.compat import engine as vllm
from harmony_guard.engines.vllm.engine_core.backend import Backend
from harmony_guard.engines.vllm.host import inspect_host
from harmony_guard.protocol.vocabulary import linear_encoding
from harmony_guard.serving import log
from harmony_guard.serving.settings import NAME, GuardSettings, Mode


def attach(settings: GuardSettings) -> None:
    """`settings` are those that the environment and the command line give."""
    vllm.add_backend_name(NAME)
    compat.wrap(vllm.StructuredOutputManager, "__init__", _start_engine)
    compat.wrap(vllm.EngineCore, "preprocess_add_request", _admit)
    compat.wrap(vllm.InputProcessor, "__init__", _start_front_end)
    compat.wrap(vllm.InputProcessor, "process_inputs", inputs.process_inputs)
    if line_class := vllm.batch_line_class():
        from harmony_guard.engines.vllm.api_server import batch

        batch.attach(line_class, settings)


@functools.cache
def _attach_front_end() -> None:
    compat.check("api")
    from harmony_guard.engines.vllm.api_server import (
        admission,
        chat,
        completions,
        counting,
        endpoints,
        messages,
        outputs,
        responses,
    )
    from harmony_guard.engines.vllm.compat import api
    from harmony_guard.engines.vllm.offline import llm
    from harmony_guard.serving import metrics

    for owner, name, wrapper in (
        (api.OpenAIServingChat, "_create_chat_completion", endpoints.handler(chat.serve)),
        (api.OpenAIServingResponses, "_create_responses", endpoints.handler(responses.serve)),
        (api.OpenAIServingCompletion, "_create_completion", endpoints.handler(completions.serve)),
        (api.ParserManager, "get_parser", chat.parse_calls),
        (api.OpenAIServingChat, "__init__", chat.deliver_calls),
        (api.anthropic_routes, "JSONResponse", messages.respond),
        (api.AnthropicServingMessages, "count_tokens", counting.count_tokens),
        (api.ServingTokenization, "create_tokenize", counting.count_tokens),
        (api.RequestState, "from_new_request", outputs.start_reading),
        (api.OutputProcessor, "process_outputs", outputs.collect_statuses),
        (api.RequestState, "_new_request_output", outputs.hand_over),
        (api.LLM, "_render_and_add_requests", llm.add_requests),
        (api.LLM, "_add_chat_requests", llm.add_chats),
    ):
        compat.wrap(owner, name, wrapper)
    admission.attach()
    metrics.start_at_zero()
    importlib.import_module("harmony_guard.parsing.schemas")  # Not later, on the event loop.


def _start_engine(
    stock: Callable[..., None], manager: vllm.StructuredOutputManager, vllm_config: vllm.VllmConfig
) -> None:
    """The one object of the engine that is made after plugins load and that has the tokenizer."""
    stock(manager, vllm_config)
    if host := inspect_host(vllm_config, getattr(manager, "tokenizer", None)):
        setattr(manager, NAME, Backend(host, manager, vllm_config))


def _admit(
    stock: Callable[..., Any], core: vllm.EngineCore, request: vllm.EngineCoreRequest
) -> Any:
    backend: Backend | None = getattr(core.structured_output_manager, NAME, None)
    return backend.admit(stock, core, request) if backend else stock(core, request)


def _start_front_end(
    stock: Callable[..., None], processor: vllm.InputProcessor, *args: Any, **kwargs: Any
) -> None:
    """Only a front end makes this object, so the engine and the workers skip the imports."""
    stock(processor, *args, **kwargs)
    if str((config := processor.structured_outputs_config).backend) == NAME:
        # What we leave to vLLM, it must validate as if its backend were the default.
        processor.structured_outputs_config = vllm.replace(config, backend="auto")
    if host := inspect_host(processor.vllm_config, processor.tokenizer):
        try:
            _attach_front_end()
        except Exception as error:
            problem = f"harmony-guard cannot attach to this vLLM's front end: {error}"
            if host.settings.mode is not Mode.OFF:
                raise RuntimeError(problem) from error
            log.logger.warning("%s. Responses will not be repaired.", problem)
        else:
            from harmony_guard.serving.capture_writer import Capture

            if host.settings.mode is not Mode.OFF:
                linear_encoding()  # Not later, on the event loop.
            setattr(processor, NAME, host._replace(capture=Capture.from_environment()))
