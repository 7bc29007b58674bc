"""Our prompt in place of vLLM's, for one request.

vLLM still writes the system message, since its date, default effort and built-in tools are the
server's to say, and it still supplies a stored conversation. It does so for a copy of the
request that has no messages. What we cannot read, it renders or refuses as it always has.
"""

import asyncio
import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from openai_harmony import Message

from harmony_guard.apis.request import EFFORTS
from harmony_guard.apis.routes import MESSAGES
from harmony_guard.apis.tools import Toolbox
from harmony_guard.engines.vllm import compat
from harmony_guard.engines.vllm.api_server.admission import Source
from harmony_guard.engines.vllm.api_server.parser import TolerantParser
from harmony_guard.engines.vllm.compat import api as vllm
from harmony_guard.prompting.fixes import Fixes
from harmony_guard.prompting.messages import developer_messages, past_message, with_identity
from harmony_guard.prompting.tokens import to_tokens
from harmony_guard.protocol.conversation import Conversation, PastMessage, Role
from harmony_guard.protocol.errors import ContextError, SpecError
from harmony_guard.protocol.prompt_faults import PromptFault
from harmony_guard.serving import background, log, metrics
from harmony_guard.serving.prompt import Compose, Prompt
from harmony_guard.serving.settings import GuardSettings, Mode


class _VllmAnswersError(Exception):
    """Holds what vLLM has to say by itself: an error, or a prompt that it was handed."""


