"""Whether an answer is nothing but a tool call, written as text in one of the usual notations."""

import re
from typing import Any

from harmony_guard.protocol.forms import MAX_NAME_LENGTH, ROLE
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.streams import json_values

_NAME_KEYS = {"name", "tool", "tool_name", "function", "function_name", "action"}
_NAME_KEYS |= {"recipient", "recipient_name", "to"}
_ARGUMENT_KEYS = {"arguments", "args", "parameters", "params", "input"}
_ARGUMENT_KEYS |= {"tool_input", "tool_args", "action_input"}
_WRAPPER_KEYS = {"function", "function_call", "tool_call", "tool_calls", "tool_use", "tool_uses"}
_IGNORED_KEYS = {"type", "id", "call_id", "index", "role"}

_WRAPPING = re.compile(
    r"\A`+(?:[\w-]*\n|json)?|(?<!`)`++\Z|<\|\w+\|>|\[TOOL_CALLS\]"
    r"|</?(?:tool_calls?|function_call|function|tool_use)>"
)
_OPENS_ARGUMENTS = re.compile(r"[{(\[]")
_WORDS = rf"\s|{ROLE}|analysis|commentary|json"
_BEFORE_NAME = re.compile(rf"(?:(?:{_WORDS})*+to=|<function=)?")
_AFTER_NAME = re.compile(rf"(?:{_WORDS}|code|[:>])*+")
_PARENTHESES = re.compile(r"""\((?:[^()"']|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')*+\);?""", re.S)
_NEXT_CALL = re.compile(rf"[,\s]*+([\w.-]++){_PARENTHESES.pattern}", re.S)


def is_call(answer: str, spec: TurnSpec) -> bool:
    """True if it calls an offered tool and says nothing else."""
    if not spec.offered:
        return False
    text = _WRAPPING.sub(" ", answer.strip()).strip()
    if _are_python_calls(text[1:-1].rstrip() if text[:1] + text[-1:] == "[]" else text, spec):
        return True
    if not (opening := _OPENS_ARGUMENTS.search(text, 0, 2 * MAX_NAME_LENGTH)):
        return False
    head, rest = text[: opening.start()], text[opening.start() :]
    if not head:
        return _are_calls([value for _, value in json_values(rest)], spec)
    if not _names_a_tool(head, spec):
        return False
    values = [type(value) for _, value in json_values(rest)]
    return values == [dict] or bool(_PARENTHESES.fullmatch(rest))


def _are_python_calls(text: str, spec: TurnSpec) -> bool:
    end = 0
    while (call := _NEXT_CALL.match(text, end)) and _is_offered(call[1], spec):
        end = call.end()
    return 0 < end == len(text)


def _names_a_tool(head: str, spec: TurnSpec) -> bool:
    head = _BEFORE_NAME.sub("", head, count=1)
    return any(
        _is_offered(head[:end], spec) and _AFTER_NAME.fullmatch(head, end)
        for end in range(len(head), 0, -1)
    )


def _is_offered(name: Any, spec: TurnSpec) -> bool:
    return isinstance(name, str) and (name in spec.functions or spec.offered.admits(name))


def _are_calls(pending: list[Any], spec: TurnSpec) -> bool:
    while pending:
        value = pending.pop()
        if isinstance(value, list) and value:
            pending += value
            continue
        if not isinstance(value, dict):
            return False
        fields = {k: v for k, v in value.items() if k not in _IGNORED_KEYS and v not in (None, "")}
        match sorted(fields, key=_ARGUMENT_KEYS.__contains__):
            case [key] if key in _WRAPPER_KEYS:
                pending.append(fields[key])
            case [key] if _is_offered(key, spec) and isinstance(fields[key], dict):
                pass
            case [key, arguments] if key in _NAME_KEYS and arguments in _ARGUMENT_KEYS:
                if not _is_offered(fields[key], spec):
                    return False
            case _:
                return False
    return True
