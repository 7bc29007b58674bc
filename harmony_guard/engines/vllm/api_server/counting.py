"""`/tokenize` and `/v1/messages/count_tokens`, of the prompt that the model would be given."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.api_server import admission
from harmony_guard.engines.vllm.api_server.prompts import PromptHooks
from harmony_guard.engines.vllm.compat import api
from harmony_guard.serving.settings import Mode, with_mode_flag


async def count_tokens(
    stock: Callable[..., Any],
    serving: api.AnthropicServingMessages | api.ServingTokenization,
    request: Any,
    raw_request: Any = None,
) -> Any:
    host = raw_request and admission.host_of(raw_request)
    if host and (source := await admission.source_of(serving, raw_request)).api:
        fields = source.fields

        def render(stock: Callable[..., Any], chat: api.ChatCompletionRequest, **rest: Any) -> Any:
            if fields.get("tool_choice") == "none":  # `/tokenize` drops it, and it can hide tools.
                chat.tool_choice = "none"
            return stock(chat, **rest)

        with suppress(ValueError, TypeError, AttributeError):  # vLLM ignores these fields here.
            settings = host.settings.for_request(with_mode_flag(fields.get("vllm_xargs"), fields))
            if settings.mode is not Mode.OFF:
                serving = copy.copy(serving)
                renderer = serving.online_renderer = copy.copy(serving.online_renderer)
                renderer.parser = None  # It would build a grammar that nothing uses.
                PromptHooks(renderer, source, settings, host.max_model_len, must_fit=False)
                compat.wrap(renderer, "render_chat", render)
    return await stock(serving, request, raw_request)
