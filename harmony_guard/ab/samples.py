"""Turns to show, each beside the other arm's for the same prompt and seed."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from harmony_guard.ab.bodies import text_of
from harmony_guard.ab.grading import Grade, Measure
from harmony_guard.ab.plan import Arm, Trial
from harmony_guard.ab.results import Results
from harmony_guard.files import printable
from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.faults import Fault
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL

_MAX_FAULTS = 3
_CONTEXT_TOKENS = 24
"""Shown around each fault, and at each end of a turn."""
_MAX_CHARACTERS = 240
_HARMS = {
    Measure.CHANGED_BY_PROMPT: "A prompt fix changed a good reply",
    Measure.CHANGED_GOOD: "A good reply changed",
    Measure.SCHEMA_MISMATCH: "A miss of the schema",
}
"""A request counts under the first that it has."""


class Piece(NamedTuple):
    kind: str
    """`text`, `marker` for special tokens, `gap` for what is left out, or a label: `fault`
    or `intervention`."""
    text: str
    at_fault: bool = False
    is_redrawn: bool = False


class Shown(NamedTuple):
    arm: Arm
    pieces: list[Piece]
    faults: list[Fault]
    reply: str
    is_broken: bool
    """The client got nothing that it can use, or arguments that miss their schema."""
    verdict: str


class Sample(NamedTuple):
    title: str
    trial: Trial
    prompt: str
    turns: list[Shown]


def choose_samples(results: Results, limit: int) -> list[Sample]:
    """One for each kind of first fault. The clearest broke a reply that the guard got right."""
    malformed = [
        (arm, graded)
        for arm, grades in results.grades.items()
        for graded in grades.values()
        if graded.faults
    ]
    malformed.sort(key=lambda pair: _clarity(results, *pair))
    samples, seen = [], set()
    for arm, graded in malformed:
        kind, number = graded.faults[0].kind, graded.trial.number
        if kind in seen or number in seen:
            continue
        seen |= {kind, number}
        turns = [_show(arm, graded)]
        other = results.grades[results.candidate].get(number)
        if arm is not results.candidate and other and other.outcome.token_ids:
            turns.append(_show(results.candidate, other))
        samples.append(_sample("A malformed turn", graded.trial, turns))
    return samples[:limit]


def choose_harms(results: Results, limit: int) -> list[Sample]:
    """The first few of each way in which the most guarded arm may have made a reply worse."""
    before, after = results.grades[results.baseline], results.grades[results.candidate]
    found: dict[str, list[Sample]] = {title: [] for title in _HARMS.values()}
    for number, graded in after.items() if after is not before else ():
        title = next((title for m, title in _HARMS.items() if graded.marks.get(m)), None)
        has_reply = number in before and not before[number].outcome.undelivered
        if title and has_reply and len(found[title]) < limit:
            turns = [_show(results.baseline, before[number]), _show(results.candidate, graded)]
            found[title].append(_sample(title, graded.trial, turns))
    return [sample for title in sorted(found) for sample in found[title]]


def _sample(title: str, trial: Trial, turns: list[Shown]) -> Sample:
    asked = [m for m in trial.request["messages"] if m["role"] == "user"]
    return Sample(title, trial, _brief(text_of(asked[-1]) if asked else ""), turns)


def _clarity(results: Results, arm: Arm, graded: Grade) -> tuple[int, ...]:
    other = results.grades[results.candidate].get(graded.trial.number, graded)
    return (
        arm is not Arm.GUARD,  # A fault under the guard must never be crowded out.
        results.run.arms.index(arm),
        not graded.marks[Measure.BROKEN],
        not other.marks.get(Measure.RIGHT_ARGUMENTS, other.marks.get(Measure.RIGHT_TOOL)),
        len(graded.faults),
        len(graded.outcome.token_ids or ()),
    )


def _show(arm: Arm, graded: Grade) -> Shown:
    outcome, faults = graded.outcome, graded.faults[:_MAX_FAULTS]
    if outcome.error is not None:
        parts = [f"HTTP {outcome.status}: {outcome.error}"]
    else:
        parts = [outcome.content, *(f"{c['name']}({c['arguments']})" for c in outcome.calls)]
    reply = _brief(" ".join(filter(None, parts)))
    # The report's positions do not apply to a replay that differs.
    redrawn = {} if outcome.replay == "different" else {at: k for k, at in outcome.interventions}
    pieces = list(_pieces(outcome.token_ids or [], faults, redrawn))
    misses = graded.marks.get(Measure.SCHEMA_MISMATCH, False)
    verdict = "malformed" if faults else "misses its schema" if misses else "well-formed"
    verdict = verdict if outcome.token_ids else "no turn"
    return Shown(arm, pieces, faults, reply, misses or graded.marks[Measure.BROKEN], verdict)


def _pieces(tokens: list[int], faults: list[Fault], redrawn: dict[int, str]) -> Iterator[Piece]:
    starts = {fault.position for fault in faults} | redrawn.keys()
    marked = {index for fault in faults for index in _extent(tokens, fault)}

    def look(index: int) -> tuple[str, bool, int | None]:
        """Neighbours that look alike make one piece."""
        if all(abs(index - anchor) > _CONTEXT_TOKENS for anchor in (0, len(tokens), *starts)):
            return "gap", False, None
        kind = "text" if tokens[index] < FIRST_SPECIAL else "marker"
        return kind, index in marked, index if kind == "marker" or index in starts else None

    def labels(position: int | None) -> list[Piece]:
        if position in redrawn:
            return [Piece("intervention", f"guard: {redrawn[position]}")]
        return [Piece("fault", fault.kind) for fault in faults if fault.position == position]

    for (kind, at_fault, place), indices in groupby(range(len(tokens)), look):
        run = [tokens[index] for index in indices]
        yield from labels(place)
        text = f"[{len(run)} tokens]" if kind == "gap" else printable(spell(run))
        yield Piece(kind, text, at_fault, place in redrawn)
    yield from labels(len(tokens))


def _extent(tokens: list[int], fault: Fault) -> range:
    """The token where a fault starts, and those after it that spell the text that was left out."""
    start, end = fault.position, fault.position + 1
    while end < min(len(tokens), start + _CONTEXT_TOKENS):
        if not fault.text.startswith(spell(tokens[start : end + 1])):
            break
        end += 1
    return range(start, end)


def _brief(text: str) -> str:
    return printable(text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + "...")
