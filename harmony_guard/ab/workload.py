"""The requests of a comparison, and reading them from a user's file."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from harmony_guard.ab.bodies import spec_of, to_chat, unwrap
from harmony_guard.ab.records import files_at, json_records
from harmony_guard.apis.request import is_thought
from harmony_guard.apis.tools import fields_of
from harmony_guard.errors import CommandError
from harmony_guard.files import display_name, printable, read_lines
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import Marker
from harmony_guard.serving.capture_format import as_captured
from harmony_guard.streams import Unreadable

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SET_BY_THE_RUN = (
    *("model", "seed", "n", "stream", "stream_options", "request_id"),
    *("guided_decoding", "guided_decoding_backend"),
    "include_reasoning",  # vLLM withholds the token ids when this is false
)
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON = re.compile(
    r"""\A\s*(?:\{\s*["']|\{\\rtf|\[\s*[\[\]{"])|"messages"\s*:|^ *\{.*"(?:body|input|prompt)":""",
    re.MULTILINE,
)
"""It starts as JSON does, or holds a request."""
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
        offer = {field: self.request.get(field) for field in fields}
        with suppress(SpecError):  # Bad `structured_outputs` are for the server to refuse.
            return spec_of(offer | {"structured_outputs": self.request.get("structured_outputs")})
        return spec_of(offer)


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


def read_workload(path: str, skipped: list[str] | None = None) -> list[Case]:
    """Read JSON Lines, a JSON array, a batch file, a capture folder, or one prompt a line.

    Args:
        skipped: if given, bad lines are named there, and are no error.

    Raises:
        CommandError: it cannot be read, is empty, or has bad lines, which it names.
    """
    cases, problems = [], []
    latest: dict[str, Any] = {}
    for file in files_at(path):
        for line, value in _entries(file):
            try:
                if captured := as_captured(value):
                    if latest.get(captured.request_id) == captured.request:
                        continue  # Another choice of the same request.
                    latest[captured.request_id] = captured.request
                cases.append(_case(value))
            except ValueError as error:
                problems.append(f"{display_name(file)}, line {line}: {printable(str(error))}")
    if skipped is not None and cases:
        skipped += problems
    elif problems:
        if (more := len(problems) - _MAX_PROBLEMS_SHOWN) > 0:
            problems[-more:] = [f"and {more} more lines"]
        hint = ["--skip-bad-lines leaves them out"] if cases else []
        raise CommandError(*problems, *hint)
    if not cases:
        raise CommandError(f"{display_name(path)} holds no requests")
    return cases


def _entries(path: str) -> Iterator[tuple[int, Any]]:
    """Each request or prompt, with its line."""
    lines = list(read_lines(path))
    text = "".join(line for _, line in lines)
    if Path(path).suffix.lower() in _JSON_SUFFIXES or _JSON.search(text):
        for line, value in json_records(lines):
            yield from ((line, each) for each in (value if type(value) is list else [value]))
        return
    prompts = [(number, line.strip()) for number, line in lines if line.strip()]
    if "\0" in text or (prompts[1:] and all("\t" in prompt for _, prompt in prompts)):
        cause = "holds NULs" if "\0" in text else "has columns"
        raise CommandError(f"{display_name(path)} {cause}; save one prompt a line, in UTF-8")
    yield from prompts


def _case(value: Any) -> Case:
    request: dict[str, Any]
    match value := unwrap(value):
        case Unreadable():
            raise ValueError(value.cause)
        case str(prompt):
            request = ask(prompt)
        case {"prompt": prompt} if "messages" not in value and "input" not in value:
            if not isinstance(prompt, str) or Marker.START.text in prompt:
                raise ValueError("`prompt` must be a user's text; a raw prompt cannot be sent")
            request = ask(**value)
        case {"instruction": _} if "messages" not in value:
            raise ValueError("no API reads `instruction`; put the whole text in `prompt`")
        case dict():
            request = value
        case _:
            raise ValueError("expected a chat request, or a prompt in quotes")

    request = to_chat({key: v for key, v in request.items() if key not in _SET_BY_THE_RUN})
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
        raise ValueError("expected a request with a list of `messages`, an `input` or a `prompt`")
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
    if not isinstance(content, str | None) and not _is_list_of(content, _is_text):
        return "must hold text, or a list of text parts"
    if not _is_list_of(calls, lambda call: fields_of(call) is not call):
        return "has `tool_calls` without a `function`"
    return None


def _is_text(part: dict[str, Any]) -> bool:
    return isinstance(part.get("text"), str) or is_thought(part)


def _is_list_of(items: Any, fits: Callable[[dict[str, Any]], bool]) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) and fits(item) for item in items)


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
