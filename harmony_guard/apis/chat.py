"""OpenAI's chat completions."""

import json
import reprlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from harmony_guard.apis import request as common
from harmony_guard.apis.reply import REPORT, Failure, Finish, Head, Update, Writer, new_id
from harmony_guard.apis.request import INSTRUCTING, Json, Request, given_fields, objects
from harmony_guard.apis.tools import Toolbox, chat_call, fields_of
from harmony_guard.parsing.events import Delta, Event, Opened
from harmony_guard.parsing.turn import FinishReason, Part
from harmony_guard.prompting.fixes import Fixes
from harmony_guard.prompting.history import History
from harmony_guard.protocol.conversation import Alias, Conversation, PastMessage, Role
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.forms import FUNCTION_PREFIX, Channel
from harmony_guard.protocol.prompt_faults import PromptFault


def read(body: Mapping[str, Any], history: History) -> Request:
    options, fixes = given_fields(body), history.fixes
    if not (messages := objects(options.pop("messages", None), "messages")):
        raise SpecError("`messages` must hold at least one message")
    instructions = None
    if messages[0].get("role") in INSTRUCTING:
        instructions = history.text(_content(messages.pop(0), fixes))
    _read_messages(messages, history)
    is_open = bool(options.pop("continue_final_message", False)) and history.ends_in_answer()
    if is_open:
        options.pop("add_generation_prompt", None)
    if "max_completion_tokens" in options:
        options["max_tokens"] = options.pop("max_completion_tokens")
    toolbox = Toolbox.take(options, fixes)
    conversation = Conversation(
        history.finish(),
        tools=toolbox.functions,
        tool_choice=toolbox.choice(options.pop("tool_choice", None)),
        response_format=common.take_format(options, options.pop("response_format", None)),
        **common.take_system(options, instructions, options.pop("reasoning_effort", None), history),
        is_open=is_open and fixes.apply(PromptFault.IGNORED_PREFILL),
        aliases=toolbox.aliases,
    )
    return Request(conversation, options)


def _read_messages(messages: Sequence[Json], history: History) -> None:
    listed = (objects(message.get("tool_calls") or None, "tool_calls") for message in messages)
    calls = [list(map(_call, each)) for each in listed]
    # Stock finds a result's tool by the last call with its id, although ids may repeat.
    last_names = {call_id: name for own in calls for name, _, call_id, _ in own}
    names: dict[Any, Any] = {}
    for message, own_calls in zip(messages, calls, strict=True):
        role, content = message.get("role"), _content(message, history.fixes)
        if role == "assistant":
            names |= {call_id: name for name, _, call_id, _ in own_calls}
            said = _written(message, content, history)
            history.add_turn([*said, *(history.call(*each) for each in own_calls)])
        elif role == "tool":
            call_id = _id(message.get("tool_call_id"))
            is_misnamed = call_id is not None and names.get(call_id) != last_names.get(call_id)
            name = last_names[call_id] if is_misnamed else message.get("name")
            history.result(history.text(content), call_id, name, is_misnamed)
        elif role == "user":
            history.user(content)
        elif role in INSTRUCTING:
            history.instruct(history.text(content))
        elif role is None:
            raise SpecError("a message cannot be rendered: it has no 'role'")
        else:
            raise SpecError(f"a message has the role {reprlib.repr(role)}, which gpt-oss lacks")


def _call(call: Json) -> tuple[Any, Any, str | None, bool]:
    """The arguments of `History.call`."""
    if call.get("type") == "custom":
        custom = fields_of(call)
        return custom.get("name"), custom.get("input"), _id(call.get("id")), False
    function = call.get("function", call)
    name, arguments = (common.member(function, field) for field in ("name", "arguments"))
    if not isinstance(arguments, str | None):  # As a chat template takes them.
        arguments = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
    return name, arguments or "", _id(call.get("id")), True


def _id(given: Any) -> str | None:
    return str(given) if isinstance(given, str | int) else None


def _written(message: Json, content: Any, history: History) -> list[PastMessage]:
    """The reasoning and the text. Stock reads no `thinking`, and takes any `text` for speech."""
    parts = content if isinstance(content, list) else []
    thoughts = list(filter(common.is_thought, parts))
    text = message.get("reasoning") or message.get("reasoning_content")
    other = message.get("thinking") or [
        each for part in thoughts if (each := history.text(common.reasoning_in(part)))
    ]
    is_misread = (other and not text) or any("text" in part for part in thoughts)
    is_fixed = is_misread and history.fixes.apply(PromptFault.GARBLED_TEXT)
    if thoughts:
        content = [
            part
            for part in parts
            if not common.is_thought(part) or ("text" in part and not is_fixed)
        ]
    return [history.thought(text or (other if is_fixed else None)), history.said(content)]


