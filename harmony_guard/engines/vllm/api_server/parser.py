"""The parser that vLLM calls: it puts a `TurnReader`'s events into vLLM's shapes."""

from collections.abc import Sequence
from typing import Any

import openai_harmony

from harmony_guard.apis.chat import Deltas
from harmony_guard.apis.reply import ReasoningCount
from harmony_guard.engines.vllm.channels import ReadTokens
from harmony_guard.engines.vllm.compat.api import (
    ChatCompletionRequest,
    ChunkResult,
    DeltaMessage,
    FunctionCall,
    HarmonyParser,
    ResponsesRequest,
    Segment,
    make_tool_call_id,
    text_segment,
)
from harmony_guard.parsing.events import Closed, Delta, Event, Opened
from harmony_guard.parsing.turn import Message, Part
from harmony_guard.protocol.faults import Fault, FaultKind
from harmony_guard.protocol.forms import FUNCTION_PREFIX, Channel, write_type
from harmony_guard.protocol.vocabulary import Marker


class TolerantParser(HarmonyParser):
    """For one choice of a chat completion, or for all the turns of one Response."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._open = Opened(Part.REASONING, Channel.ANALYSIS)
        self._reasoning = ReasoningCount()
        # Chat
        self._deltas = Deltas()
        # Responses
        self._held: list[str] = []
        self._bad_arguments = False
        self._cut: list[Segment] = []

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        return self._reasoning.total

    def parse(
        self,
        model_output: str,
        request: ChatCompletionRequest | ResponsesRequest,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, list[FunctionCall] | None]:
        """A whole message is one large delta, so that it cannot differ from the stream."""
        delta = self._chat_delta(model_output_token_ids)
        calls = [
            FunctionCall(name=call.function.name or "", arguments=call.function.arguments or "")
            for call in delta.tool_calls
            if call.function
        ]
        return delta.reasoning, delta.content, calls or None

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: ChatCompletionRequest | ResponsesRequest,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        delta = self._chat_delta(delta_token_ids, request.include_reasoning)
        return delta if delta.model_fields_set else None

    def process_chunk(self, token_ids: Sequence[int]) -> ChunkResult:
        """The Responses API's way in."""
        before, segments = self._reasoning.total, []
        first = token_ids.first_position if isinstance(token_ids, ReadTokens) else 0
        for event in _events(token_ids):
            is_new_token = self._reasoning.follow(event)
            if isinstance(event, Opened):
                self._open = event
            elif isinstance(event, Delta) and _is_builtin(self._open.recipient):
                self._held.append(event.text)
            elif isinstance(event, Delta):
                index = event.position - first if is_new_token and event.position >= first else None
                _, channel, recipient, _ = self._open
                segments.append(text_segment(channel.value, recipient, event.text, index))
            elif isinstance(event, Fault):
                self._bad_arguments |= event.kind is FaultKind.INVALID_ARGUMENTS
            elif isinstance(event, Closed):
                (segments if event.message.complete else self._cut).extend(
                    self._close(event.message)
                )
        return ChunkResult(segments, self._reasoning.total - before)

    def flush(self) -> list[Segment]:
        """vLLM marks the last item incomplete if this returns anything."""
        cut, self._cut, self._bad_arguments = self._cut, [], False
        return cut

    def _chat_delta(self, token_ids: Sequence[int], with_reasoning: bool = True) -> DeltaMessage:
        for event in (events := _events(token_ids)):
            self._reasoning.follow(event)
        delta = self._deltas.write(events)
        if not with_reasoning:
            delta.pop("reasoning", None)
        for call in delta.get("tool_calls", ()):
            call |= {"id": make_tool_call_id()} if "id" in call else {}
        return DeltaMessage(**delta)

    def _close(self, message: Message) -> list[Segment]:
        channel, recipient = message.channel.value, message.recipient
        held, self._held = self._held, []
        if _is_builtin(recipient) and (self._bad_arguments or not message.complete):
            # vLLM would run it. A built-in's call is held back so that it can become reasoning.
            channel, recipient = Channel.ANALYSIS.value, None
        if not message.text and not (recipient and message.complete):
            return []
        completed = openai_harmony.Message.from_role_and_content(
            openai_harmony.Role.ASSISTANT, message.text
        ).with_channel(channel)
        if recipient:
            # It goes into the next prompt of a tool loop, so it has the repaired header.
            completed.recipient = recipient
            if content_type := message.content_type:
                completed.content_type = write_type(content_type, Marker.CONSTRAIN.text)
        unsent = "".join(held) if message.text else _NoText()
        text = [Segment(channel, recipient, unsent)] if unsent else []
        return [*text, Segment(channel, recipient, "", completed)]


class _NoText(str):
    """vLLM announces an item of a stream only at a delta that is true."""

    def __bool__(self) -> bool:
        return True


def _events(token_ids: Sequence[int]) -> list[Event]:
    if not isinstance(token_ids, ReadTokens):
        raise TypeError("these token ids did not come through a `GuardedClient`")
    return token_ids.events


def _is_builtin(recipient: str | None) -> bool:
    return recipient is not None and not recipient.startswith(FUNCTION_PREFIX)
