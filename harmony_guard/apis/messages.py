"""Anthropic's Messages."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from simplejson import RawJSON

from harmony_guard.apis import request as common
from harmony_guard.apis.body import load_json
from harmony_guard.apis.reply import REPORT, Failure, Finish, Head, Update, Writer, new_id
from harmony_guard.apis.request import Json, Request, given_fields, member, objects
from harmony_guard.apis.tools import Toolbox
from harmony_guard.parsing.bodies import is_json_object
from harmony_guard.parsing.events import Closed, Delta, Opened
from harmony_guard.parsing.turn import FinishReason, Message, Part
from harmony_guard.prompting.history import History
from harmony_guard.protocol.conversation import Conversation, PastMessage, Role
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.forms import FUNCTION_PREFIX, Channel
from harmony_guard.protocol.prompt_faults import PromptFault

_BILLING = re.compile(r"x-anthropic-billing-header(?::(?: *[\w-]+=[^;\s]*;?)+|.*)\s*")
"""Claude Code's first system line. It changes with each request, and would spoil every cache."""
_TELLS_OF_ERROR = re.compile(r"\s*(<tool_use_)?error\b", re.IGNORECASE)
_CHANGES_OF_TOOLS = ("tool_addition", "tool_removal")
_HOSTED_CALLS = ("server_tool_use", "mcp_tool_use")
_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_ROLES = {
    Role.DEVELOPER: "system",
    Role.USER: "user",
    Role.TOOL: "user",
    Role.ASSISTANT: "assistant",
}
_DELTAS = {
    Part.REASONING: ("thinking_delta", "thinking"),
    Part.CONTENT: ("text_delta", "text"),
    Part.CALL: ("input_json_delta", "partial_json"),
}


def read(body: Mapping[str, Any], history: History) -> Request:
    options, fixes = given_fields(body), history.fixes
    if not (messages := objects(options.pop("messages", None), "messages")):
        raise SpecError("`messages` must hold at least one message")
    system = options.pop("system", None)
    if isinstance(system, str) and (line := _BILLING.match(system)):  # Stock looks in blocks.
        system = system[line.end() :] if fixes.apply(PromptFault.GARBLED_TEXT) else system
    instructions = history.text(system) if isinstance(system, str) else _system(system, history)
    if not instructions and messages[0].get("role") == "system":
        instructions = _system(messages.pop(0).get("content"), history)
    for message in messages:
        _read_message(message, history)
    is_open = history.ends_in_answer() and messages[-1].get("role") == "assistant"

    config = common.take_members(options, "output_config", "format", "effort")
    shape = config.get("format") or options.pop("output_format", None)
    effort, choice = config.get("effort"), options.pop("tool_choice", None)
    match common.take_members(options, "thinking", "type", "budget_tokens"):
        case {"type": "enabled", "budget_tokens": budget}:
            options["thinking_token_budget"] = budget
        case {"type": "disabled" | "between_tools"}:
            effort = "low"  # gpt-oss always reasons.
    if member(choice, "disable_parallel_tool_use"):
        options["parallel_tool_calls"] = False
    if "stop_sequences" in options:
        options["stop"] = options.pop("stop_sequences")
    tools = objects(options.get("tools"), "tools")
    if (wrapped := list(map(taking_an_object, tools))) != tools:
        fixes.apply(PromptFault.HIDDEN_SCHEMA, stock_refuses=True)
        options["tools"] = wrapped
    toolbox = Toolbox.take(options, fixes)
    conversation = Conversation(
        history.finish(),
        tools=toolbox.functions,
        tool_choice=common.read_choice(choice),
        response_format=common.take_format(options, shape),
        **common.take_system(options, instructions or None, effort, history),
        is_open=is_open and fixes.apply(PromptFault.IGNORED_PREFILL),
    )
    return Request(conversation, options)


def taking_an_object(tool: Json) -> Json:
    """A `tool_use` can hold nothing else, so a tool that takes a string gets it as `input`."""
    if member(schema := tool.get("input_schema"), "type") != "string":
        return tool
    members = {"properties": {"input": schema}, "required": ["input"]}
    return tool | {"input_schema": {"type": "object", **members}}


def is_foreign(block: Any) -> bool:
    """Whether it is of a hosted tool, or reasoning in another API's shape. Stock refuses those."""
    kinds = (*_HOSTED_CALLS, "reasoning", "reasoning_text")
    return member(block, "type") in kinds or _is_hosted_result(block)


def _is_hosted_result(block: Any) -> bool:
    return str(member(block, "type")).endswith("_tool_result")


