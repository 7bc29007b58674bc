"""A request's tools as a `TurnSpec`. Hosts serve many lists that a spec would refuse."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec

UNREADABLE = "unreadable_request"


class Offer(NamedTuple):
    spec: TurnSpec | None
    obstacle: tuple[str, SpecError] | None = None
    """What no mask can honour, and why. The spec then serves only the parser."""
    ambiguous: tuple[str, ...] = ()
    """Strict tools that are listed again with another schema. They take any object."""

    def checked(self) -> TurnSpec:
        """For a caller that cannot go on without the mask. Raises the obstacle."""
        if self.obstacle:
            raise self.obstacle[1]
        assert self.spec is not None
        return self.spec


def read_offer(arguments: Mapping[str, Any]) -> Offer:
    """`arguments` are those of `TurnSpec`."""
    tools, ambiguous = _each_once(arguments.get("tools") or ())
    try:
        spec = TurnSpec(**{**arguments, "tools": tools, "tool_choice": "auto"})
    except SpecError as error:
        return Offer(None, (UNREADABLE, error))
    try:
        choice = _trim(arguments.get("tool_choice"), spec)
        return Offer(spec if choice is None else spec.replace(tool_choice=choice), None, ambiguous)
    except SpecError as error:
        return Offer(spec, ("tool_choice", error), ambiguous)


def _each_once(tools: Iterable[Any]) -> tuple[list[Any], tuple[str, ...]]:
    kept: dict[object, Any] = {}
    ambiguous: dict[str, None] = {}
    for index, tool in enumerate(tools):
        fields = fields_in(tool)
        name = fields.get("name")
        earlier = kept.setdefault(name if isinstance(name, str) else index, tool)
        if earlier is tool:
            continue
        is_strict = fields.get("strict") or fields_in(earlier).get("strict")
        if fields.get("parameters") != fields_in(earlier).get("parameters"):
            kept[name] = {"name": name}
            ambiguous |= {str(name): None} if is_strict else {}
        elif fields.get("strict"):
            kept[name] = tool
    return list(kept.values()), tuple(ambiguous)


def fields_in(tool: Any) -> Mapping[str, Any]:
    fields = tool.get("function", tool) if isinstance(tool, dict) else None
    return fields if isinstance(fields, dict) else {}


def _trim(choice: Any, spec: TurnSpec) -> Any:
    """`allowed_tools` allows nothing by listing a tool that is not on offer."""
    match choice:
        case {"allowed_tools": {"tools": [*tools]} as subset} | (
            {"type": "allowed_tools", "tools": [*tools]} as subset
        ):
            offered = []
            for tool in _each_once(tools)[0]:
                with suppress(SpecError):
                    spec.recipients_of([tool])
                    offered.append(tool)
            return {"type": "allowed_tools", "mode": subset.get("mode"), "tools": offered}
    return choice
