"""What the guard does with one turn: its mode, its spec and its sampling."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from harmony_guard.apis.body import load_json
from harmony_guard.decoding.sampling import Change
from harmony_guard.protocol import forms
from harmony_guard.protocol.errors import LimitError, SpecError
from harmony_guard.protocol.policy import NO_POLICY, Policy, Unoffered
from harmony_guard.protocol.prompt import offered_tools, open_message, opens_turn
from harmony_guard.protocol.spec import MAX_TOOLS, TurnSpec
from harmony_guard.serving.lead import Lead
from harmony_guard.serving.offer import UNREADABLE, Offer, read_offer
from harmony_guard.serving.settings import SPEC_KEY, GuardSettings, MaskPolicy, Mode, Unenforceable

REJECTED = "rejected"


class TurnRequest(NamedTuple):
    """A request for one turn, in no host's terms."""

    settings: GuardSettings
    arguments: Mapping[str, Any] | None = None
    """Those of `TurnSpec`. None leaves it to the prompt to show the tools."""
    prompt: Sequence[int] | None = None
    """None if the host has yet to render it from messages."""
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
    is_prefill: bool = False
    """It only computes the prompt, for another server to go on from."""
    can_retry: bool = False
    """The host reads the turn, and can go on with it after a call that is withheld."""
    parallel_calls: bool = True
    min_tokens: int = 0
    is_literal: bool = False
    """`arguments` were written for the guard itself, so a fault in them is refused."""


class Plan(NamedTuple):
    settings: GuardSettings
    """Its mode is the one that will run."""
    spec: TurnSpec | None = None
    """Always set in mode `guard`."""
    stood_down: str | None = None
    """Why the mode is not the one that was asked for."""
    sampling: Mapping[str, Change] = {}
    is_prefill: bool = False
    unenforced: tuple[str, ...] = ()
    """The tools, and `response_format`, whose schemas a mask does not hold in full."""
    unguardable: str | None = None
    """In mode `repair`: why mode `guard` would run without the mask, or `REJECTED`."""
    lead: Lead = Lead()
    host_policy: Policy = NO_POLICY
    """The part of `policy` that does not follow from the settings and the spec."""

    @property
    def guarded_spec(self) -> TurnSpec | None:
        return self.spec if self.settings.mode is Mode.GUARD else None

    @property
    def policy(self) -> Policy:
        is_lenient = self.settings.unenforceable is Unenforceable.REPORT
        if (spec := self.guarded_spec) is None:
            return Policy(is_lenient=is_lenient)
        unoffered, own = self.settings.unoffered, self.host_policy
        can_retry = own.has_gate and (self.lead.is_fresh or own.is_mended)  # Not after a prefill.
        if spec.names_a_tool:
            unoffered = Unoffered.STEER
        elif unoffered is Unoffered.RETRY and not can_retry:
            unoffered = Unoffered.without_retry(spec)
        return own._replace(unoffered=unoffered, is_lenient=is_lenient)

    def for_prompt(self, prompt: Sequence[int], room: int) -> "Plan":
        """The same plan, now that the host knows the prompt and the room for the turn."""
        settings, written = self.settings, open_message(prompt)
        if settings.mode is not Mode.OFF and written is None:
            return _left_alone(settings, "not_harmony")
        spec = self.spec and self.spec._with_room(room, settings.reserve)
        return self._replace(spec=spec, lead=Lead(written or []))

    def unmasked(self, reason: str) -> "Plan":
        if self.settings.mode is Mode.REPAIR:
            return self._replace(unguardable=self.unguardable or reason)
        settings = self.settings._replace(mode=Mode.REPAIR)
        return self._replace(settings=settings, stood_down=reason, sampling={})

    def refusing(self, error: SpecError) -> "Plan":
        """Mode `guard` raises it. Mode `repair` refuses nothing that the host takes."""
        if self.settings.mode is Mode.GUARD:
            raise error
        return self._replace(unguardable=REJECTED)

    def tolerating(self, error: SpecError) -> "Plan":
        """Go on despite a part that cannot be enforced, if the settings and the limits let us."""
        rejects = self.settings.unenforceable is Unenforceable.REJECT
        return self.refusing(error) if rejects or isinstance(error, LimitError) else self


def plan(request: TurnRequest) -> Plan:
    """It compiles nothing: see `review`. Raises SpecError if the request is at fault."""
    settings = request.settings._replace(reserve=0) if request.is_prefill else request.settings
    if settings.mode is Mode.OFF:
        return Plan(settings)
    if request.prompt is not None and open_message(request.prompt) is None:
        return _left_alone(settings, "not_harmony")
    is_in_format = request.response_format and not opens_turn(request.prompt or ())
    if request.wants_scores and request.arguments is None and not is_in_format:
        return _left_alone(settings, "scoring")  # A mask would turn its scores into -inf.

    try:
        spec, obstacle, ambiguous = _offer(request)
    except SpecError as error:
        return Plan(settings, is_prefill=request.is_prefill).refusing(error)
    changes = settings.sampling.changes(request.sampling, request.sampling_defaults)
    changes = changes if settings.mode is Mode.GUARD else {}
    own = Policy(
        has_gate=request.can_retry,
        masks_always=settings.mask is MaskPolicy.ALWAYS,
        parallel_calls=request.parallel_calls,
        min_tokens=request.min_tokens,
    )
    planned = Plan(settings, spec, None, changes, request.is_prefill, ambiguous, host_policy=own)
    if ambiguous:
        planned = planned.tolerating(SpecError(f"duplicate tool name {ambiguous[0]!r} in tools"))
    if obstacle:
        reason, cause = obstacle
        return planned.tolerating(cause).unmasked(reason)
    assert spec is not None
    conflict = request.conflict or ("bad_words" if _may_force(request.bad_words, spec) else None)
    return planned.unmasked(conflict) if conflict else planned


def given_arguments(xargs: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The arguments of `TurnSpec` that came with a raw prompt, if any did."""
    if (source := (xargs or {}).get(SPEC_KEY)) is None:
        return None
    arguments, known = load_json(source, f"vllm_xargs.{SPEC_KEY}"), TurnSpec().to_dict().keys()
    if not isinstance(arguments, dict) or not arguments.keys() <= known:
        raise SpecError(f"vllm_xargs.{SPEC_KEY} must be a JSON object of: {', '.join(known)}")
    return arguments


def _left_alone(settings: GuardSettings, reason: str) -> Plan:
    return Plan(settings._replace(mode=Mode.OFF), stood_down=reason)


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


def _may_force(words: Sequence[str], spec: TurnSpec) -> bool:
    """Whether a mask might leave no token but the last one of any of these words."""
    if not words or spec.is_constrained:
        return bool(words)
    recipients = (forms.TO + name for name in (*spec.may_call.names, *spec.may_call.namespaces))
    headers = " ".join((forms.ROLE, *forms.Channel, *forms.CONTENT_TYPES, *recipients))
    ends = ("".join(word.split()[-1:]) for word in words)
    return any("<|" in word for word in words) or any(len(e) < 2 or e in headers for e in ends)
