"""A call to a tool that is not on offer: withhold it, tell the model, and let the turn go on.

sampled   reasoning  <|start|>assistant  call  [note <|start|>assistant]  answer or call
client    reasoning  <|start|>assistant                                   answer or call
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from harmony_guard.decoding.budget import default_reserve
from harmony_guard.decoding.fractions import LINE_BREAK
from harmony_guard.prompting.tokens import render_tool_result
from harmony_guard.protocol import forms
from harmony_guard.protocol.policy import Unoffered
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import Marker
from harmony_guard.serving.plan import Plan

MAX_TRIES = 2

_MAX_LISTED = 64
_LEAST_ROOM = 4
"""An answer's header, and one token."""
_END, _MESSAGE = Marker.END.value, Marker.MESSAGE.value


class Generation(NamedTuple):
    """One request to the engine. A turn takes another after its gate has kept something back."""

    plan: Plan
    prompt: Sequence[int]
    room: int = 0


def plan_retry(
    last: Generation,
    sampled: Sequence[int],
    recipient: str,
    tries: int,
    context: int,
    may_reason: bool,
) -> Generation | None:
    """What follows the withheld call that ends `sampled`. None if no room is left."""
    spec, settings = last.plan.spec, last.plan.settings
    assert spec is not None and spec.max_tokens is not None
    is_last = tries >= MAX_TRIES
    note = render_tool_result(recipient, _explain(recipient, spec, is_last))
    prompt = [*last.prompt, *sampled, *note]
    room = min(spec.max_tokens - len(sampled), context - len(prompt))
    if room < _LEAST_ROOM:
        return None
    marks = [at for at, token in enumerate(sampled) if token in (_MESSAGE, _END)]
    lengths = [end - start - 1 for start, end in pairwise(marks) if sampled[end] == _END]
    # The reserve stays that of the whole turn, so reasoning must end where it had to before.
    reserve = default_reserve(spec.max_tokens) if settings.reserve is None else settings.reserve
    settings = settings._replace(reserve=reserve)
    if is_last:
        settings = settings._replace(unoffered=Unoffered.STEER)
        spec = spec.replace(tool_choice="none") if spec.may_answer else spec
    if not may_reason or spec.thinking_budget is not None:
        left = max(0, (spec.thinking_budget or 0) - sum(lengths)) if may_reason else 0
        spec = spec.replace(thinking_budget=left)
    return _go_on(last.plan._replace(settings=settings, spec=spec), prompt, room, len(lengths))


def plan_resume(last: Generation, kept: Sequence[int]) -> Generation:
    """What follows a numeral that has lost its fraction. A line break keeps it from coming back."""
    assert last.plan.spec is not None and last.plan.spec.max_tokens is not None
    prompt, room = [*last.prompt, *kept, LINE_BREAK], last.plan.spec.max_tokens - len(kept) - 1
    return _go_on(last.plan, prompt, room)


def _go_on(plan: Plan, prompt: Sequence[int], room: int, messages: int = 0) -> Generation:
    """`messages` counts those of the last generation that are to stand as earlier ones."""
    own = plan.host_policy
    own = own._replace(earlier_messages=own.earlier_messages + messages, is_mended=True)
    plan = plan._replace(sampling={}, host_policy=own)
    return Generation(plan.for_prompt(prompt, room), prompt, room)


def _explain(recipient: str, spec: TurnSpec, is_last: bool) -> str:
    names = [*spec.may_call.names, *(name + ".*" for name in spec.may_call.namespaces)]
    problem = f"Error: no tool named {recipient[: forms.MAX_NAME_LENGTH]} is available."
    if spec.may_answer and (is_last or not names):
        return f"{problem} No tool can be called now. Answer the user directly."
    more = f", and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    listed = ", ".join(names[:_MAX_LISTED]) + more
    advice = "If none fits, answer the user directly." if spec.may_answer else "Call one of them."
    return f"{problem} The available tools are: {listed}. {advice}"
