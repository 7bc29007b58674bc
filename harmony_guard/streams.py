"""Readers for text that holds a series of things: JSON values, and server-sent events."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_DECODER = json.JSONDecoder()
_BETWEEN = re.compile(r"[\s,]*")


class Unreadable(NamedTuple):
    """A part of the text that does not hold what it should."""

    line: int
    cause: str


def json_values(text: str, line: int = 1) -> Iterator[tuple[int, Any]]:
    """Each value with its line. The last is an `Unreadable` if the JSON is broken."""
    text, start, end = text.rstrip(), 0, 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            below = text.count("\n", start, error.pos)
            place = f"line {line + below}, " * bool(below) + f"column {error.colno}"
            cause = f"not valid JSON at {place}: {error.msg.removesuffix(' at')}"
            value, end = Unreadable(line, cause), len(text)
        except (ValueError, RecursionError):
            cause = "the JSON is nested too deeply, or has too long a number"
            value, end = Unreadable(line, cause), len(text)
        yield line, value


def event_data(text: str) -> str:
    """The JSON in one line of server-sent events. Empty if it holds none."""
    return text[5:] if text.startswith("data:") and text[5:].strip() != "[DONE]" else ""
