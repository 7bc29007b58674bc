"""The three APIs, by their paths or by the look of a saved body."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from harmony_guard.apis import chat, messages, responses
from harmony_guard.apis.reply import Writer
from harmony_guard.apis.request import Json, Request, given_fields, member
from harmony_guard.prompting.history import History


class Api(NamedTuple):
    path: str
    read: Callable[[Mapping[str, Any], History], Request]
    writer: type[Writer]


CHAT = Api("/v1/chat/completions", chat.read, chat.ChatWriter)
RESPONSES = Api("/v1/responses", responses.read, responses.ResponsesWriter)
MESSAGES = Api("/v1/messages", messages.read, messages.MessagesWriter)
APIS = (CHAT, RESPONSES, MESSAGES)
COUNT_TOKENS = f"{MESSAGES.path}/count_tokens"

_ANTHROPIC_FIELDS = {"system", "stop_sequences", "thinking", "output_config", "output_format"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_ANTHROPIC_CHOICES = ("auto", "any", "none", "tool")


def api_at(path: str) -> Api | None:
    """A server may have a prefix before its routes."""
    path = path.partition("?")[0].replace(COUNT_TOKENS, MESSAGES.path)
    return next((api for api in APIS if path.endswith(api.path)), None)


def api_of(body: Mapping[str, Any]) -> Api:
    """Chat, unless the body shows otherwise."""
    body = given_fields(body)
    if "messages" not in body:
        return RESPONSES if "input" in body else CHAT
    sent = _objects(body["messages"])
    if any(m.get("role") in ("tool", "developer") or m.get("tool_calls") for m in sent) or any(
        "function" in tool for tool in _objects(body.get("tools"))
    ):
        return CHAT
    blocks = (b for m in sent for b in _objects(m.get("content")))
    is_anthropic = (
        not _ANTHROPIC_FIELDS.isdisjoint(body)
        or any("input_schema" in tool for tool in _objects(body.get("tools")))
        or any(b.get("type") in _ANTHROPIC_BLOCKS or "cache_control" in b for b in blocks)
        or member(body.get("tool_choice"), "type") in _ANTHROPIC_CHOICES
    )
    return MESSAGES if is_anthropic else CHAT


def _objects(items: Any) -> list[Json]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
