"""From a request to its plan. Every host plans here, and once."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from harmony_guard.apis.body import load_json
from harmony_guard.constraints import compile_constraint, unenforced
from harmony_guard.decoding.bodies import check_names, to_compile
from harmony_guard.protocol import forms
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.policy import Policy
from harmony_guard.protocol.prompt import offered_tools, open_message, opens_turn
from harmony_guard.protocol.spec import MAX_TOOLS, TurnSpec
from harmony_guard.serving import background
from harmony_guard.serving.offer import UNREADABLE, Offer, fields_in, read_offer
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.settings import SPEC_KEY, GuardSettings, MaskPolicy, Mode

_GRAMMARS = ("regex", "choice", "grammar")


class TurnRequest(NamedTuple):
    """A request for one turn, in no host's terms."""

    settings: GuardSettings
    arguments: Mapping[str, Any] | None = None
    """Those of `TurnSpec`. None leaves it to the prompt to show the tools."""
    prompt: Sequence[int] | None = None
    """None if the host has yet to render it. It then calls `Plan.for_prompt`."""
    room: int | None = None
    """How many tokens the turn may take after `prompt`."""
    response_format: Mapping[str, Any] | None = None
    thinking_budget: int | None = None
    sampling: Mapping[str, float | None] = {}
    """What the client or the operator chose. `sampling_defaults` has the rest."""
    sampling_defaults: Mapping[str, float | None] = {}
    conflict: str | None = None
    """A setting that no mask can honour."""
    bad_words: Sequence[str] = ()
    wants_scores: bool = False
    """It asks for one token with logprobs, as each step of a beam search does."""
    is_prefill_only: bool = False
    """It only computes the prompt, for another server to go on from."""
    can_retry: bool = False
    """The host reads the turn, and can go on with it after a call that is withheld."""
    parallel_calls: bool = True
    min_tokens: int = 0
    is_literal: bool = False
    """`arguments` were written for the guard itself, so a fault in them is refused."""
    compiles_schemas: bool = True
    """False leaves them to the guard, and so finds nothing `unenforced`."""

    @property
    def may_compile(self) -> bool:
        """If so, `plan` can take seconds."""
        arguments = self.arguments or {}
        shape = self.response_format or arguments.get("response_format")
        if not self.compiles_schemas:
            return fields_in(shape).get("type") in _GRAMMARS
        tools = map(fields_in, given if isinstance(given := arguments.get("tools"), list) else ())
        return bool(shape) or any(tool.get("strict") or tool.get("format") for tool in tools)


def plan(request: TurnRequest) -> Plan:
    """Raises SpecError if the request is at fault."""
    settings, prompt, room = request.settings, request.prompt, request.room
    if settings.mode is Mode.OFF:
        return Plan(settings)
    if prompt is not None and open_message(prompt) is None:
        return Plan.left_alone(settings, "not_harmony")
    is_in_format = request.response_format and not opens_turn(() if prompt is None else prompt)
    if request.wants_scores and request.arguments is None and not is_in_format:
        return Plan.left_alone(settings, "scoring")  # A mask would turn its scores into -inf.

    changes = settings.sampling.changes(request.sampling, request.sampling_defaults)
    planned = Plan(
        settings._replace(reserve=0) if request.is_prefill_only else settings,
        sampling=changes if settings.mode is Mode.GUARD else {},
        is_prefill_only=request.is_prefill_only,
        host_policy=Policy(
            has_gate=request.can_retry,
            masks_always=settings.mask is MaskPolicy.ALWAYS,
            parallel_calls=request.parallel_calls,
            min_tokens=request.min_tokens,
        ),
    )
    try:
        spec, in_offer, ambiguous = _offer(request)
        planned = planned._replace(spec=spec, unenforced=ambiguous)
        for name in ambiguous:
            planned = planned.reject_if_strict(SpecError(f"duplicate tool name {name!r} in tools"))
        if obstacle := in_offer or (_obstacle(request, spec, planned.policy) if spec else None):
            reason, cause = obstacle
            planned = planned.reject_if_strict(cause) if cause else planned
            planned = planned.downgrade_to_repair(reason)
        elif spec and request.compiles_schemas:
            planned = _with_gaps(planned, spec)
    except SpecError as error:
        planned = planned.reject_if_guarding(error)
    return planned if prompt is None or room is None else planned.for_prompt(prompt, room)