def _hosted_text(content: Any) -> str:
    """Only Anthropic can read the pages that a search has found."""
    if isinstance(content, str):
        return content
    found = content if isinstance(content, list) else [content or {}]
    shown = (
        {k: v for k, v in each.items() if k != "encrypted_content"}
        for each in objects(found, "content")
    )
    return "\n".join(json.dumps(each, ensure_ascii=False) for each in shown)


def _blocks(content: Any) -> list[Json]:
    blocks = [{"text": content}] if isinstance(content, str) else objects(content, "content")
    if changes := [each["type"] for each in blocks if each.get("type") in _CHANGES_OF_TOOLS]:
        raise SpecError(f"a block of the type {changes[0]!r} is not supported; change `tools`")
    return blocks


def _system(content: Any, history: History) -> str:
    """Stock drops a block that opens with the billing line, with all that follows the line."""
    blocks = []
    for block in _blocks(content):
        if not (line := _BILLING.match(text := str(block.get("text")))):
            blocks.append(block)
        elif (rest := text[line.end() :]) and history.fixes.apply(PromptFault.GARBLED_TEXT):
            blocks.append({"text": rest})
    return history.text(blocks)


def _read_message(message: Json, history: History) -> None:
    role, blocks = message.get("role"), _blocks(message.get("content"))
    if role == "assistant":
        if any(map(is_foreign, blocks)):
            history.fixes.apply(PromptFault.GARBLED_TEXT, stock_refuses=True)
        for are_results, group in groupby(blocks, _is_hosted_result):
            if are_results:
                for block in group:
                    history.result(_hosted_text(block.get("content")), block.get("tool_use_id"))
            else:
                history.add_turn(_written(block, history) for block in group)
    elif role == "user":
        for block in blocks:
            if block.get("type") == "tool_result":
                _read_result(block, history)
        if others := [block for block in blocks if block.get("type") != "tool_result"]:
            history.user(others)
    elif role != "system":
        raise SpecError(f"a message has the role {reprlib.repr(role)}; use user or assistant")
    elif text := _system(blocks, history):
        history.instruct(text)


def _written(block: Json, history: History) -> PastMessage:
    if common.is_thought(block):
        return history.thought(common.reasoning_in(block))
    if block.get("type") not in ("tool_use", *_HOSTED_CALLS):
        return history.said([block])
    value = block.get("input") or {}
    arguments, escaped = json.dumps(value, ensure_ascii=False), json.dumps(value)
    if arguments != escaped and not history.fixes.apply(PromptFault.GARBLED_TEXT):
        arguments = escaped
    return history.call(block.get("name"), arguments, block.get("id"))


def _read_result(block: Json, history: History) -> None:
    content = block.get("content")
    text = history.text(content, "\n")
    is_hidden = block.get("is_error") and not _TELLS_OF_ERROR.match(text)
    if is_hidden and history.fixes.apply(PromptFault.GARBLED_TEXT):
        text = f"Error: {text or 'the tool failed.'}"
    history.result(text, block.get("tool_use_id"))
    has_image = isinstance(content, list) and any(member(c, "type") == "image" for c in content)
    if has_image and not history.fixes.is_on:
        history.user("")  # Stock moves it to a message of the user's, which then shows nothing.


def write_request(request: Request) -> Json:
    """The body that says the same, as far as Messages can."""
    conversation, options = request.conversation, common.write_options(request)
    choice, shape = conversation.tool_choice, conversation.response_format
    if name := member(member(choice, "function"), "name"):
        choice = {"type": "tool", "name": name}
    elif choice in ("required", "none"):
        choice = {"type": "any" if choice == "required" else choice}
    if shape:
        schema = member(shape.get("json_schema", shape), "schema")
        if schema is None and shape["type"] != "json_object":
            raise SpecError(f"Messages has no response format of the type {shape['type']!r}")
        shape = {"type": "json_schema", "schema": schema or {"type": "object"}}
    stop, turns = (
        options.pop("stop", None),
        groupby(conversation.messages, lambda m: _ROLES[m.role]),
    )
    body = {
        "system": conversation.instructions,
        "messages": [{"role": role, "content": list(map(_write_block, g))} for role, g in turns],
        "tools": list(map(_write_tool, conversation.tools)) or None,
        "tool_choice": None if choice == "auto" else choice,
        "output_config": given_fields({"format": shape, "effort": conversation.effort}) or None,
        "stop_sequences": [stop] if isinstance(stop, str) else stop,
    }
    return options | given_fields(body)


def _write_tool(function: Mapping[str, Any]) -> Json:
    rest = {key: value for key, value in function.items() if key != "parameters"}
    return rest | {"input_schema": function.get("parameters") or {"type": "object"}}