def _content(message: Json, fixes: Fixes) -> Any:
    if message.get("function_call"):
        raise SpecError("a message's function_call is not supported; use tool_calls")
    content = message.get("content") or None
    if not content and message.get("refusal") and fixes.apply(PromptFault.GARBLED_TEXT):
        return message["refusal"]
    kinds = [common.member(part, "type") for part in content] if isinstance(content, list) else []
    if "text" not in kinds and ("input_text" in kinds or "output_text" in kinds):
        # Parts as Responses has them. Stock drops them from a result, and refuses them elsewhere.
        stock_refuses = message.get("role") != "tool"
        return content if fixes.apply(PromptFault.GARBLED_TEXT, stock_refuses) else None
    return content


def write_request(request: Request) -> Json:
    """The body that says the same, as far as chat can."""
    conversation = request.conversation
    instructions = [{"role": "system", "content": conversation.instructions}]
    messages = instructions if conversation.instructions else []
    for is_assistants, group in groupby(conversation.messages, lambda m: m.role is Role.ASSISTANT):
        messages += (_write_turns if is_assistants else _write_inputs)(group)
    is_default = conversation.tool_choice == "auto" or (
        conversation.tool_choice == "none" and not conversation.tools  # Chat refuses it so.
    )
    body = {
        "messages": messages,
        "tools": [{"type": "function", "function": tool} for tool in conversation.tools] or None,
        "tool_choice": None if is_default else conversation.tool_choice,
        "response_format": conversation.response_format,
        "reasoning_effort": conversation.effort,
    }
    if conversation.is_open:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return common.write_options(request) | given_fields(body)


def _write_inputs(messages: Iterable[PastMessage]) -> Iterator[Json]:
    for message in messages:
        call = {"tool_call_id": message.call_id} if message.role is Role.TOOL else {}
        yield {"role": message.role.value, **call, "content": message.text}


def _write_turns(messages: Iterable[PastMessage]) -> Iterator[Json]:
    """An answer ends a turn. Within one, each field holds its messages as a reply would."""
    turn: Json = {}
    for message in messages:
        if message.tool:
            function = {
                "name": message.tool.removeprefix(FUNCTION_PREFIX),
                "arguments": message.text,
            }
            call = {"id": message.call_id, "type": "function", "function": function}
            turn.setdefault("tool_calls", []).append(call)
        else:
            field = "reasoning" if message.channel is Channel.ANALYSIS else "content"
            turn[field] = f"{turn[field]}\n{message.text}" if field in turn else message.text
        if message.channel is Channel.FINAL:
            yield {"role": "assistant"} | turn
            turn = {}
    if turn:
        yield {"role": "assistant", "content": ""} | turn


class Deltas:
    """For one choice. A whole message is one large delta, so it cannot differ from the stream."""

    def __init__(self, with_reasoning: bool = True, parallel_calls: bool = True) -> None:
        self._with_reasoning, self._parallel_calls = with_reasoning, parallel_calls
        self._part = Part.REASONING
        self._calls = 0
        self._has_text: set[Part] = set()
        self._separator = ""

    def write(self, events: Iterable[Event]) -> Json:
        delta: Json = {}
        texts: list[str] = []
        for event in events:
            if isinstance(event, Delta):
                texts.append(event.text)
            elif isinstance(event, Opened):
                self._add("".join(texts), delta)
                texts.clear()
                self._open(event, delta)
        self._add("".join(texts), delta)
        return delta

    @property
    def _is_shown(self) -> bool:
        if self._part is Part.CALL:
            return self._parallel_calls or self._calls == 1
        return self._with_reasoning or self._part is Part.CONTENT

    def _open(self, opened: Opened, delta: Json) -> None:
        self._part = opened.part
        self._separator = "\n" if opened.part in self._has_text else ""
        self._calls += bool(opened.recipient)
        if opened.recipient and self._is_shown:
            function = {"name": opened.recipient.removeprefix(FUNCTION_PREFIX), "arguments": ""}
            call = {"id": new_id("call_"), "type": "function", "function": function}
            delta.setdefault("tool_calls", []).append({"index": self._calls - 1, **call})

    def _add(self, text: str, delta: Json) -> None:
        if not text or not self._is_shown:
            return
        if self._part is Part.CALL:
            earlier = {"index": self._calls - 1, "function": {"arguments": ""}}
            delta.setdefault("tool_calls", [earlier])[-1]["function"]["arguments"] += text
        else:
            field = self._part.value
            delta[field] = delta.get(field, "") + self._separator + text
            self._has_text.add(self._part)
            self._separator = ""


