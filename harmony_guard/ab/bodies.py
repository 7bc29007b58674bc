"""Saved request bodies of any of the three APIs. A run stores and grades them as chat."""

from typing import Any

from harmony_guard.apis import chat
from harmony_guard.apis.request import (
    Json,
    as_function,
    given_fields,
    member,
    objects,
    read_choice,
    take_format,
)
from harmony_guard.apis.responses import STORED_ON_SERVER
from harmony_guard.apis.routes import CHAT, api_of
from harmony_guard.apis.tools import HOSTED_TOOLS, Toolbox
from harmony_guard.prompting.fixes import Fixes
from harmony_guard.prompting.history import History
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.serving.capture_format import as_captured
from harmony_guard.serving.offer import read_offer

_NOT_IN_CHAT = {
    *("include", "store", "background", "truncation", "max_tool_calls", "top_logprobs"),
    *("metadata", "service_tier", "context_management"),
}
"""None of them changes what the model reads or writes."""
_LIMITS = ("max_output_tokens", "max_completion_tokens")
"""Other names for `max_tokens`. As on a server, the last of them counts."""


def unwrap(record: Any) -> Any:
    """The request in a batch line, a log record or a capture record. Raises ValueError."""
    if captured := as_captured(record):
        return captured.request
    match record:
        case {"body": dict(body)} | {"request": dict(body)} if "messages" not in record:
            return body | {key: record[key] for key in ("group", "expect") if key in record}
    return record


def spec_of(body: Json) -> TurnSpec:
    """What a request offers, as a server reads it. It needs no messages. Raises SpecError."""
    tools = given_fields(body).get("tools", body.get("functions"))
    if not isinstance(tools, list | None):
        raise SpecError("`tools` must be a list")
    choice = read_choice(body.get("tool_choice"))
    if any(member(tool, "type") in ("namespace", "custom") for tool in tools or ()):
        toolbox = Toolbox(objects(tools, "tools"), has_namespaces=True)
        tools, choice = toolbox.functions + toolbox.hosted, toolbox.choice(choice)
    nested = (member(body.get(field), "format") for field in ("text", "output_config"))
    shapes = (*nested, body.get("output_format"), body.get("response_format"))
    shape = next((each for each in shapes if each is not None), None)
    structured = {"structured_outputs": body.get("structured_outputs") or {}}
    return read_offer(
        {
            "tools": list(map(_tool, tools or ())),
            "builtin_tools": body.get("builtin_tools"),
            "tool_choice": choice,
            "response_format": take_format(structured, shape),
        }
    ).checked()


def to_chat(body: Json) -> Json:
    """A chat request stays as it is. Raises ValueError for what cannot be sent."""
    body = given_fields(body)
    if (api := api_of(body)) is CHAT:
        for name in filter(body.__contains__, _LIMITS):
            body["max_tokens"] = body.pop(name)
        return body
    if field := next((field for field in STORED_ON_SERVER if field in body), None):
        raise ValueError(f"`{field}` refers to what a server has stored, so it cannot be replayed")
    written = chat.write_request(api.read(body, History(Fixes())))
    if (hosted := written.pop(HOSTED_TOOLS, None)) and "tools" not in written:
        raise ValueError(f"a tool has the type {hosted[0]['type']!r}; only functions can be sent")
    return {name: value for name, value in written.items() if name not in _NOT_IN_CHAT}


def text_of(message: Json) -> str:
    return History(Fixes()).text(message.get("content"))


def _tool(tool: Any) -> Any:
    is_foreign = isinstance(tool, dict) and tool.keys() & {"input_schema", "inputSchema"}
    return as_function(tool) if is_foreign else tool
