"""What one turn may do: the tools on offer, the shape of the answer, and the room it has."""

import copy
import re
import reprlib
from collections.abc import Mapping, Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

from harmony_guard.protocol.constraint import Constraint, json_text
from harmony_guard.protocol.errors import LimitError, SpecError
from harmony_guard.protocol.forms import (
    FUNCTION_PREFIX,
    FUNCTIONS,
    MEMBER_CHARACTERS,
    NAME_CHARACTERS,
    PYTHON,
    ROLE,
)

MAX_TOOLS = 1024

_BUILTIN_BY_TOOL_TYPE = {
    "code_interpreter": PYTHON,
    "container": "container",
    "web_search": "browser",
    "web_search_preview": "browser",
}
_NAME = re.compile(NAME_CHARACTERS + "+")
_MEMBER = re.compile(MEMBER_CHARACTERS + "+")


class Function(NamedTuple):
    name: str
    parameters: Any
    """The schema as the caller gave it, unchecked."""
    constraint: Constraint | None
    """Set if the tool is strict, or takes text that follows a grammar."""

    @property
    def takes_text(self) -> bool:
        """Its parameters are any string, and not an object."""
        schema = self.parameters
        is_string = type(schema) is dict and schema.get("type") == "string"
        return is_string and schema.keys() <= {"type", "title", "description", "default"}

    def to_dict(self) -> dict[str, Any]:
        name, parameters, constraint = self
        if self.takes_text:
            shape = constraint and constraint.to_response_format()
            return {"name": name, "parameters": parameters, "format": shape}
        strict = {"strict": True, "parameters": parameters} if constraint else {}
        return {"name": name, **strict}


class Recipients(NamedTuple):
    """Whom a call may address: each of `names`, and any member of each of `namespaces`."""

    names: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()
    is_open: bool = False
    """Any ordinary name is allowed too."""
    takes_slips: bool = False
    """So is an address in one of `forms.SLIPS`."""

    def __bool__(self) -> bool:
        return bool(self.names or self.namespaces or self.is_open)

    def opened(self, takes_slips: bool) -> "Recipients":
        """It keeps only the odd names, so that nearly all turns share one set of headers."""
        names, namespaces = (tuple(filterfalse(_NAME.fullmatch, each)) for each in self[:2])
        return Recipients(names, namespaces, is_open=True, takes_slips=takes_slips)

    def admits(self, recipient: str) -> bool:
        if self.is_open and _NAME.fullmatch(recipient):
            return True
        return recipient in self.names or any(
            recipient.startswith(namespace + ".")
            and _MEMBER.fullmatch(recipient, len(namespace) + 1)
            for namespace in self.namespaces
        )


