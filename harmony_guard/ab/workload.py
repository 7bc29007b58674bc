"""The requests of a comparison, and reading them from a user's file."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harmony_guard.ab.errors import RunError
from harmony_guard.files import display_name, printable, read_text
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.streams import Unreadable, json_values

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SET_BY_THE_RUN = (
    *("model", "seed", "n", "stream", "stream_options", "request_id"),
    *("guided_decoding", "guided_decoding_backend"),
    "include_reasoning",  # vLLM withholds the token ids when this is false
)
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_LOOKS_LIKE_JSON = re.compile(
    r"""\A\s*(?:\{\s*["']|\[\s*[\[\]{"])|^\s*\{.*"(?:messages|body)"\s*:""", re.MULTILINE
)
_REMARK = re.compile(r"^[ \t]*(?:#|//|```).*", re.MULTILINE)
"""A comment or a Markdown fence. No line of JSON can start like one."""
_MAX_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class Case:
    request: dict[str, Any]
    """A chat completion request, without the fields that the run sets."""
    group: str | None = None
    expect: dict[str, Any] | None = None
    """The right `tool` (None for a plain answer), and perhaps some of its `arguments`."""

    @cached_property
    def spec(self) -> TurnSpec:
        """What every arm's turn is graded against."""
        fields = ("tools", "tool_choice", "response_format")
        return TurnSpec(**{field: self.request[field] for field in fields if field in self.request})


def ask(prompt: str, **fields: Any) -> dict[str, Any]:
    """The request for one user message."""
    return {"messages": [{"role": "user", "content": prompt}], **fields}


def tool_exchange(call_id: str, name: str, arguments: Any, result: str) -> list[dict[str, Any]]:
    """An earlier call and its result, as a client that drops reasoning sends them back."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def read_workload(path: str) -> list[Case]:
    """Read JSON Lines, a JSON array, an OpenAI batch file, or one prompt a line.

    Raises:
        UnreadableFileError: the file cannot be read.
        RunError: it is empty, or has bad lines, which it names.
    """
    name, suffix = display_name(path), Path(path).suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise RunError(f"{name} is a table; save its prompts as a .txt file, one a line")
    text = read_text(path)
    is_json = suffix in _JSON_SUFFIXES or _LOOKS_LIKE_JSON.search(text)
    cases, problems = [], []
    for line, value in _requests(text) if is_json else _prompts(text):
        try:
            cases.append(_case(value))
        except ValueError as error:
            problems.append(f"{name}, line {line}: {printable(str(error))}")
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        problems[_MAX_PROBLEMS_SHOWN:] = [f"and {len(problems) - _MAX_PROBLEMS_SHOWN} more lines"]
    if problems:
        raise RunError("\n".join(problems))
    if not cases:
        raise RunError(f"{name} holds no requests")
    return cases


def _prompts(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate(map(str.strip, text.split("\n")), 1)
    return ((number, line) for number, line in lines if line)


def _requests(text: str) -> Iterator[tuple[int, Any]]:
    """Each value and its line, with or without an array around them. An error ends the list."""
    text, line = _REMARK.sub("", text), 1
    for line, value in json_values(text, between=r"[\s,\[\]]*"):
        yield line, value
        if isinstance(value, Unreadable):
            return
    if text.lstrip().startswith("[") and not text.rstrip().endswith("]"):
        yield line, Unreadable(line, "the array is not closed after this request; is the file cut?")


def _case(value: Any) -> Case:
    request: dict[str, Any]
    match value:
        case Unreadable():
            raise ValueError(value.cause)
        case {"body": dict(body), **outer}:
            request = body | {key: outer[key] for key in ("group", "expect") if key in outer}
        case str(prompt):
            request = ask(prompt)
        case {"prompt": str()} if "messages" not in value:
            request = ask(**value)
        case dict():
            request = value
        case _:
            raise ValueError("expected a chat request, or a prompt in quotes")

    request = {k: v for k, v in request.items() if v is not None and k not in _SET_BY_THE_RUN}
    if "max_completion_tokens" in request:
        request["max_tokens"] = request.pop("max_completion_tokens")
    if isinstance(limit := request.get("max_tokens"), float) and limit.is_integer():
        request["max_tokens"] = int(limit)  # as pandas writes a column that has gaps
    group, expect = request.pop("group", None), request.pop("expect", None)
    case = Case(request, None if group is None else str(group), expect)
    _check_request(request)
    _check_expectation(expect, case.spec)
    return case


def _check_request(request: dict[str, Any]) -> None:
    messages = request.get("messages")
    if not isinstance(messages, list) or not messages:
        raise ValueError("expected a chat request, with a list of `messages`, or a `prompt`")
    for index, message in enumerate(messages):
        if problem := _message_problem(message):
            raise ValueError(f"messages[{index}] {problem}")
    for field, types, wanted in (
        ("max_tokens", (int,), "a whole number"),
        ("temperature", (int, float), "a number"),
        ("top_p", (int, float), "a number"),
        ("vllm_xargs", (dict,), "an object"),
    ):
        if field in request and type(request[field]) not in types:
            raise ValueError(f"`{field}` must be {wanted}, not {json.dumps(request[field])[:40]}")
    try:
        json.dumps(request, allow_nan=False)
    except ValueError:
        raise ValueError("a number is NaN or infinite, which JSON cannot carry") from None


def _message_problem(message: Any) -> str | None:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        return f"needs a `role`: {', '.join(_ROLES)}"
    content, calls = message.get("content"), message.get("tool_calls") or []
    if content is None and message["role"] != "assistant":
        return "needs `content`"
    if not isinstance(content, str | None) and not _all_have(content, "text", str):
        return "must hold text, or a list of text parts"
    if not _all_have(calls, "function", dict):
        return "has `tool_calls` without a `function`"
    return None


def _all_have(items: Any, field: str, kind: type) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get(field), kind) for item in items
    )


def _check_expectation(expect: Any, spec: TurnSpec) -> None:
    match expect:
        case {"tool": str(tool)} if tool not in spec.functions:
            raise ValueError(f"`expect` names {tool!r}, which is not in `tools`")
        case {"tool": str(), "arguments": dict()} if len(expect) == 2:
            return
        case {"tool": str() | None} if len(expect) == 1:
            return
        case None:
            return
    raise ValueError(
        '`expect` must be {"tool": NAME}, {"tool": NAME, "arguments": {...}}, '
        'or {"tool": null} for a plain answer'
    )
