"""Judging one outcome: the turn on its token ids, and the reply as its client would."""

import json
import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from openai_harmony import HarmonyError, Role, StreamableParser

from harmony_guard.ab.outcome import STOP_STRING, Outcome, holds
from harmony_guard.ab.plan import Trial
from harmony_guard.ab.workload import Case
from harmony_guard.parsing import Part, Turn, parse
from harmony_guard.parsing.parser import parse_served
from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.faults import MALFORMING, Fault, FaultClass
from harmony_guard.protocol.forms import Kind
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, encoding

_MARKUP = re.compile(r"<\|\w+\|>")
_SHORTEST_LEAK = 12
"""Reasoning with fewer characters than this may turn up in an answer by chance."""


class Measure(StrEnum):
    """What is true or false of a request. The values are fields of `results.json`."""

    MALFORMED = "malformed"
    STRICT_PARSER_REFUSED = "strict_parser_refused"
    TRUNCATED = "truncated"
    SCHEMA_MISMATCH = "schema_mismatch"

    BROKEN = "broken"
    HTTP_ERROR = "http_error"
    EMPTY = "empty"
    LOST = "lost"
    BAD_CALL = "bad_call"
    MARKUP = "markup"
    REASONING_LEAK = "reasoning_leak"

    RIGHT_TOOL = "right_tool"
    RIGHT_ARGUMENTS = "right_arguments"
    CHANGED_GOOD = "changed_good"
    CHANGED_BY_PROMPT = "changed_by_prompt"
    MADE_UP_CALL = "made_up_call"
    PREVENTED = "prevented"
    REASONING_CUT = "reasoning_cut"
    TRANSPORT_FAILURE = "transport_failure"


@dataclass(frozen=True)
class Grade:
    trial: Trial
    outcome: Outcome
    marks: dict[Measure, bool]
    """A measure that cannot be judged for this request is absent."""
    faults: list[Fault]
    """Those that make the turn malformed."""
    is_good: bool = False
    """The turn has no fault of any class, and the reply is not broken."""


def grade(trial: Trial, outcome: Outcome) -> Grade:
    marks = {Measure.TRANSPORT_FAILURE: outcome.undelivered}
    if outcome.undelivered:
        return Grade(trial, outcome, marks, [])

    faults: list[Fault] = []
    is_clean = False
    damage = {Measure.HTTP_ERROR: outcome.error is not None}
    if outcome.error is None:
        damage |= _judge_reply(trial.case, outcome)
    if (ids := outcome.token_ids) is not None:
        turn = parse_served(ids, trial.case.spec, outcome.finish_reason, outcome.interventions)
        classes, is_clean = {fault.kind.fault_class for fault in turn.faults}, not turn.faults
        faults = [fault for fault in turn.faults if fault.kind.fault_class is FaultClass.FORMAT]
        marks |= {
            Measure.MALFORMED: bool(faults),
            Measure.STRICT_PARSER_REFUSED: _strict_parser_refuses(ids),
            Measure.TRUNCATED: FaultClass.TRUNCATION in classes,
            Measure.SCHEMA_MISMATCH: FaultClass.SCHEMA in classes,
        }
        if outcome.error is None and outcome.replay != "different":
            damage |= _compare(turn, outcome)
    marks |= damage | {Measure.BROKEN: any(damage.values())}
    marks[Measure.REASONING_CUT] = bool((outcome.report or {}).get("reasoning_cut"))
    if outcome.shows_interventions:
        marks[Measure.PREVENTED] = any(kind in MALFORMING for kind, _ in outcome.interventions)
    marks |= _judge_choice(trial.case.expect, outcome)
    return Grade(trial, outcome, marks, faults, is_clean and not marks[Measure.BROKEN])


def changes(baseline: Grade, graded: Grade) -> dict[Measure, bool]:
    """Whether a good reply has become another, and whether only its prompt can be the cause."""
    if baseline.outcome.undelivered or graded.outcome.undelivered:
        return {}
    before, after = baseline.outcome, graded.outcome
    is_changed = baseline.is_good and not _say_the_same(before, after)
    was_free = not (after.interventions or graded.marks[Measure.REASONING_CUT])
    return {
        Measure.CHANGED_GOOD: is_changed,
        Measure.CHANGED_BY_PROMPT: is_changed and was_free and _fixes(before) != _fixes(after),
    }


