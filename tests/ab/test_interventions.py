"""What `ab` makes of the guard's reports."""

from harmony_guard.ab import summary
from harmony_guard.ab.grading import Measure
from harmony_guard.ab.plan import Arm, Run, Settings
from harmony_guard.ab.report import render_report
from harmony_guard.ab.results import Results
from harmony_guard.ab.samples import choose_samples
from harmony_guard.ab.workload import Case
from harmony_guard.protocol.vocabulary import encode
from tests.ab.helpers import ANSWER, BAD_CHANNEL, CALL, THINK, WEATHER, outcome

OTHER_CALL = CALL.replace("get_weather", "get_rich")
CALLS = [{"name": "get_weather", "arguments": '{"city":"Paris"}'}]
AT = len(encode(THINK)) + 1


def guarded(turn, *kinds, **fields):
    found = [{"kind": kind, "position": AT} for kind in kinds]
    return outcome(turn, report={"mode": "guard", "faults": [], "interventions": found}, **fields)


def compare(*pairs):
    run = Run(Settings("m"), [Arm.OFF, Arm.GUARD], len(pairs), "w", [Case(WEATHER)])
    outcomes = {(arm, n): pair[i] for n, pair in enumerate(pairs) for i, arm in enumerate(run.arms)}
    return Results(run, outcomes)


def test_interventions_are_counted_by_kind_and_marked_in_the_turn():
    results = compare(
        (outcome(BAD_CHANNEL), guarded(ANSWER, "unknown_channel")),
        (outcome(ANSWER), guarded(ANSWER, "budget", "budget")),
        (outcome(ANSWER), guarded(ANSWER)),
    )
    assert results.arms[Arm.GUARD].interventions == {"unknown_channel": 1, "budget": 1}
    assert "Stepped in: unknown_channel" in render_report(results)
    assert "1 of 3 turns in guard (33.3%) would have been malformed" in " ".join(
        summary.findings(results)
    )
    [sample] = choose_samples(results, 1)
    assert [piece.text for piece in sample.turns[1].pieces if piece.is_redrawn] == ["final"]
    assert '<span class="intervention">guard: unknown_channel</span>' in render_report(results)


def test_a_mask_that_reports_nothing_is_not_said_to_have_prevented_nothing():
    results = compare((outcome(BAD_CHANNEL), guarded(ANSWER, "budget")))
    assert "would have been malformed" not in " ".join(summary.findings(results))


def test_a_steered_call_is_made_up_and_one_after_a_retry_is_not():
    retried = guarded(CALL, "unknown_function", calls=CALLS, output_tokens=2 * len(encode(CALL)))
    results = compare(
        (outcome(OTHER_CALL), guarded(CALL, calls=CALLS)),
        (outcome(OTHER_CALL), retried),
        (outcome(OTHER_CALL), guarded(ANSWER)),
        (outcome(CALL, calls=CALLS), guarded(CALL, calls=CALLS)),
    )
    marks = [graded.marks[Measure.MADE_UP_CALL] for graded in results.grades[Arm.GUARD].values()]
    assert marks == [True, False, False, False]
    assert results.arms[Arm.OFF].count(Measure.MADE_UP_CALL) == 0


def test_tokens_are_saved_only_where_a_loop_was_closed():
    results = compare(
        (outcome(THINK, output_tokens=8000), guarded(ANSWER, "loop", output_tokens=2000)),
        (outcome(THINK, output_tokens=500), guarded(ANSWER, "budget", output_tokens=400)),
    )
    assert results.to_json()["arms"]["guard"]["loop_tokens_saved"] == 6000
