"""A client's tools as functions, which are all that Harmony has, and their calls as the client's.

namespace   each member is a function of its own, called `NAMESPACE__NAME`
custom      a function that takes a string, with any grammar in its description
hosted      any other type. Only a server can run it, so it is no function
"""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any, Self

from harmony_guard.apis.request import Json, member, objects, read_choice, read_function
from harmony_guard.prompting.fixes import Fixes
from harmony_guard.protocol.conversation import Alias
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.prompt_faults import PromptFault

HOSTED_TOOLS = "hosted tools"
"""Among a request's options: the tools that only a server can run, and so can show."""

_CUSTOM, _NAMESPACE = "custom", "namespace"
_SYNTAXES = {"lark": ("grammar", "Lark grammar"), "regex": ("regex", "regular expression")}


class Toolbox:
    """Raises SpecError. Only Responses can return a call's namespace."""

    def __init__(self, tools: Sequence[Json], has_namespaces: bool = False) -> None:
        self.functions: list[Json] = []
        self.aliases: dict[str, Alias] = {}
        """By the function's name, for each that its client knows as something else."""
        self.hosted = list(filter(_is_hosted, tools))
        self._names: dict[tuple[str | None, str], str] = {}
        self._plain = {str(fields_of(t).get("name")) for t in tools if t.get("type") != _NAMESPACE}
        self._taken = set(self._plain)
        for tool in tools:
            if tool.get("type") == _NAMESPACE and has_namespaces:
                self.functions += self._members(tool)
            elif not _is_hosted(tool):
                self.functions.append(self._function(tool, None))

    @classmethod
    def take(cls, options: Json, fixes: Fixes, has_namespaces: bool = False) -> Self:
        """Of the `tools` in `options`, which may be a `Toolbox`. Only hosted ones stay there."""
        if not isinstance(toolbox := options.pop("tools", None), cls):
            toolbox = cls(objects(toolbox, "tools"), has_namespaces)
        options.pop(HOSTED_TOOLS, None)
        if toolbox.hosted:
            options[HOSTED_TOOLS] = toolbox.hosted
        if toolbox.aliases:
            fixes.apply(PromptFault.HIDDEN_SCHEMA, stock_refuses=True)
        return toolbox

    def name_of(self, called: Mapping[str, Any]) -> Any:
        """The function that a call or a `tool_choice` names. It may no longer be on offer."""
        name, namespace = called.get("name"), called.get(_NAMESPACE)
        if not (isinstance(name, str) and isinstance(namespace, str) and namespace):
            return name
        return self._names.get((namespace, name), f"{namespace}__{name}")

    def choice(self, choice: Any) -> Any:
        """As chat has it, in terms of the functions."""
        match choice:
            case {"type": "function" | "custom", "name": _}:
                return read_choice({"type": "function", "name": self._chosen(choice)})
            case {"type": "custom", "custom": {"name": name}}:
                return read_choice({"type": "function", "name": name})
            case {"type": "allowed_tools", "tools": list(tools)} if self.aliases:
                return choice | {"tools": [one for each in tools for one in self._allowed(each)]}
            case {"allowed_tools": dict(subset)} if self.aliases:
                return self.choice(subset | {"type": "allowed_tools"})
        return read_choice(choice)

    def _allowed(self, tool: Any) -> list[Any]:
        if (kind := member(tool, "type")) == _NAMESPACE:
            names = [name for (space, _), name in self._names.items() if space == tool.get("name")]
        elif kind in ("function", _CUSTOM):
            names = [self._chosen(fields_of(tool))]
        else:
            return [tool]
        return [{"type": "function", "name": name} for name in names]

    def _chosen(self, named: Mapping[str, Any]) -> Any:
        """A choice may leave out a member's namespace."""
        name, namespace = named.get("name"), named.get(_NAMESPACE)
        members = [
            function
            for (space, own), function in self._names.items()
            if namespace in (None, space) and name == own
        ]
        is_member = len(members) == 1 and (namespace or str(name) not in self._plain)
        return members[0] if is_member else self.name_of(named)

    def _members(self, namespace: Json) -> Iterator[Json]:
        if not isinstance(name := namespace.get("name"), str):
            raise SpecError("a namespace needs a name")
        about = namespace.get("description")
        for tool in objects(namespace.get("tools"), f"the tools of {name:.100}"):
            function = self._function(tool, name)
            if about:  # It is said once, before the first member.
                function["description"] = f"{name}: {about}\n{function.get('description', '')}"
                about = None
            yield function

    def _function(self, tool: Json, namespace: str | None) -> Json:
        # To Anthropic, a custom tool is any function.
        is_custom = tool.get("type") == _CUSTOM and "input_schema" not in tool
        function = _taking_text(fields_of(tool)) if is_custom else read_function(tool)
        name = own = function["name"]
        if namespace is not None:
            joined = f"{namespace}__{own}"
            options = chain([joined], (f"{joined}_{number}" for number in count(2)))
            free = (each for each in options if each not in self._taken)
            name = self._names[namespace, own] = self._names.get((namespace, own)) or next(free)
            self._taken.add(name)
        if namespace is not None or is_custom:
            self.aliases[name] = Alias(own, namespace, is_custom)
        return function | {"name": name}