def _fixes(outcome: Outcome) -> set[str]:
    return {fault["kind"] for fault in (outcome.report or {}).get("prompt", ()) if fault["fixed"]}


def _say_the_same(one: Outcome, other: Outcome) -> bool:
    """But for the white space around the text, and the spelling of arguments."""
    calls, others = ([(c["name"], _arguments(c)) for c in each.calls] for each in (one, other))
    has_same_text = (one.error, one.content.strip()) == (other.error, other.content.strip())
    return has_same_text and calls == others


def made_up_call(unguarded: Grade, graded: Grade) -> bool:
    """Whether the mask turned a call to a tool that was not offered into a call to one that was."""
    outcome, spec = graded.outcome, graded.trial.case.spec
    turn = parse(unguarded.outcome.token_ids or (), finish_reason=unguarded.outcome.finish_reason)
    meant_another = any(not spec.may_call.admits(call.recipient) for call in turn.tool_calls)
    was_withheld = outcome.output_tokens > len(outcome.token_ids or ())
    is_unchanged = outcome.token_ids == unguarded.outcome.token_ids
    calls_offered = any(call["name"] in spec.functions for call in outcome.calls)
    return meant_another and calls_offered and not was_withheld and not is_unchanged


def _strict_parser_refuses(ids: list[int]) -> bool:
    """It is not told that the input has ended, so that a cut alone is no refusal."""
    parser = StreamableParser(encoding(), Role.ASSISTANT, strict=True)
    try:
        for token in ids:
            parser.process(token)
    except HarmonyError:
        return True
    return False


def _judge_reply(case: Case, outcome: Outcome) -> dict[Measure, bool]:
    texts = [outcome.content, *(text for call in outcome.calls for text in call.values())]
    # A model may quote a marker in ordinary tokens, and that is only text.
    ordinary = spell(token for token in outcome.token_ids or () if token < FIRST_SPECIAL)
    quoted = set(_MARKUP.findall(ordinary))
    return {
        Measure.EMPTY: not outcome.content.strip() and not outcome.calls,
        Measure.BAD_CALL: any(
            call["name"] not in case.spec.functions or _arguments(call) is None
            for call in outcome.calls
        ),
        Measure.MARKUP: not set(_MARKUP.findall("\n".join(texts))) <= quoted,
    }


def _compare(turn: Turn, outcome: Outcome) -> dict[Measure, bool]:
    """What the model wrote, against what the client got."""
    trimmed = outcome.finish_reason == STOP_STRING  # The client asked not to get the end.
    answers = [m.text for m in turn.messages if m.kind is Kind.ANSWER and not trimmed]
    thoughts = [m.text.strip() for m in turn.messages if m.part is Part.REASONING]
    called = {call.name for call in turn.tool_calls if call.complete}
    return {
        Measure.LOST: not all(holds(outcome.content, answer) for answer in answers)
        or not called <= {call["name"] for call in outcome.calls},
        Measure.REASONING_LEAK: any(
            len(text) >= _SHORTEST_LEAK
            and text in outcome.content
            and text not in (turn.content or "")
            for text in thoughts
        ),
    }


def _judge_choice(expect: dict[str, Any] | None, outcome: Outcome) -> dict[Measure, bool]:
    if expect is None:
        return {}
    if expect["tool"] is None:
        return {Measure.RIGHT_TOOL: not outcome.calls and bool(outcome.content.strip())}
    right = bool(outcome.calls) and outcome.calls[0]["name"] == expect["tool"]
    marks = {Measure.RIGHT_TOOL: right}
    if "arguments" in expect:
        given = _arguments(outcome.calls[0]) if right else None
        marks[Measure.RIGHT_ARGUMENTS] = (
            given is not None and expect["arguments"].items() <= given.items()
        )
    return marks


def _arguments(call: dict[str, str]) -> dict[str, Any] | None:
    try:
        arguments = json.loads(call["arguments"])
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None
