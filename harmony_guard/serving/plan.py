"""What the guard does with one turn: its mode, its spec and its sampling."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from harmony_guard.constraints import compile_constraint
from harmony_guard.constraints.limits import MAX_COMPILE_SECONDS
from harmony_guard.decoding.sampling import Change
from harmony_guard.protocol import forms
from harmony_guard.protocol.constraint import Constraint
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.prompt import offered_tools, open_message
from harmony_guard.protocol.spec import MAX_TOOLS, TurnSpec
from harmony_guard.serving.settings import SPEC_KEY, GuardSettings, Mode, Unoffered

_OPENING = forms.to_tokens(forms.OPENING)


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
    """What the client chose. The host fills in the rest from `sampling_defaults`."""
    sampling_defaults: Mapping[str, float | None] = {}
    conflict: str | None = None
    """A setting that no mask can honour."""
    bad_words: Sequence[str] = ()
    wants_scores: bool = False
    """It asks for one token with logprobs, as each step of a beam search does."""
    is_prefill: bool = False
    """It only computes the prompt, for another server to go on from."""
    can_retry: bool = False
    """The host can go on with a turn after a call that is withheld."""
    earlier_asides: int = 0
    """How many the turn has had, if this request goes on with one."""


@dataclass(frozen=True)
class Plan:
    settings: GuardSettings
    """Its mode is the one that will run."""
    spec: TurnSpec | None = None
    """Always set in mode `guard`."""
    stood_down: str | None = None
    """Why the mode is not the one that was asked for."""
    sampling: Mapping[str, Change] = field(default_factory=dict)
    is_prefill: bool = False

    @property
    def guarded_spec(self) -> TurnSpec | None:
        return self.spec if self.settings.mode is Mode.GUARD else None

    @property
    def unoffered(self) -> Unoffered | None:
        """None without a mask. A client that requires a call has asked for a closed list."""
        if (spec := self.guarded_spec) is None:
            return None
        return self.settings.unoffered if spec.may_answer else Unoffered.STEER

    @property
    def opens_recipient(self) -> bool:
        return self.unoffered in (Unoffered.RETRY, Unoffered.DELIVER)

    def for_prompt(self, prompt: Sequence[int], room: int) -> "Plan":
        """The same plan, now that the host knows the prompt and the room for the turn."""
        settings, written = self.settings, open_message(prompt)
        if settings.mode is not Mode.OFF and written is None:
            return _left_alone(settings, "not_harmony")
        if settings.unoffered is Unoffered.RETRY and written != _OPENING:
            settings = replace(settings, unoffered=Unoffered.STEER)  # The prompt may hold the call.
        spec = self.spec and self.spec._with_room(room, settings.reserve)
        planned = replace(self, settings=settings, spec=spec)
        if spec:
            spec._delivers_unoffered = planned.unoffered is Unoffered.DELIVER
            spec._withholds_unoffered = planned.unoffered is Unoffered.RETRY
        return planned


def plan(request: TurnRequest) -> Plan:
    """Raises SpecError if the request is at fault."""
    settings = replace(request.settings, reserve=0) if request.is_prefill else request.settings
    if settings.mode is Mode.OFF:
        return Plan(settings)
    if settings.unoffered is Unoffered.RETRY and not request.can_retry:
        settings = replace(settings, unoffered=Unoffered.STEER)
    if request.prompt is not None and open_message(request.prompt) is None:
        return _left_alone(settings, "not_harmony")
    if request.wants_scores and request.arguments is None and not request.response_format:
        return _left_alone(settings, "scoring")  # A mask would turn its scores into -inf.

    try:
        spec = _spec(request)
    except SpecError:
        if settings.mode is Mode.GUARD:
            raise
        spec = None  # Mode `repair` refuses nothing that the host takes.
    if settings.mode is Mode.REPAIR or spec is None:
        return Plan(settings, spec, is_prefill=request.is_prefill)
    banned = any(_may_be_forced(word, spec) for word in request.bad_words)
    if conflict := request.conflict or ("bad_words" if banned else None):
        return Plan(replace(settings, mode=Mode.REPAIR), spec, conflict, {}, request.is_prefill)
    changes = settings.sampling.changes(request.sampling, request.sampling_defaults)
    return Plan(settings, spec, None, changes, request.is_prefill)


def given_arguments(xargs: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """The arguments of `TurnSpec` that came with a raw prompt, if any did."""
    if (source := (xargs or {}).get(SPEC_KEY)) is None:
        return None
    arguments, known = load_json(source, f"vllm_xargs.{SPEC_KEY}"), TurnSpec().to_dict().keys()
    if not isinstance(arguments, dict) or not arguments.keys() <= known:
        raise SpecError(f"vllm_xargs.{SPEC_KEY} must be a JSON object of: {', '.join(known)}")
    return arguments


def load_json(source: Any, what: str) -> Any:
    try:
        return json.loads(source) if isinstance(source, str) else source
    except (ValueError, RecursionError) as error:
        raise SpecError(f"{what} is not valid JSON: {error}") from None


def make_strict_where_possible(tools: Sequence[dict[str, Any]]) -> list[str]:
    """Mark as strict each tool whose schema compiles. Returns the names of the others."""
    unenforced, deadline = [], time.thread_time() + MAX_COMPILE_SECONDS
    for tool in tools[:MAX_TOOLS]:
        if not tool["strict"] and tool["parameters"] is not None:
            tool["strict"] = time.thread_time() < deadline and _compiles(tool["parameters"])
            if not tool["strict"]:
                unenforced.append(tool["name"])
    return unenforced


def _compiles(parameters: Any) -> bool:
    try:
        compile_constraint(Constraint.from_parameters(parameters, "a tool"), "a tool")
    except SpecError:
        return False
    return True


def _left_alone(settings: GuardSettings, reason: str) -> Plan:
    return Plan(replace(settings, mode=Mode.OFF), stood_down=reason)


def _spec(request: TurnRequest) -> TurnSpec:
    if (arguments := request.arguments) is None:
        functions, builtins = offered_tools(() if request.prompt is None else request.prompt)
        arguments = {"tools": [{"name": name} for name in functions], "builtin_tools": builtins}
    own = {"response_format": request.response_format, "thinking_budget": request.thinking_budget}
    spec = TurnSpec(**{**arguments, **{key: v for key, v in own.items() if v is not None}})
    spec._earlier_asides = request.earlier_asides
    return spec


def _may_be_forced(word: str, spec: TurnSpec) -> bool:
    """Whether a mask might leave no token but the last one of `word`."""
    if spec.is_constrained:
        return True
    end = "".join(word.split()[-1:])
    header_words = (forms.ROLE, *forms.Channel, *forms.CONTENT_TYPES)
    recipients = (forms.TO + name for name in (*spec.may_call.names, *spec.may_call.namespaces))
    return len(end) < 2 or "<|" in word or any(end in text for text in (*header_words, *recipients))
