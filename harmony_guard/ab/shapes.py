"""Request bodies of the Responses and the Anthropic Messages API, as chat requests."""

import json
import reprlib
from collections.abc import Iterator
from typing import Any

from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving.captured import as_captured
from harmony_guard.serving.offer import read_offer

_Body = dict[str, Any]

_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
}
_NOT_IN_CHAT = {
    *("input", "instructions", "text", "reasoning", "include", "store", "background"),
    *("truncation", "max_tool_calls", "top_logprobs", "metadata", "service_tier"),
    *("system", "thinking", "output_config", "output_format", "context_management"),
}
_STORED_ON_SERVER = ("previous_response_id", "conversation", "prompt")
_ANTHROPIC_FIELDS = {"system", "stop_sequences", "thinking", "output_config", "output_format"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_ANTHROPIC_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def unwrap(record: Any) -> Any:
    """The request in a batch line, a log record or a capture record. Raises ValueError."""
    if captured := as_captured(record):
        return captured.request
    match record:
        case {"body": dict(body)} | {"request": dict(body)} if "messages" not in record:
            return body | {key: record[key] for key in ("group", "expect") if key in record}
    return record


def spec_of(body: _Body) -> TurnSpec:
    """What a request of any of the three APIs offers, as a server reads it. Raises SpecError."""
    arguments = {"tools": body.get("functions"), "builtin_tools": body.get("builtin_tools")}
    arguments |= _offer(body)
    if not isinstance(arguments["tools"], list | None):
        raise SpecError("`tools` must be a list")
    spec, obstacle, _ = read_offer(arguments)
    if obstacle:
        raise obstacle[1]
    assert spec is not None
    return spec


def to_chat(body: _Body) -> _Body:
    """A chat request stays as it is. Raises ValueError for what chat cannot express."""
    chat = {key: value for key, value in body.items() if value is not None}
    is_responses = "input" in chat and "messages" not in chat
    if is_responses or _is_anthropic(chat):
        messages = _from_responses(chat) if is_responses else _from_anthropic(chat)
        added = {"messages": list(messages)} | _offer(chat) | _effort(chat)
        chat = {key: value for key, value in chat.items() if key not in _NOT_IN_CHAT} | added
        if tools := chat.pop("tools", None):
            chat["tools"] = list(map(_chat_tool, tools)) if isinstance(tools, list) else tools
        elif chat.get("tool_choice") in ("auto", "none"):
            del chat["tool_choice"]  # Chat refuses it without tools.
    for name, in_chat in _RENAMED.items():
        if name in chat:
            chat[in_chat] = chat.pop(name)
    return chat


def _is_anthropic(body: _Body) -> bool:
    """A body with no such sign means the same in chat."""
    blocks = (b for m in _objects(body.get("messages")) for b in _objects(m.get("content")))
    choice = body.get("tool_choice")
    return "messages" in body and (
        not _ANTHROPIC_FIELDS.isdisjoint(body)
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(b.get("type") in _ANTHROPIC_BLOCKS or "cache_control" in b for b in blocks)
        or (isinstance(choice, dict) and choice.get("type") in (*_ANTHROPIC_CHOICES, "tool"))
    )


def _objects(items: Any) -> list[_Body]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _offer(body: _Body) -> _Body:
    tools = body.get("tools")
    offer = {
        "tools": list(map(_tool, tools)) if isinstance(tools, list) else tools,
        "tool_choice": _choice(body.get("tool_choice")),
        "response_format": _response_format(body),
    }
    return {key: value for key, value in offer.items() if value is not None}


def _tool(tool: Any) -> Any:
    """MCP and Anthropic have their own names for a function's `parameters`."""
    match tool:
        case {"inputSchema": schema} | {"input_schema": schema}:
            kept = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
            return kept | {"parameters": schema}
    return tool


def _chat_tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or "function" in tool:
        return tool
    if (kind := tool.get("type", "function")) != "function":
        raise ValueError(f"a tool has the type {reprlib.repr(kind)}; only functions can be sent")
    fields = ("name", "description", "parameters", "strict")
    return {"type": kind, "function": {k: tool[k] for k in fields if tool.get(k) is not None}}


def _choice(choice: Any) -> Any:
    match choice:
        case {"type": "auto" | "any" | "none" as kind}:
            return _ANTHROPIC_CHOICES[kind]
        case {"type": "tool" | "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
    return choice


def _response_format(body: _Body) -> Any:
    match body:
        case (
            {"text": {"format": dict(shape)}}
            | {"output_config": {"format": dict(shape)}}
            | {"output_format": dict(shape)}
        ):
            if shape.get("type") != "json_schema" or "json_schema" in shape:
                return shape
            schema = {key: value for key, value in shape.items() if key != "type"}
            return {"type": "json_schema", "json_schema": {"name": "answer"} | schema}
    return body.get("response_format")


def _effort(body: _Body) -> _Body:
    fields = {}
    match body:
        case {"reasoning": {"effort": str(effort)}} | {"output_config": {"effort": str(effort)}}:
            fields["reasoning_effort"] = effort
    match body.get("thinking"):
        case {"type": "enabled", "budget_tokens": budget}:
            fields["thinking_token_budget"] = budget
        case {"type": "disabled"}:
            fields["reasoning_effort"] = "low"  # gpt-oss always reasons.
    return fields


def _from_responses(body: _Body) -> list[_Body]:
    if field := next((field for field in _STORED_ON_SERVER if field in body), None):
        raise ValueError(f"`{field}` refers to what a server has stored, so it cannot be replayed")
    messages = [_message("system", body["instructions"])] if body.get("instructions") else []
    items = body["input"]
    for item in items if isinstance(items, list) else [{"role": "user", "content": items}]:
        match item:
            case {"type": "function_call", "name": name, "arguments": arguments}:
                _add_call(messages, item.get("call_id"), name, arguments)
            case {"type": "function_call_output", "output": output}:
                messages.append(_message("tool", output) | {"tool_call_id": item.get("call_id")})
            case {"type": "reasoning"}:
                _add(messages, "reasoning", _text(item.get("content") or item.get("summary")))
            case {"role": "assistant", "content": content}:
                _add(messages, "content", _text(content))
            case {"role": role, "content": content}:
                messages.append(_message(role, content))
            case _:
                raise ValueError(f"`input` holds {_kind(item)}, which chat cannot express")
    return messages


def _from_anthropic(body: _Body) -> Iterator[_Body]:
    if body.get("system"):
        yield _message("system", body["system"])
    if not isinstance(body["messages"], list):
        raise ValueError("`messages` must be a list")
    for message in body["messages"]:
        match message:
            case {"role": role, "content": [*blocks]}:
                yield from _from_blocks(role, blocks)
            case _:
                yield message


def _from_blocks(role: Any, blocks: list[Any]) -> list[_Body]:
    messages: list[_Body] = []
    for block in blocks:
        match block:
            case {"type": "tool_use", "name": name}:
                arguments = json.dumps(block.get("input") or {}, ensure_ascii=False)
                _add_call(messages, block.get("id"), name, arguments)
            case {"type": "tool_result"}:
                result = _message("tool", block.get("content"))
                messages.append(result | {"tool_call_id": block.get("tool_use_id")})
            case {"type": "thinking" | "redacted_thinking"}:
                _add(messages, "reasoning", _text(block.get("thinking")))
            case _:
                _add(messages, "content", _text([block]), role)
    return messages


def _message(role: Any, content: Any) -> _Body:
    return {"role": role, "content": _text(content)}


def _last_message(messages: list[_Body], role: Any) -> _Body:
    """Chat has one message for all consecutive text and calls of one role."""
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": ""})
    return messages[-1]


def _add(messages: list[_Body], field: str, text: str, role: Any = "assistant") -> None:
    if text:
        message = _last_message(messages, role)
        message[field] = message.get(field, "") + text


def _add_call(messages: list[_Body], call_id: Any, name: Any, arguments: Any) -> None:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    _last_message(messages, "assistant").setdefault("tool_calls", []).append(call)


def _text(content: Any) -> str:
    if isinstance(content, str | None):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case _:
                raise ValueError(f"a message holds {_kind(part)}, and gpt-oss reads only text")
    return "".join(texts)


def _kind(item: Any) -> str:
    kind = item.get("type") if isinstance(item, dict) else None
    return f"an item of the type {reprlib.repr(kind)}" if kind else reprlib.repr(item)
