"""Whether an answer is nothing but a tool call, written as text in one of the usual notations."""

import json
import re
from typing import Any

from harmony_guard.protocol.forms import MAX_NAME_LENGTH, ROLE
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.streams import Unreadable, json_values

# Keys are compared in lower case and without underscores.
_NAME_KEYS = {"name", "tool", "toolname", "function", "functionname", "action", "method"}
_NAME_KEYS |= {"recipient", "recipientname", "to"}
_ARGUMENT_KEYS = {"arguments", "args", "kwargs", "parameters", "params", "input"}
_ARGUMENT_KEYS |= {"toolinput", "toolargs", "toolarguments", "functionargs", "actioninput"}
_WRAPPER_KEYS = {"function", "functioncall", "tool", "toolcall", "toolcalls", "tooluse", "tooluses"}
_IGNORED_KEYS = {"type", "id", "callid", "toolcallid", "index", "role", "jsonrpc", "thought"}

_WRAPPING = re.compile(
    r"\A`+(?:[\w-]*\n|json)?|(?<!`)`++\Z|<\|\w+\|>|\[(?:TOOL_CALLS|ARGS)\]"
    r"|</?(?:tool_calls?|function_calls?|function|tool_use|tool_code)>"
)
_STRING = r""""(?:[^"\\]|\\.)*+"?+|'(?:[^'\\]|\\.)*+'?+"""
_NOT_QUITE_JSON = re.compile(rf"{_STRING}|\b[^\W\d][\w.-]*+|,(?=\s*+[}}\]])", re.S)

_PROSE = r"[^\W\d]++ ++[^\W\d]"
# name(...), with one more level of parentheses inside.
_PARENTHESES = rf"""\((?!\s*+{_PROSE})(?:[^()"']|{_STRING}|\((?:[^()"']|{_STRING})*+\))*+\);?"""
_CODE_CALL = re.compile(
    rf"[,\s]*+(?:await |(print\())?(?:default_api\.)?(?P<name>[\w.-]++){_PARENTHESES}(?(1)\))", re.S
)
_CODE_ARGUMENT = re.compile(r"""\(\s*+(?:[){]|\w++\s*+(?:=|:\s*+["'\[{]))""")
# <function=name> or <invoke name="name">, and then <parameter> elements.
_XML_CALL = re.compile(
    r"""\s*+<(?:function=|(?:invoke|function|tool)\sname=["'])(?P<name>[^"'<>]++)["']?>
        (?:\s*+<parameter\b(?>.*?</parameter>))*+(?:\s*+</(?:invoke|tool)>)?""",
    re.S | re.VERBOSE,
)
_XML_ELEMENT = re.compile(r"<(?P<name>[\w.-]++)>(?P<children>.*)</(?P=name)>", re.S)
_XML_CHILD = re.compile(r"\s*+<(?P<name>[\w-]++)>[^<]*+</(?P=name)>")

# A name between labels, and then arguments: `to=name json{`, or `Action: name\nAction Input: {`.
_OPENS_ARGUMENTS = re.compile(r"[{(\[]")
_WORDS = rf"\s|{ROLE}|analysis|commentary|json"
_BEFORE_NAME = re.compile(
    rf"(?:(?:{_WORDS})*+to=|<function=|(?i:action|tool|function|name|(?:tool.)?call):\s*+)?"
)
_AFTER_NAME = re.compile(rf"(?:{_WORDS}|code|[:>]|(?i:(?:action.)?input|arg(?:ument)?s):)*+")


def is_call(answer: str, spec: TurnSpec) -> bool:
    """True if it calls an offered tool and says nothing else."""
    if not spec.offered:
        return False
    text = _WRAPPING.sub(" ", answer.strip()).strip()
    unlisted = text[1:-1].rstrip() if text[:1] + text[-1:] == "[]" else text
    if names := _names_in(unlisted, _CODE_CALL) or _names_in(text, _XML_CALL):
        return all(_is_offered(name, spec) for name in names)
    if element := _XML_ELEMENT.fullmatch(text):
        keys = _names_in(element["children"].rstrip(), _XML_CHILD)
        return _are_arguments(set(keys), element["name"], spec)
    if not (opening := _OPENS_ARGUMENTS.search(text, 0, 2 * MAX_NAME_LENGTH)):
        return False
    head, rest = text[: opening.start()], text[opening.start() :]
    if not head:
        return _are_calls(_values(rest), spec)
    return _names_a_tool(head, spec) and (
        [type(value) for value in _values(rest)] == [dict] or _is_code(head, rest)
    )


