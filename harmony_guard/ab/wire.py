"""Chat completions and Responses, as JSON: what to send for a trial, and how to read the reply."""

from dataclasses import dataclass, field
from typing import Any

from harmony_guard.ab.outcome import STOP_STRING, Outcome
from harmony_guard.ab.plan import Arm
from harmony_guard.serving.prompts import reasoning_of, text_of

_NAME = "harmony_guard"
_RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed")
_RESPONSE_OPENS = ("response.created", "response.in_progress")


def in_arm(request: dict[str, Any], arm: Arm, sampling_policy: bool) -> dict[str, Any]:
    """A chat request, with what puts it in the arm."""
    xargs = request.get("vllm_xargs", {}) | {_NAME: "off" if arm.is_stock else arm.value}
    if not arm.is_stock and not sampling_policy:
        xargs[f"{_NAME}_sampling"] = "off"
    request = request | {"vllm_xargs": xargs}
    if arm is Arm.STRICT_TOOLS and request.get("tools"):
        request["tools"] = [
            {"type": "function", "function": _function(tool) | {"strict": True}}
            for tool in request["tools"]
        ]
    return request


def to_responses(request: dict[str, Any]) -> dict[str, Any]:
    """The same request for `/v1/responses`. Fields that both APIs share pass as they are."""
    body: dict[str, Any] = request | {"store": False}
    body["input"] = [item for message in body.pop("messages") for item in _items(message)]
    if "max_tokens" in body:
        body["max_output_tokens"] = body.pop("max_tokens")
    if "reasoning_effort" in body:
        body["reasoning"] = {"effort": body.pop("reasoning_effort")}
    if "tools" in body:
        body["tools"] = [{"type": "function"} | _function(tool) for tool in body["tools"]]
    if isinstance(choice := body.get("tool_choice"), dict) and "function" in choice:
        body["tool_choice"] = {"type": "function"} | choice["function"]
    if shape := body.pop("response_format", None):
        body["text"] = {"format": {"type": shape["type"]} | shape.get("json_schema", {})}
    return body


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in tool.get("function", tool).items() if key != "type"}


def _items(message: dict[str, Any]) -> list[dict[str, Any]]:
    text = text_of(message)
    if message["role"] == "tool":
        call_id = message.get("tool_call_id")
        return [{"type": "function_call_output", "call_id": call_id, "output": text}]
    items: list[dict[str, Any]] = []
    if thought := reasoning_of(message):
        parts = [{"type": "reasoning_text", "text": thought}]
        items.append({"type": "reasoning", "id": "rs", "summary": [], "content": parts})
    if text or message["role"] != "assistant":
        items.append({"role": message["role"], "content": text})
    for call in message.get("tool_calls") or []:
        items.append({"type": "function_call", "call_id": call.get("id"), **call["function"]})
    return items


@dataclass
class Received:
    """Gathers a whole response or the events of a stream, from either API."""

    outcome: Outcome = field(default_factory=Outcome)
    prompt_tokens: int | None = None
    text: str = ""
    """All the text of a Responses reply, in order."""
    started: bool = False
    finished: bool = False
    always_cut: bool = False
    """In every attempt, the stream broke off after its output had begun."""

    def feed(self, data: Any) -> None:
        """Data from neither API raises ValueError, LookupError, TypeError or AttributeError."""
        if (kind := data.get("type")) in _RESPONSE_ENDS:
            data = data["response"]
        if report := data.get(_NAME):
            self.outcome.report = {**report}
        if error := data.get("error") or (kind == "error" and data):
            self.outcome.error = str(error.get("message") if isinstance(error, dict) else error)
            self.finished = True
        elif data.get("object") == "response":
            self._read_response(data)
        elif kind is not None:
            self.started |= kind not in _RESPONSE_OPENS
        else:
            self.prompt_tokens = self.prompt_tokens or len(data.get("prompt_token_ids") or ())
            for choice in data["choices"]:
                self._read_choice(choice)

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