def _write_block(message: PastMessage) -> Json:
    text, call_id = message.text, message.call_id
    if message.role is Role.TOOL:
        return {"type": "tool_result", "tool_use_id": call_id, "content": text}
    if message.tool:
        name, value = message.tool.removeprefix(FUNCTION_PREFIX), text or "{}"
        value = load_json(value, "the arguments of a past call")
        return {"type": "tool_use", "id": call_id, "name": name, "input": value}
    if message.channel is Channel.ANALYSIS:
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


class MessagesWriter(Writer):
    id_prefix = "msg_"

    def __init__(self, head: Head) -> None:
        super().__init__(head)
        self._blocks = self._calls = 0
        self._opened: Opened | None = None
        self._has_begun = self._is_in_block = self._has_call = False

    def write(self, step: Update) -> list[Json]:
        events = [] if self._has_begun else [{"type": "message_start", "message": self._message()}]
        self._has_begun = True
        for event in step.events:
            if isinstance(event, Opened):
                self._opened = event if self.admit(event) else None
                events += [self._start(event)] if self._opened and event.recipient else ()
            elif isinstance(event, Delta) and event.text and (opened := self._opened):
                events += () if self._is_in_block else [self._start(opened)]
                kind, field = _DELTAS[opened.part]
                events.append(self._event("delta", delta={"type": kind, field: event.text}))
            elif isinstance(event, Closed) and self._is_in_block:
                if event.message.part is Part.REASONING:
                    events.append(
                        self._event("delta", delta={"type": "signature_delta", **_sign()})
                    )
                events.append(self._event("stop"))
                self._is_in_block, self._blocks = False, self._blocks + 1
                self._has_call |= _is_usable_call(event.message)
        if ending := step.ending:
            change = {"delta": self._why_stopped(ending), "usage": self._usage(ending)}
            events += [{"type": "message_delta", **change}]
            events += [{"type": "message_stop", REPORT: ending.report}]
        return events

    def reply(self, steps: Sequence[Update]) -> Json:
        """It can hold only a call whose arguments are an object. The report has the rest."""
        blocks, ending = [], steps[-1].ending
        assert ending is not None
        for message in self.admitted(steps):
            if message.part is not Part.CALL:
                signed = _sign() if message.part is Part.REASONING else {}
                blocks.append(
                    _new_block(message) | {_DELTAS[message.part][1]: message.text} | signed
                )
            elif _is_usable_call(message):
                self._has_call = True  # As raw JSON, none of its numbers is rounded on the way.
                blocks.append(_new_block(message) | {"input": RawJSON(message.text)})
        content = blocks or [{"type": "text", "text": ""}]  # Clients read `content[0]`.
        whole = {"content": content, "usage": self._usage(ending)}
        return self._message() | self._why_stopped(ending) | whole | {REPORT: ending.report}

    def admit(self, opened: Opened | Message) -> bool:
        self._calls += opened.part is Part.CALL
        is_extra = opened.recipient and self._calls > 1 and not self.head.parallel_tool_calls
        return super().admit(opened) and not is_extra

    @staticmethod
    def error(failure: Failure) -> Json:
        status, message, overflow = failure
        kind = _ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error")
        if overflow:  # Claude Code compacts its history on these very words.
            message = "prompt is too long: {} tokens > {} maximum".format(*overflow)
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _start(self, opened: Opened) -> Json:
        self._is_in_block = True
        return self._event("start", content_block=_new_block(opened))

    def _event(self, stage: str, **fields: Any) -> Json:
        return {"type": f"content_block_{stage}", "index": self._blocks, **fields}

    def _message(self) -> Json:
        names = {"id": self.id, "type": "message", "role": "assistant", "model": self.head.model}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return names | empty | {"usage": self._usage(None)}

    def _usage(self, ending: Finish | None) -> Json:
        """Here the input tokens are only those that were not cached."""
        sampled, cached = (ending.sampled, ending.cached) if ending else (0, None)
        counts = {"input_tokens": len(self.head.prompt) - (cached or 0), "output_tokens": sampled}
        return counts | given_fields({"cache_read_input_tokens": cached})

    def _why_stopped(self, ending: Finish) -> Json:
        reason = "stop_sequence" if ending.stop_string else "end_turn"
        if ending.reason is FinishReason.LENGTH:
            reason = "max_tokens"
        elif self._has_call:
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": ending.stop_string}


def _new_block(opened: Opened | Message) -> Json:
    if opened.recipient:
        name = opened.recipient.removeprefix(FUNCTION_PREFIX)
        return {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}
    if opened.part is Part.REASONING:
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _sign() -> Json:
    """It proves nothing, but SDKs send no reasoning back as such without one."""
    return {"signature": new_id("")}


def _is_usable_call(message: Message) -> bool:
    return message.part is Part.CALL and message.complete and is_json_object(message.text)
