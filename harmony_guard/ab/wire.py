"""The three APIs, as JSON: what to send for a trial, and how to read the reply."""

import json
from dataclasses import dataclass, field
from typing import Any

from harmony_guard.ab.outcome import STOP_STRING, Outcome
from harmony_guard.ab.plan import Arm
from harmony_guard.apis import chat, messages, responses
from harmony_guard.apis.request import read_function
from harmony_guard.prompting.fixes import Fixes
from harmony_guard.prompting.history import History

_NAME = "harmony_guard"
_RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed")
_RESPONSE_OPENS = ("response.created", "response.in_progress", "ping")


def in_arm(request: dict[str, Any], arm: Arm, sampling_policy: bool) -> dict[str, Any]:
    """A chat request, with what puts it in the arm."""
    xargs = request.get("vllm_xargs", {}) | {_NAME: arm.mode}
    if arm is Arm.STOCK_PROMPT:
        xargs[f"{_NAME}_prompt"] = "report"
    if not arm.is_stock and not sampling_policy:
        xargs[f"{_NAME}_sampling"] = "off"
    request = request | {"vllm_xargs": xargs}
    if arm is Arm.STRICT_TOOLS and request.get("tools"):
        request["tools"] = [
            {"type": "function", "function": read_function(tool) | {"strict": True}}
            for tool in request["tools"]
        ]
    return request


def translate(request: dict[str, Any], api: str) -> dict[str, Any]:
    """The same request for `responses` or `messages`. Fields that they share pass as they are."""
    read = chat.read(request, History(Fixes()))
    if api == "messages":
        return messages.write_request(read)
    return responses.write_request(read) | {"store": False}


@dataclass
class Received:
    """Gathers a whole response or the events of a stream, from any API."""

    outcome: Outcome = field(default_factory=Outcome)
    prompt_tokens: int | None = None
    text: str = ""
    """All the text of a Responses or Messages reply, in order."""
    started: bool = False
    finished: bool = False
    always_cut: bool = False
    """In every attempt, the stream broke off after its output had begun."""

    def feed(self, data: Any) -> None:
        """Data from no API raises ValueError, LookupError, TypeError or AttributeError."""
        if (kind := data.get("type")) in _RESPONSE_ENDS:
            data = data["response"]
        if report := data.get(_NAME):
            self.outcome.report = {**report}
        if error := data.get("error") or (kind == "error" and data):
            self.outcome.error = str(error.get("message") if isinstance(error, dict) else error)
            self.finished = True
        elif data.get("object") == "response":
            self._read_response(data)
        elif str(kind).startswith(("message", "content_block")):
            self._read_message(data)
        elif kind is not None:
            self.started |= kind not in _RESPONSE_OPENS
        else:
            self.prompt_tokens = self.prompt_tokens or len(data.get("prompt_token_ids") or ())
            for choice in data["choices"]:
                self._read_choice(choice)
            if sampled := (data.get("usage") or {}).get("completion_tokens"):
                self.outcome.output_tokens = int(sampled)  # The ids leave out withheld calls.

    def _read_choice(self, choice: dict[str, Any]) -> None:
        outcome, message = self.outcome, choice.get("message") or choice.get("delta") or {}
        if (ids := choice.get("token_ids")) is not None:
            outcome.token_ids = outcome.token_ids or []
            outcome.token_ids += map(int, ids)
            outcome.output_tokens += len(ids)
            self.started |= bool(ids)
        outcome.content += message.get("content") or ""
        for place, call in enumerate(message.get("tool_calls") or ()):
            if (index := call.get("index", place)) >= len(outcome.calls):
                outcome.calls.append({"name": "", "arguments": ""})
                index = -1
            for part in ("name", "arguments"):
                outcome.calls[index][part] += (call.get("function") or {}).get(part) or ""
        if reason := choice.get("finish_reason"):
            cut = isinstance(choice.get("stop_reason"), str)
            outcome.finish_reason, self.finished = STOP_STRING if cut else reason, True

    def _read_response(self, response: dict[str, Any]) -> None:
        for item in response["output"]:
            text = "".join(part.get("text") or "" for part in item.get("content") or ())
            self.text += text + (item.get("arguments") or "")
            if item["type"] == "message":
                self.outcome.content += text
            elif item["type"] == "function_call":
                self.outcome.calls.append({part: item[part] for part in ("name", "arguments")})
        if response.get("status") == "cancelled":
            self.outcome.finish_reason = "abort"
        self.prompt_tokens = response["usage"]["input_tokens"]
        self.outcome.output_tokens = response["usage"]["output_tokens"]
        self.finished = True

    def _read_message(self, data: dict[str, Any]) -> None:
        """A whole message, or an event of its stream."""
        outcome, data = self.outcome, data.get("message", data)
        for block in data.get("content") or [data.get("content_block") or data.get("delta") or {}]:
            if block.get("type") == "tool_use":
                whole = json.dumps(block["input"]) if "content" in data else ""
                outcome.calls.append({"name": block["name"], "arguments": whole})
            elif "partial_json" in block:
                outcome.calls[-1]["arguments"] += block["partial_json"]
            outcome.content += block.get("text") or ""
            self.text += block.get("text") or block.get("thinking") or ""
        usage = data.get("usage") or {}
        cached = (usage.get(f"cache_{how}_input_tokens") or 0 for how in ("read", "creation"))
        self.prompt_tokens = usage.get("input_tokens", 0) + sum(cached) or self.prompt_tokens
        outcome.output_tokens = usage.get("output_tokens", outcome.output_tokens)
        self.started |= data["type"].startswith("content_block")
        self.finished |= data["type"] == "message_stop" or bool(data.get("stop_reason"))