class TurnSpec:
    """What the model was offered for one turn. Treat it as immutable.

    Args:
        tools: OpenAI tool dicts, in the Chat or the Responses shape.
        builtin_tools: `python`, namespaces such as `browser` or an MCP server's label, or
            single members such as `browser.search`. `functions` admits any function.
        tool_choice: `auto`, `none`, `required`, a named function or `allowed_tools`.
        response_format: constrains the body of the answer.
        max_tokens: the room for the whole turn. It turns the budget on.
        answer_reserve: how much of `max_tokens` reasoning must leave to the answer or call.
            None derives it from `max_tokens`; 0 turns that budget off.
        thinking_budget: the most tokens of text that reasoning may hold, with any preamble that
            cannot be the answer.

    Raises:
        SpecError: an argument is malformed, or the arguments contradict each other.
    """

    def __init__(
        self,
        tools: Sequence[Mapping[str, Any]] | None = None,
        builtin_tools: Sequence[str] | None = None,
        tool_choice: str | Mapping[str, Any] | None = "auto",
        response_format: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        *,
        answer_reserve: int | None = None,
        thinking_budget: int | None = None,
    ) -> None:
        self.functions, builtins = _read_tools(_as_list("tools", tools))
        builtins += map(_read_builtin, _as_list("builtin_tools", builtin_tools))
        self.builtin_tools = tuple(dict.fromkeys(builtins))
        self.tool_choice = "auto" if tool_choice is None else tool_choice
        self.answer_constraint = Constraint.from_response_format(response_format)
        self.max_tokens = _read_count("max_tokens", max_tokens, least=1)
        self.answer_reserve = _read_count("answer_reserve", answer_reserve, least=0)
        self.thinking_budget = _read_count("thinking_budget", thinking_budget, least=0)

        if (count := len(self.functions) + len(self.builtin_tools)) > MAX_TOOLS:
            raise LimitError(f"{count} tools were offered, and the limit is {MAX_TOOLS}")
        self.offered = _recipients(list(self.functions), self.builtin_tools)
        self.may_answer, self.may_call = self._apply_tool_choice()
        if isinstance(tool_choice, dict):
            json_text(tool_choice, "tool_choice")  # `to_dict` gives it back whole.

    def __repr__(self) -> str:
        arguments = ", ".join(f"{key}={reprlib.repr(v)}" for key, v in self.to_dict().items())
        return f"TurnSpec({arguments})"

    @property
    def is_constrained(self) -> bool:
        """Whether it has a response format or a strict tool."""
        return bool(self.answer_constraint or any(f.constraint for f in self.functions.values()))

    @property
    def names_a_tool(self) -> bool:
        """Whether `tool_choice` does, and so leaves the model no choice."""
        choice = self.tool_choice
        is_subset = isinstance(choice, Mapping) and "allowed_tools" in (choice.get("type"), *choice)
        return isinstance(choice, Mapping) and not is_subset

    def function_at(self, recipient: str) -> Function | None:
        """The offered function that `functions.NAME` addresses."""
        namespace, _, name = recipient.partition(".")
        return self.functions.get(name) if namespace == FUNCTIONS else None

    def to_dict(self) -> dict[str, Any]:
        """JSON-ready arguments for a spec that decodes alike: only strict schemas are kept."""
        answer = self.answer_constraint
        return {
            "tools": [function.to_dict() for function in self.functions.values()],
            "builtin_tools": list(self.builtin_tools),
            "tool_choice": self.tool_choice,
            "response_format": answer and answer.to_response_format(),
            "max_tokens": self.max_tokens,
            "answer_reserve": self.answer_reserve,
            "thinking_budget": self.thinking_budget,
        }

    def to_full_dict(self) -> dict[str, Any]:
        """With the schemas of the tools that are not strict too."""
        tools = [
            {"parameters": each.parameters, "strict": False, **each.to_dict()}
            for each in self.functions.values()
        ]
        return self.to_dict() | {"tools": tools}

    def addressed(self, recipient: str) -> str:
        """The bare name of a function means that function."""
        is_bare = recipient in self.functions and not self.may_call.admits(recipient)
        return FUNCTION_PREFIX + recipient if is_bare else recipient

    def replace(self, **attributes: Any) -> "TurnSpec":
        """A copy with these changes, of which only a `tool_choice` is checked."""
        spec = copy.copy(self)
        vars(spec).update(attributes)
        if "tool_choice" in attributes:
            spec.may_answer, spec.may_call = spec._apply_tool_choice()
        return spec

    def without_constraint(self, name: str) -> "TurnSpec":
        free = self.functions[name]._replace(constraint=None)
        return self.replace(functions=self.functions | {name: free})

    def _apply_tool_choice(self) -> tuple[bool, Recipients]:
        match self.tool_choice:
            case "auto":
                return True, self.offered
            case "none":
                return True, Recipients()
            case "required":
                may_answer, recipients = False, self.offered
            case {"allowed_tools": choice} | ({"type": "allowed_tools"} as choice):
                may_answer, recipients = self._allowed_tools(choice)
            case {"type": str()} as tool:
                may_answer, recipients = False, self.recipients_of([tool])
            case other:
                raise SpecError(
                    'tool_choice must be "auto", "none", "required" or a named tool, '
                    f"not {reprlib.repr(other)}"
                )
        if not may_answer and not recipients:
            raise SpecError('tool_choice is "required", but no tools were offered')
        return may_answer, recipients

    def _allowed_tools(self, choice: Any) -> tuple[bool, Recipients]:
        match choice:
            case {"mode": "auto" | "required" as mode, "tools": [*tools]}:
                return mode == "auto", self.recipients_of(tools)
        raise SpecError('allowed_tools needs a `mode`, "auto" or "required", and a `tools` list')

    def recipients_of(self, tools: Sequence[Any]) -> Recipients:
        functions, builtins = _read_tools(tools, "tool_choice")
        unknown = [name for name in functions if not self.offered.admits(FUNCTION_PREFIX + name)]
        members: list[str] = []
        for name in builtins:
            found = [offer for offer in self.builtin_tools if offer.partition(".")[0] == name]
            members += found
            unknown += [] if found else [name]
        if unknown:
            raise SpecError(f"tool_choice names {reprlib.repr(unknown[0])}, which is not in tools")
        return _recipients(list(functions), members)


