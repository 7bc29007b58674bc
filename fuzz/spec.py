"""Fuzz the reading of a TurnSpec: valid arguments, with some parts replaced by any value."""

import json
import sys

import atheris

with atheris.instrument_imports(include=["harmony_guard"]):
    from harmony_guard import SpecError, TurnSpec

CHAT = {
    "type": "function",
    "function": {"name": "f", "strict": True, "parameters": {"type": "object"}},
}
TOOLS = [CHAT, {"name": "g"}, {"type": "mcp", "server_label": "m"}, {"type": "web_search"}]
ARGUMENTS = {
    "tools": [None, TOOLS],
    "builtin_tools": [None, ["python", "functions"]],
    "tool_choice": [
        "auto",
        "none",
        "required",
        CHAT,
        {"type": "allowed_tools", "mode": "auto", "tools": TOOLS},
        {"allowed_tools": {"mode": "required", "tools": TOOLS[:1]}},
    ],
    "response_format": [
        None,
        {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
        {"type": "regex", "regex": "a+"},
        {"type": "choice", "choice": ["a", "b"]},
    ],
    "max_tokens": [None, 100],
    "answer_reserve": [None, 0],
    "thinking_budget": [None, 5],
}
ATOMS = [None, True, False, 0, 1, -1, 1.0, float("nan"), 10**400, "", "\udc80", "a b", [], {}]
WORDS = [
    "type",
    "function",
    "name",
    "strict",
    "parameters",
    "mode",
    "tools",
    "schema",
    "mcp",
    "python",
    "assistant",
    "f",
]


def any_value(source, depth=3):
    match source.ConsumeIntInRange(0, 4 if depth else 2):
        case 0:
            return source.PickValueInList(ATOMS)
        case 1:
            return source.PickValueInList(WORDS)
        case 2:
            return source.ConsumeUnicode(8)
    items = [any_value(source, depth - 1) for _ in range(source.ConsumeIntInRange(1, 3))]
    return items if source.ConsumeBool() else {source.PickValueInList(WORDS): v for v in items}


def damaged(source, value):
    if source.ConsumeIntInRange(0, 15) == 15:
        return any_value(source)
    if isinstance(value, dict):
        return {key: damaged(source, item) for key, item in value.items()}
    return [damaged(source, item) for item in value] if isinstance(value, list) else value


def check(data):
    source = atheris.FuzzedDataProvider(data)
    arguments = {
        name: damaged(source, source.PickValueInList(values)) for name, values in ARGUMENTS.items()
    }
    try:
        spec = TurnSpec(**arguments)
    except SpecError as error:
        str(error).encode()  # it becomes the body of an HTTP response
        return
    repr(spec)
    again = TurnSpec(**json.loads(json.dumps(spec.to_dict(), allow_nan=False)))
    for name in ("offered", "may_call", "may_answer", "answer_constraint", "max_tokens"):
        assert getattr(again, name) == getattr(spec, name)
    for name, function in spec.functions.items():
        assert again.functions[name].constraint == function.constraint


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