class PromptHooks:
    """On a copy of the renderer.

    Args:
        on_faults: told of the prompt's faults.
        must_fit: a prompt that is longer than the context raises ContextError.
    """

    def __init__(
        self,
        renderer: vllm.OnlineRenderer,
        source: Source,
        settings: GuardSettings,
        context: int,
        on_faults: Callable[[Fixes], None] = lambda _: None,
        must_fit: bool = True,
    ) -> None:
        self._renderer, self._source, self._context = renderer, source, context
        self._fix = settings.fixes_prompt and not vllm.has_instructions_in_system_message()
        self._settings, self._on_faults, self._must_fit = settings, on_faults, must_fit
        self._bare = copy.copy(renderer)
        self._bare.parser = None
        compat.wrap(renderer, "_make_request_with_harmony", self._chat)
        compat.wrap(renderer, "_render_responses_with_harmony", self._responses)
        if len(source.body) >= background.QUICK_BYTES:
            compat.wrap(renderer, "render_chat", _on_a_thread)
            compat.wrap(renderer, "render_responses", _on_a_thread)

    def _chat(
        self,
        stock: Callable[..., Any],
        request: vllm.ChatCompletionRequest,
        should_include_tools: bool = True,
        **rest: Any,
    ) -> Any:
        def compose(conversation: Conversation, fixes: Fixes) -> list[Message]:
            resolved = request.reasoning_effort  # For /v1/messages, by the server's flags.
            effort = resolved if resolved in EFFORTS else conversation.effort
            empty = request.model_copy(update={"messages": [], "reasoning_effort": effort})
            system, inputs = stock(empty, False)
            if not system:
                raise _VllmAnswersError((system, inputs))
            if self._source.moves_system and any(
                m.role is Role.DEVELOPER for m in conversation.messages
            ):
                fixes.apply(PromptFault.GARBLED_TEXT)
            shown = conversation if should_include_tools else conversation._replace(tools=())
            with_identity(system[0], conversation)
            return [*system, *self._developer(shown, fixes), *map(past_message, shown.messages)]

        try:
            prompt = self._prompt(compose, request.max_completion_tokens or request.max_tokens)
        except _VllmAnswersError as answer:
            return answer.args[0]
        if prompt is None:
            return stock(request, should_include_tools, **rest)
        return prompt.messages, [self._input(prompt, request.cache_salt, rest.get("tok_params"))]

    def _responses(
        self, stock: Callable[..., Any], request: vllm.ResponsesRequest, **rest: Any
    ) -> Any:
        results: list[vllm.ResponsesRenderResult] = []

        def compose(conversation: Conversation, fixes: Fixes) -> list[Message]:
            hosted = [tool for tool in request.tools if tool.type != "function"]
            effort = {"effort": conversation.effort}
            reasoning = vllm.Reasoning.model_validate(effort) if conversation.effort else None
            fields = {"input": [], "instructions": None, "tools": hosted, "reasoning": reasoning}
            result = self._bare._render_responses_with_harmony(
                request.model_copy(update=fields), **rest | {"previous_messages": None}
            )
            if isinstance(result, vllm.ErrorResponse):
                raise _VllmAnswersError(result)
            results.append(result)
            given: Sequence[Any] = result.messages
            is_blank = request.input == "" and request.previous_input_messages
            new = [] if is_blank else list(map(past_message, conversation.messages))
            system = with_identity(given[0], conversation)
            if stored := rest["previous_messages"]:
                return [*self._follow_up(system, stored, conversation, fixes), *new]
            return [system, *self._developer(conversation, fixes), *given[1:], *new]

        outputs = rest["previous_response_outputs"] or ()
        made = (each for each in outputs if each.type in ("function_call", "custom_tool_call"))
        calls = {each.call_id: Toolbox([]).name_of(each.model_dump()) for each in made}
        try:
            prompt = self._prompt(compose, request.max_output_tokens, calls)
        except _VllmAnswersError as answer:
            return answer.args[0]
        if prompt is None:
            return stock(request, **rest)
        self._renderer.adjust_harmony_request(request)
        limits = request.build_tok_params(self._renderer.model_config)
        engine_input = self._input(prompt, request.cache_salt, limits)
        return replace(results[-1], messages=list(prompt.messages), engine_input=engine_input)

    def _follow_up(
        self, system: Message, stored: Sequence[Message], conversation: Conversation, fixes: Fixes
    ) -> list[Message]:
        """The stored messages, under the system and developer messages of the new request."""
        earlier = self._source.changes.stored
        old, kept = earlier.split(stored)
        earlier.carry_over(old[0], system, has_effort=conversation.effort is not None)
        shown = conversation._replace(instructions=conversation.instructions or kept)
        new = [system, *self._developer(shown, fixes)]
        if kept and conversation.instructions:
            new.append(past_message(PastMessage(Role.DEVELOPER, (kept,))))
        is_same = to_tokens(new) == to_tokens(old)
        is_fixed = not is_same and fixes.apply(PromptFault.STALE_INSTRUCTIONS)
        return [*(new if is_fixed else old), *stored[len(old) :]]

    def _prompt(
        self, compose: Compose, max_tokens: int | None, calls: dict[str, str] | None = None
    ) -> Prompt | None:
        """None leaves it to vLLM."""
        api, body, changes = self._source.api, self._source.body, self._source.changes
        assert api is not None
        try:
            with metrics.contained("prompt", _VllmAnswersError):
                fields = json.loads(body) | changes.stored.fields
                if changes.others.tools and api is not MESSAGES:  # Whose reader wraps some first.
                    fields["tools"] = changes.others.box
                prompt = Prompt(api, fields, self._fix, (), compose, calls)
                # If vLLM renders, only a long body is worth measuring. A token has a byte or more.
                if _is_ours(prompt) or len(body) >= self._context:
                    prompt = self._fitted(prompt, max_tokens or 1)
                self._on_faults(prompt.fixes)
                return prompt if _is_ours(prompt) and prompt.tokens else None
        except ContextError:
            raise
        except SpecError:
            if changes.is_abridged:
                raise
            log.warn("prompt", "a request cannot be read, so vLLM renders or refuses it by itself")
        if changes.is_abridged:
            raise RuntimeError("harmony-guard failed to render this; the server's log says where")
        return None

    def _fitted(self, prompt: Prompt, room: int) -> Prompt:
        try:
            return prompt.within(self._context, room)
        except ContextError:
            asked = prompt.options
            is_cut = "truncate_prompt_tokens" in asked or asked.get("truncation") == "auto"
            if self._must_fit and not is_cut:
                raise
        return prompt

    def _developer(self, conversation: Conversation, fixes: Fixes) -> list[Message]:
        tools = made_strict(conversation.tools, self._settings)
        return developer_messages(conversation._replace(tools=tools), fixes)

    def _input(
        self, prompt: Prompt, cache_salt: str | None, limits: vllm.TokenizeParams | None
    ) -> vllm.EngineInput:
        tokens = vllm.TokensPrompt(prompt_token_ids=prompt.tokens)
        is_only_counted = not self._must_fit and self._source.api is MESSAGES  # As in the gateway.
        if limits is not None and not is_only_counted:  # It truncates if asked to, or refuses.
            limits.apply_post_tokenization(self._renderer.renderer.tokenizer, tokens)
        return vllm.tokens_input(tokens["prompt_token_ids"], cache_salt=cache_salt)


def made_strict(tools: Sequence[Mapping[str, Any]], settings: GuardSettings) -> Sequence[Any]:
    """As `--tool-strict-level` has them."""
    is_on = TolerantParser.tool_strict_level is vllm.ToolStrictLevel.PARAMETER
    if not (is_on and settings.mode is Mode.GUARD):
        return tools
    return [each if each.get("parameters") is None else {**each, "strict": True} for each in tools]


def _is_ours(prompt: Prompt) -> bool:
    return prompt.fixes.is_on or prompt.fixes.changed_prompt


async def _on_a_thread(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For gpt-oss these coroutines await nothing, and would hold up every stream."""
    return await background.run(lambda: asyncio.run(stock(*args, **kwargs)))
