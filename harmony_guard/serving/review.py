"""What a mask cannot enforce of a plan. Hosts call `review` before they generate."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from harmony_guard import constraints
from harmony_guard.constraints.limits import MAX_COMPILE_SECONDS
from harmony_guard.decoding.bodies import check_names, compile_costly, constraints_of
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import MAX_TOOLS, TurnSpec
from harmony_guard.serving import background
from harmony_guard.serving.plan import Plan

_FEW = 8
_GRAMMARS = (ConstraintKind.REGEX, ConstraintKind.CHOICE, ConstraintKind.GRAMMAR)


def review(plan: Plan) -> Plan:
    """The plan that can be kept. This may take seconds, unless `is_quick`. Raises SpecError."""
    plan = without_obstacles(plan)
    if (spec := _to_mask(plan)) is None:
        return plan
    try:
        for name, cause in _gaps(spec):
            plan = plan.tolerating(SpecError(cause))._replace(unenforced=(*plan.unenforced, name))
    except SpecError as error:
        return plan.refusing(error)
    return plan


async def review_on_loop(plan: Plan) -> Plan:
    """`review` for an event loop, which must not wait for a compile."""
    return review(plan) if is_quick(plan) else await background.run(lambda: review(plan))


def is_quick(plan: Plan) -> bool:
    """Whether `review` has nothing to compile, and little to scan."""
    found = list(constraints_of(spec)) if (spec := _to_mask(plan)) else []
    return len(found) <= _FEW and all(constraints.is_plain(each.constraint) for each in found)


def has_grammar(plan: Plan) -> bool:
    """Whether `without_obstacles` has something to compile."""
    answer = plan.spec.answer_constraint if plan.spec else None
    return answer is not None and answer.kind in _GRAMMARS


def without_obstacles(plan: Plan) -> Plan:
    """The part of `review` that may take the mask off. The host then does what it can itself."""
    if (spec := _to_mask(plan)) is None:
        return plan
    reason = "tool_name"
    try:
        check_names(spec)
        reason = "unenforceable"
        if spec.answer_constraint and has_grammar(plan):
            constraints.compile_constraint(spec.answer_constraint, "response_format")
    except SpecError as error:
        return plan.tolerating(error).unmasked(reason)
    if spec._is_lenient and not all(_takes_object(f.parameters) for f in spec.functions.values()):
        return plan.unmasked("tool_parameters")
    return plan


def make_strict_where_possible(tools: Sequence[dict[str, Any]]) -> list[str]:
    """Mark as strict each tool whose schema compiles. Returns the names of the others."""
    unenforced, deadline = [], time.thread_time() + MAX_COMPILE_SECONDS
    for tool in tools[:MAX_TOOLS]:
        if not tool["strict"] and tool["parameters"] is not None:
            tool["strict"] = time.thread_time() < deadline and _compiles(tool["parameters"])
            if not tool["strict"]:
                unenforced.append(tool["name"])
    return unenforced


def _to_mask(plan: Plan) -> TurnSpec | None:
    """The spec that mode `guard` would enforce."""
    return None if plan.stood_down or plan.unguardable else plan.spec


def _gaps(spec: TurnSpec) -> Iterator[tuple[str, str]]:
    for each, _ in compile_costly(spec, lenient=True):
        if cause := constraints.unenforced(each.constraint, each.owner):
            yield each.name, cause


def _takes_object(parameters: Any) -> bool:
    types = parameters.get("type") if isinstance(parameters, dict) else None
    return types not in ("array", "string", "number", "integer", "boolean")


def _compiles(parameters: Any) -> bool:
    try:
        constraint = Constraint.from_parameters(parameters, "a tool")
        if not constraints.is_plain(constraint):
            constraints.compile_constraint(constraint, "a tool")
    except SpecError:
        return False
    return True