def _recipients(functions: Sequence[str], builtins: Sequence[str]) -> Recipients:
    namespaces = tuple(name for name in builtins if name != PYTHON and "." not in name)
    names = [FUNCTION_PREFIX + name for name in functions]
    names += [name for name in builtins if name not in namespaces]
    return Recipients(tuple(names), namespaces)


def _read_tools(
    tools: Sequence[Any], argument: str = "tools"
) -> tuple[dict[str, Function], list[str]]:
    functions: dict[str, Function] = {}
    builtins: list[str] = []
    for index, tool in enumerate(tools):
        if not isinstance(tool, dict | Mapping):
            raise SpecError(f"{argument}[{index}] must be an object, not {type(tool).__name__}")
        match kind := tool.get("type", "function"):
            case "function":
                function = _read_function(tool.get("function", tool), f"{argument}[{index}]")
                if functions.setdefault(function.name, function) is not function:
                    raise SpecError(f"duplicate tool name {function.name!r} in {argument}")
            case "mcp":
                label = _read_builtin(tool.get("server_label"))
                builtins.append(_BUILTIN_BY_TOOL_TYPE.get(label, label))
            case str() if kind in _BUILTIN_BY_TOOL_TYPE:
                builtins.append(_BUILTIN_BY_TOOL_TYPE[kind])
            case _:
                known = ", ".join(["function", "mcp", *_BUILTIN_BY_TOOL_TYPE])
                raise SpecError(
                    f"{argument}[{index}] has the type {reprlib.repr(kind)}; use one of {known}"
                )
    return functions, builtins


def _read_function(fields: Any, place: str) -> Function:
    name = fields.get("name") if isinstance(fields, dict | Mapping) else None
    if not isinstance(name, str) or not name:
        raise SpecError(f"{place} needs a function name")
    parameters, strict = fields.get("parameters"), fields.get("strict")
    if strict not in (None, True, False):
        raise SpecError(f"tool {name!r}: `strict` must be true or false")
    if (function := Function(name, parameters, None)).takes_text:
        return function._replace(constraint=Constraint.from_response_format(fields.get("format")))
    constraint = Constraint.from_parameters(parameters, f"tool {name!r}") if strict else None
    return Function(name, parameters, constraint)


def _read_builtin(name: Any) -> str:
    if not isinstance(name, str) or not name or name == ROLE:
        raise SpecError(f"{reprlib.repr(name)} cannot be the name of a built-in tool")
    return name


def _as_list(argument: str, value: Any) -> Sequence[Any]:
    if value is None:
        return ()
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise SpecError(f"{argument} must be a list, not {type(value).__name__}")
    return value


def _read_count(argument: str, value: Any, least: int) -> int | None:
    if value is None or (type(value) is int and value >= least):
        return value
    raise SpecError(f"{argument} must be a whole number from {least} up, not {reprlib.repr(value)}")