def hosted_types(
    hosted: Sequence[Json], others: Sequence[Mapping[str, Any]], choice: Any
) -> list[str]:
    """For a host that runs none of `hosted`. Raises SpecError if the request depends on one."""
    kinds = list(dict.fromkeys(str(tool["type"])[:100] for tool in hosted))
    names = {str(tool.get("name")) for tool in hosted} - {str(t.get("name")) for t in others}

    def is_hosted(chosen: Any) -> bool:
        if (kind := str(member(chosen, "type"))) == "function":
            return str(fields_of(chosen).get("name")) in names
        return any(kind.startswith(each) or each.startswith(kind) for each in kinds)

    match member(choice, "allowed_tools") or choice:
        case {"mode": "required", "tools": [*allowed]}:
            is_chosen = all(map(is_hosted, allowed))
        case _:
            is_chosen = is_hosted(choice)
    if kinds and (is_chosen or not others):
        raise SpecError(
            f"this server cannot run the hosted tool {kinds[0]!r}, and the model would invent "
            "its results; offer a function that does its work"
        )
    return kinds


def call_item(item: Json, aliases: Mapping[str, Alias]) -> Json:
    """A Responses item, if it is a `function_call`, as the call that its client expects."""
    if item.get("type") != "function_call" or not (alias := aliases.get(item["name"])):
        return item
    item = item | {"name": alias.name} | ({_NAMESPACE: alias.namespace} if alias.namespace else {})
    if alias.is_custom:
        item |= {"type": "custom_tool_call", "input": item.pop("arguments")}
    return item


def chat_call(call: Json) -> Json:
    """One of chat's `tool_calls`, or a delta of one, as the call of a custom tool."""
    rest = {key: value for key, value in call.items() if key != "function"}
    fields = {"input" if key == "arguments" else key: v for key, v in call["function"].items()}
    return rest | ({"type": _CUSTOM} if "type" in call else {}) | {_CUSTOM: fields}


def fields_of(tool: Json) -> Json:
    """Chat nests those of a tool, and of a call, under its type."""
    inner = tool.get(_CUSTOM if tool.get("type") == _CUSTOM else "function")
    return inner if isinstance(inner, dict) else tool


def _is_hosted(tool: Json) -> bool:
    is_ours = (tool.get("type") or "function") in ("function", _CUSTOM, _NAMESPACE)
    return not is_ours and "input_schema" not in tool


def _taking_text(tool: Json) -> Json:
    function = read_function(tool | {"type": "function", "strict": None})
    function["parameters"] = {"type": "string"}
    shape = tool.get("format")
    match member(shape, "grammar") or shape:
        case None | {"type": "text"}:
            return function
        case {"syntax": "lark" | "regex" as syntax, "definition": str(source)}:
            kind, called = _SYNTAXES[syntax]
            lines = (function.get("description"), f"The text must match this {called}:", source)
            shown = "\n".join(map(str, filter(None, lines)))
            return function | {"description": shown, "format": {"type": kind, kind: source}}
    raise SpecError(
        f"the format of the custom tool {reprlib.repr(function['name'])} must be text, or a "
        "grammar with a `definition` and the `syntax` lark or regex"
    )
