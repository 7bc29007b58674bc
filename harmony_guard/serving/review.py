"""What a mask cannot enforce of a plan. Hosts call `review` before they generate."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from harmony_guard import constraints
from harmony_guard.constraints.limits import MAX_COMPILE_SECONDS
from harmony_guard.decoding.bodies import check_names, compile_costly, constraints_of
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from harmony_guard.protocol.errors import LimitError, SpecError
from harmony_guard.protocol.spec import MAX_TOOLS, TurnSpec
from harmony_guard.serving import background
from harmony_guard.serving.plan import Plan, TurnRequest, plan

_FEW = 8
_GRAMMARS = (ConstraintKind.REGEX, ConstraintKind.CHOICE, ConstraintKind.GRAMMAR)


def review(plan: Plan) -> Plan:
    """The plan that can be kept. This may take seconds, unless `is_quick`. Raises SpecError."""
    plan = without_obstacles(plan)
    if (spec := _to_mask(plan)) is None:
        return plan
    try:
        for name, problem in list(_bad_grammars(spec)):
            spec = spec._without_constraint(name)
            plan = plan.tolerating(problem)._replace(spec=spec, unenforced=(*plan.unenforced, name))
        for name, cause in _gaps(spec):
            plan = plan.tolerating(SpecError(cause))._replace(unenforced=(*plan.unenforced, name))
    except SpecError as error:
        return plan.refusing(error)
    return plan


async def decide(request: TurnRequest, size: int) -> Plan:
    """`plan` and `review`, for an event loop, which must not wait. `size` is that of the body."""
    if size >= background.QUICK_BYTES:
        return await background.run(lambda: review(plan(request)))
    planned = plan(request)
    if (spec := _to_mask(planned)) is None or is_quick(spec):
        return review(planned)
    return await background.run(lambda: review(planned))


def is_quick(spec: TurnSpec) -> bool:
    """Whether a review or a guard has nothing to compile, and little to scan."""
    found = list(constraints_of(spec))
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
    takes_objects = all(
        f.takes_text or _takes_object(f.parameters) for f in spec.functions.values()
    )
    if plan.policy.is_lenient and not takes_objects:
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


def _bad_grammars(spec: TurnSpec) -> Iterator[tuple[str, SpecError]]:
    """Those of tools that take text. Any text must then do."""
    deadline = time.thread_time() + MAX_COMPILE_SECONDS
    for each in constraints_of(spec):
        if each.recipient and each.constraint.kind in _GRAMMARS:
            if time.thread_time() > deadline:
                raise LimitError(f"{each.owner}: the grammars before it took too long to compile")
            try:
                constraints.compile_constraint(each.constraint, each.owner)
            except SpecError as error:
                yield each.name, error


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