async def plan_async(request: TurnRequest, size: int) -> Plan:
    """For an event loop, which must not wait. `size` is that of the request's body."""
    if request.may_compile:
        return await background.run(lambda: plan(request), compiles=True)
    return await background.run_for_body(size, lambda: plan(request))


def given_arguments(xargs: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The arguments of `TurnSpec` that came with a raw prompt, if any did."""
    if (source := (xargs or {}).get(SPEC_KEY)) is None:
        return None
    arguments, known = load_json(source, f"vllm_xargs.{SPEC_KEY}"), TurnSpec().to_dict().keys()
    if not isinstance(arguments, dict) or not arguments.keys() <= known:
        raise SpecError(f"vllm_xargs.{SPEC_KEY} must be a JSON object of: {', '.join(known)}")
    return arguments


def _offer(request: TurnRequest) -> Offer:
    if (arguments := request.arguments) is None:
        functions, builtins = offered_tools(() if request.prompt is None else request.prompt)
        if len(functions) + len(builtins) > MAX_TOOLS:  # Only our reading says that they are tools.
            return Offer(None, (UNREADABLE, SpecError(f"the prompt shows over {MAX_TOOLS} tools")))
        arguments = {"tools": [{"name": name} for name in functions], "builtin_tools": builtins}
    own = {"response_format": request.response_format, "thinking_budget": request.thinking_budget}
    arguments = {**arguments, **{key: value for key, value in own.items() if value is not None}}
    is_literal = request.is_literal and request.arguments is not None
    return Offer(TurnSpec(**arguments)) if is_literal else read_offer(arguments)


def _obstacle(
    request: TurnRequest, spec: TurnSpec, policy: Policy
) -> tuple[str, SpecError | None] | None:
    """Why the mask must come off, so that the host does what it can by itself."""
    if request.conflict or _may_force(request.bad_words, spec):
        return request.conflict or "bad_words", None
    reason = "tool_name"
    try:
        check_names(spec)
        reason = "unenforceable"
        if (answer := spec.answer_constraint) and answer.kind in _GRAMMARS:
            compile_constraint(answer, "response_format")
    except SpecError as error:
        return reason, error
    schemas = (f.parameters for f in spec.functions.values() if not f.takes_text)
    types = (schema.get("type") for schema in schemas if isinstance(schema, dict))
    has_others = any(each in ("array", "string", "number", "integer", "boolean") for each in types)
    return ("tool_parameters", None) if has_others and policy.is_lenient else None


def _with_gaps(planned: Plan, spec: TurnSpec) -> Plan:
    for each in to_compile(spec):
        try:
            cause = unenforced(each.constraint, each.owner)
        except SpecError as error:  # The grammar of a tool that takes text. Any text must then do.
            cause, spec = str(error), spec.without_constraint(each.name)
        if cause:
            planned = planned.reject_if_strict(SpecError(cause))
            planned = planned._replace(spec=spec, unenforced=(*planned.unenforced, each.name))
    return planned


def _may_force(words: Sequence[str], spec: TurnSpec) -> bool:
    """Whether a mask might leave no token but the last one of any of these words."""
    if not words or spec.is_constrained:
        return bool(words)
    recipients = (forms.TO + name for name in (*spec.may_call.names, *spec.may_call.namespaces))
    headers = " ".join((forms.ROLE, *forms.Channel, *forms.CONTENT_TYPES, *recipients))
    ends = ("".join(word.split()[-1:]) for word in words)
    return any("<|" in word for word in words) or any(len(e) < 2 or e in headers for e in ends)