def _is_code(head: str, parentheses: str) -> bool:
    """After a space they may be prose, as in `search (verb)`."""
    is_apart = head[-1].isspace()
    return bool(re.fullmatch(_PARENTHESES, parentheses, re.S)) and (
        not is_apart or bool(_CODE_ARGUMENT.match(parentheses))
    )


def _names_in(text: str, item: re.Pattern[str]) -> list[str]:
    """The name of each item, if the text is a series of them and nothing else."""
    names, end = [], 0
    while match := item.match(text, end):
        names.append(match["name"])
        end = match.end()
    return names if end == len(text) else []


def _values(text: str) -> list[Any]:
    """A series of JSON values, or of Python or JavaScript literals."""
    values = [value for _, value in json_values(text)]
    if isinstance(values[-1], Unreadable) and text.endswith(("}", "]")):
        return [value for _, value in json_values(_NOT_QUITE_JSON.sub(_as_json, text))]
    return values


def _as_json(token: re.Match[str]) -> str:
    """Only names and keys are read, so any other word may become a string."""
    special = {",": "", "None": "null", "null": "null"}
    return special.get(token[0], json.dumps(token[0].strip("\"'")))


def _names_a_tool(head: str, spec: TurnSpec) -> bool:
    head = _BEFORE_NAME.sub("", head, count=1)
    return any(
        _AFTER_NAME.fullmatch(head, end) and _is_offered(head[:end], spec)
        for end in range(len(head), 0, -1)
    )


def _is_offered(name: Any, spec: TurnSpec) -> bool:
    return isinstance(name, str) and (name in spec.functions or spec.offered.admits(name))


def _are_arguments(keys: set[str], name: str, spec: TurnSpec) -> bool:
    """Whether unlabelled keys are a tool's arguments, and not data that mentions its name."""
    function = spec.functions.get(name) or spec.function_at(name)
    schema = function.parameters if function and isinstance(function.parameters, dict) else {}
    declared, required = schema.get("properties"), schema.get("required")
    meaningful = {key for key in keys if _plain(key) not in _IGNORED_KEYS}
    if isinstance(declared, dict):
        has_required = not isinstance(required, list) or keys.issuperset(map(str, required))
        return has_required and meaningful <= declared.keys() and not keys.isdisjoint(declared)
    # With no schema to go by, JSON that the client asked for is data. So is a tool's definition.
    is_data = spec.answer_constraint or "description" in keys or not meaningful
    return not is_data and _is_offered(name, spec)


def _are_calls(pending: list[Any], spec: TurnSpec) -> bool:
    while pending:
        value = pending.pop()
        if isinstance(value, list) and value:
            pending += value
            continue
        if not isinstance(value, dict):
            return False
        filled = (k for k, v in value.items() if v not in (None, "") or _plain(k) in _ARGUMENT_KEYS)
        keys = [key for key in filled if _plain(key) not in _IGNORED_KEYS]
        if not _is_call_object(value, keys, spec):
            if len(keys) != 1 or _plain(keys[0]) not in _WRAPPER_KEYS:
                return False
            pending.append(value[keys[0]])
    return True


def _is_call_object(value: dict[str, Any], keys: list[str], spec: TurnSpec) -> bool:
    """`{name: f, arguments: ...}`, `{name: f, city: ...}` or `{f: {city: ...}}`."""
    if len(keys) == 1 and isinstance(arguments := value[keys[0]], dict):
        name = keys[0]
        return _are_arguments(set(arguments), name, spec) if arguments else _is_offered(name, spec)
    label = next((k for k in keys if _plain(k) in _NAME_KEYS and _is_offered(value[k], spec)), None)
    if label is None:
        return False
    others = [_plain(key) for key in keys if key != label]
    if len(others) == 1 and others[0] in _ARGUMENT_KEYS:
        return True
    return _are_arguments(value.keys() - {label}, value[label], spec)


def _plain(key: str) -> str:
    return key.lower().replace("_", "")