class CustomCalls:
    """Rewrites the calls to custom tools, in the messages or the deltas of one choice at a time."""

    def __init__(self, aliases: Mapping[str, Alias]) -> None:
        self._aliases, self._is_custom = aliases, False

    def rewrite(self, call: Json) -> Json:
        if name := call["function"].get("name"):
            self._is_custom = name in self._aliases
        return chat_call(call) if self._is_custom else call

    def apply(self, delta: Json) -> Json:
        if self._aliases and "tool_calls" in delta:
            delta["tool_calls"] = list(map(self.rewrite, delta["tool_calls"]))
        return delta


class ChatWriter(Writer):
    id_prefix, names_events = "chatcmpl-", False

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._created = int(time.time())
        self._deltas = [
            Deltas(head.include_reasoning, head.parallel_tool_calls) for _ in range(head.n)
        ]
        self._custom = CustomCalls(head.conversation.aliases)
        self._begun = -1
        """The last choice that has had a chunk."""

    def write(self, step: Update) -> list[Json]:
        head, (index, events, tokens, ending) = self.head, step
        delta = _under_both_names(self._custom.apply(self._deltas[index].write(events)))
        if index > self._begun:
            delta = {"role": "assistant"} | delta
        elif not (delta or ending or (tokens and head.return_token_ids)):
            return []
        kind = "chat.completion.chunk"
        chunks = [self._object(kind, [self._choice(index, tokens, ending, delta=delta)])]
        chunks[0] |= self._prompt_ids() if self._begun < 0 else {}
        self._begun = index
        if ending and index == head.n - 1:
            if head.include_usage:
                chunks.append(self._object(kind, []) | {"usage": self._usage(ending)})
            chunks[-1][REPORT] = ending.report
        return chunks

    def reply(self, steps: Sequence[Update]) -> Json:
        choices = []
        for index, group in groupby(steps, lambda step: step.choice):
            own = list(group)
            message = {"role": "assistant", "content": None, "reasoning": None}
            whole = self._deltas[index].write(event for step in own for event in step.events)
            for call in self._custom.apply(whole).get("tool_calls", ()):
                del call["index"]
            tokens, ending = [token for step in own for token in step.tokens], own[-1].ending
            choices.append(
                self._choice(index, tokens, ending, message=_under_both_names(message | whole))
            )
        assert ending is not None
        reply = self._object("chat.completion", choices) | self._prompt_ids()
        return reply | {"usage": self._usage(ending), REPORT: ending.report}

    @staticmethod
    def error(failure: Failure) -> Json:
        kind = "invalid_request_error" if failure.status < 500 else "server_error"
        return {"error": {"message": failure.message, "type": kind, "code": failure.status}}

    def _choice(
        self, index: int, tokens: Sequence[int], ending: Finish | None, **body: Json
    ) -> Json:
        reason = ending and ending.reason
        if reason is FinishReason.TOOL_CALLS and common.member(
            self.head.conversation.tool_choice, "function"
        ):
            reason = FinishReason.STOP  # As OpenAI and vLLM have it for a named tool.
        choice = {"index": index, **body, "finish_reason": reason and reason.value}
        if ending and ending.reason is not FinishReason.LENGTH:
            choice["stop_reason"] = ending.stop_string
        return choice | ({"token_ids": tokens} if self.head.return_token_ids else {})

    def _object(self, kind: str, choices: list[Json]) -> Json:
        names = {"id": self.id, "object": kind, "created": self._created}
        return names | {"model": self.head.model, "choices": choices}

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.head.prompt} if self.head.return_token_ids else {}

    def _usage(self, ending: Finish) -> Json:
        counts = {"prompt_tokens": len(self.head.prompt), "completion_tokens": ending.sampled}
        cached = None if ending.cached is None else {"cached_tokens": ending.cached}
        return counts | {
            "total_tokens": sum(counts.values()),
            "prompt_tokens_details": cached,
            "completion_tokens_details": {"reasoning_tokens": ending.reasoning},
        }


def _under_both_names(message: Json) -> Json:
    """vLLM's clients read `reasoning`, and those of llama.cpp and SGLang `reasoning_content`."""
    return (
        message | {"reasoning_content": message["reasoning"]} if "reasoning" in message else message
    )
