"""What the three APIs have in common on the way in."""

import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from harmony_guard.apis.body import load_json
from harmony_guard.prompting.fixes import Fixes
from harmony_guard.prompting.history import History
from harmony_guard.protocol.conversation import Conversation
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.prompt_faults import PromptFault
from harmony_guard.protocol.vocabulary import escape_surrogates

Json = dict[str, Any]

EFFORTS = ("low", "medium", "high")
CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar")
"""The kinds of vLLM's `structured_outputs`."""
INSTRUCTING = ("system", "developer")
"""The roles whose messages are instructions."""

_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning", "reasoning_text")
_OF_A_FUNCTION = ("name", "description", "parameters", "strict")


class Request(NamedTuple):
    conversation: Conversation
    options: Json
    """Every other field that is set, unchecked, under its name in chat if it has one there.

    What is left of an object that was read has names such as `text.verbosity`.
    """


def given_fields(body: Mapping[str, Any]) -> Json:
    return {name: value for name, value in body.items() if value is not None}


def take_members(options: Json, name: str, *known: str) -> Json:
    """These members of an object in `options`, where only its other members stay."""
    if not isinstance(options.get(name), Mapping):
        return {}
    members = given_fields(options.pop(name))
    options |= {f"{name}.{key}": value for key, value in members.items() if key not in known}
    return {key: members[key] for key in known if key in members}


def is_thought(part: Any) -> bool:
    """Whether it is a part that holds reasoning, in any client's shape."""
    return member(part, "type") in _REASONING_PARTS


def reasoning_in(part: Json) -> Any:
    fields = ("thinking", "reasoning", "text", "content", "summary")
    return next(filter(None, map(part.get, fields)), "")


def objects(items: Any, place: str) -> list[Json]:
    """Raises SpecError, as does all that reads a body."""
    if items is None:
        return []
    if not isinstance(items, list | tuple) or not all(isinstance(i, Mapping) for i in items):
        raise SpecError(f"`{place}` must be a list of objects")
    return [each if type(each) is dict else dict(each) for each in items]


def read_function(tool: Json) -> Json:
    """In any API's shape, or in MCP's."""
    if (kind := tool.get("type") or "function") != "function" and "input_schema" not in tool:
        raise SpecError(f'a tool has the type {reprlib.repr(kind)}; use the type "function"')
    fields = tool.get("function", tool)
    if not isinstance(fields, Mapping) or not isinstance(fields.get("name"), str):
        raise SpecError("a tool needs a function name")
    return as_function(fields)


def as_function(fields: Mapping[str, Any]) -> Json:
    schema = fields.get("input_schema", fields.get("inputSchema"))
    known = {name: fields.get(name) for name in _OF_A_FUNCTION}
    return given_fields(known | given_fields({"parameters": schema}))


def read_choice(choice: Any) -> Any:
    """As chat has it."""
    match choice:
        case None:
            return "auto"
        case {"type": "auto" | "none" as kind}:
            return kind
        case {"type": "any"}:
            return "required"
        case {"type": "tool" | "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
    return choice


def read_format(shape: Any) -> Any:
    """As chat has it."""
    match shape:
        case {"type": "text"}:
            return None
        case {"type": "json_schema"} if "json_schema" not in shape:
            named = {key: value for key, value in shape.items() if key != "type"}
            return {"type": "json_schema", "json_schema": {"name": "answer"} | named}
    return shape


def read_structured_outputs(fields: Mapping[str, Any]) -> Json:
    """vLLM's own way to give a response format."""
    match list(given_fields(fields).items()):
        case [("json", schema)]:
            return {"type": "json_schema", "schema": load_json(schema, "the JSON schema")}
        case [("json_object", True)]:
            return {"type": "json_object"}
        case [("json_object", _)]:
            raise SpecError("structured_outputs.json_object must be true, or left out")
        case [("regex" | "choice" | "grammar" as kind, source)]:
            return {"type": kind, kind: source}
    raise SpecError(f"structured_outputs takes one of {', '.join(CONSTRAINTS)}")


def take_format(options: Json, shape: Any) -> Any:
    """The API's own `shape`, or else the `structured_outputs`, which leave `options`."""
    shape, structured = read_format(shape), options.pop("structured_outputs", {})
    if not isinstance(structured, Mapping):
        raise SpecError("structured_outputs must be an object")
    others = {k: v for k, v in structured.items() if v and k not in CONSTRAINTS}
    options |= {f"structured_outputs.{name}": value for name, value in others.items()}
    if not (structured := given_fields({name: structured.get(name) for name in CONSTRAINTS})):
        return shape
    if shape is not None:
        raise SpecError("give either response_format or structured_outputs")
    return read_structured_outputs(structured)


def take_system(options: Json, instructions: str | None, effort: Any, history: History) -> Json:
    """A `Conversation`'s instructions, effort and identity. The API's own `effort` comes first."""
    fixes = history.fixes
    for name in ("chat_template_kwargs", "reasoning"):
        take_members(options, name)
    for name in ("chat_template_kwargs.reasoning_effort", "reasoning.effort"):
        is_known = options.get(name) in (*EFFORTS, *_NEAREST_EFFORT)
        if is_known and effort is None and fixes.apply(PromptFault.IGNORED_EFFORT):
            effort = options[name]
        if is_known and options[name] == effort:
            del options[name]
    identity, name = None, "chat_template_kwargs.model_identity"
    if isinstance(options.get(name), str) and fixes.apply(PromptFault.IGNORED_IDENTITY):
        identity = escape_surrogates(options.pop(name))
    instructions = instructions and (history.without_effort(instructions) or None)
    effort = _nearest_effort(effort, fixes) or history.effort
    return {"instructions": instructions, "effort": effort, "identity": identity}


def write_options(request: Request) -> Json:
    """For another API's body, in which the leftovers of this one's objects mean nothing."""
    options = {name: value for name, value in request.options.items() if "." not in name}
    if (identity := request.conversation.identity) is not None:
        options["chat_template_kwargs"] = {"model_identity": identity}
    return options


def _nearest_effort(effort: Any, fixes: Fixes) -> str | None:
    if effort is None or effort in EFFORTS:
        return effort if effort is None else str(effort)
    if not isinstance(effort, str) or effort not in _NEAREST_EFFORT:
        raise SpecError(
            f'reasoning_effort is {reprlib.repr(effort)}; use "low", "medium" or "high"'
        )
    fixes.apply(PromptFault.IGNORED_EFFORT, stock_refuses=True)
    return _NEAREST_EFFORT[effort]


def member(fields: Any, name: str) -> Any:
    return fields.get(name) if isinstance(fields, Mapping) else None
