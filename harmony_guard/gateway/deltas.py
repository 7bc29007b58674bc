"""The parser's events in the shapes of a chat completion."""

import secrets
from collections.abc import Iterable
from typing import Any

from harmony_guard.parsing.events import Delta, Event, Opened
from harmony_guard.parsing.turn import Part
from harmony_guard.protocol.forms import FUNCTION_PREFIX


class DeltaWriter:
    """For one choice. A whole message is one large delta, so it cannot differ from the stream."""

    def __init__(self, with_reasoning: bool, parallel_calls: bool) -> None:
        self._with_reasoning, self._parallel_calls = with_reasoning, parallel_calls
        self._part = Part.REASONING
        self._calls = 0
        self._has_text: set[Part] = set()
        self._separator = ""

    def delta(self, events: Iterable[Event]) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        for event in events:
            if isinstance(event, Opened):
                self._open(event, delta)
            elif isinstance(event, Delta) and event.text and self._is_shown:
                self._write(event.text, delta)
        return delta

    def message(self, events: Iterable[Event]) -> dict[str, Any]:
        message = {"role": "assistant", "content": None, "reasoning": None, **self.delta(events)}
        for call in message.get("tool_calls") or ():
            del call["index"]
        return message

    @property
    def _is_shown(self) -> bool:
        if self._part is Part.CALL:
            return self._parallel_calls or self._calls == 1
        return self._with_reasoning or self._part is Part.CONTENT

    def _open(self, opened: Opened, delta: dict[str, Any]) -> None:
        self._part = opened.part
        self._separator = "\n" if opened.part in self._has_text else ""
        self._calls += bool(opened.recipient)
        if opened.recipient and self._is_shown:
            function = {"name": opened.recipient.removeprefix(FUNCTION_PREFIX), "arguments": ""}
            call = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
            delta.setdefault("tool_calls", []).append({"index": self._calls - 1, **call})

    def _write(self, text: str, delta: dict[str, Any]) -> None:
        if self._part is Part.CALL:
            earlier = {"index": self._calls - 1, "function": {"arguments": ""}}
            delta.setdefault("tool_calls", [earlier])[-1]["function"]["arguments"] += text
        else:
            field = self._part.value
            delta[field] = delta.get(field, "") + self._separator + text
            self._has_text.add(self._part)
            self._separator = ""
