"""A good reply that changes, or a call that misses its schema, shows as plainly as a gain."""

import pytest

from harmony_guard.ab import summary
from harmony_guard.ab.plan import Arm, Run, Settings
from harmony_guard.ab.results import Results
from harmony_guard.ab.samples import choose_harms
from harmony_guard.ab.store import Store
from harmony_guard.ab.workload import Case
from harmony_guard.cli import main
from tests.ab.helpers import ANSWER, BAD_CHANNEL, CALL, WEATHER, outcome, results, words

FIXED = {"mode": "guard", "faults": [], "prompt": [{"kind": "hidden_schema", "fixed": True}]}
UNFIXED = FIXED | {"prompt": [{"kind": "missing_reasoning", "fixed": False}]}


def called(arguments, **fields):
    turn = CALL.replace('{"city":"Paris"}', arguments)
    return outcome(turn, calls=[{"name": "get_weather", "arguments": arguments}], **fields)


HELLO, PARIS = outcome(ANSWER, "Hello there."), called('{"city":"Paris"}')
PAIRS = {
    "the same": (HELLO, HELLO, 0, 0),
    "spelled otherwise": (PARIS, called('{ "city": "Paris" }'), 0, 0),
    "it was malformed": (outcome(BAD_CHANNEL), HELLO, 0, 0),
    "it missed its schema": (called('{"town":1}'), PARIS, 0, 0),
    "another value": (PARIS, called('{"city":"Rome"}', report=UNFIXED), 1, 0),
    "another prompt": (HELLO, called('{"city":"Rome"}', report=FIXED), 1, 1),
    "an error": (HELLO, outcome([], error="No.", status=400), 1, 0),
    "a miss": (outcome(BAD_CHANNEL), called('{"town":1}'), 0, 0),
}


def compared(pairs):
    run = Run(Settings("m"), [Arm.OFF, Arm.GUARD], len(pairs), "w", [Case(WEATHER)])
    return run, {
        (arm, n): pair[at] for n, pair in enumerate(pairs) for at, arm in enumerate(run.arms)
    }


@pytest.mark.parametrize("name", PAIRS)
def test_what_counts_as_a_good_reply_that_changed(name):
    arms = Results(*compared([PAIRS[name]])).to_json()["arms"]
    counts = {arm: (each["changed_good"], each["changed_by_prompt"]) for arm, each in arms.items()}
    assert counts == {"off": (0, 0), "guard": PAIRS[name][2:]}


def test_a_prompt_fix_does_not_explain_a_turn_in_which_the_guard_stepped_in():
    report = FIXED | {"interventions": [{"kind": "budget", "position": 3}]}
    found = Results(*compared([(HELLO, called("{}", report=report))])).to_json()["arms"]["guard"]
    assert (found["changed_good"], found["changed_by_prompt"]) == (1, 0)


def test_harm_stands_beside_the_headline_with_its_samples(tmp_path, capsys):
    run, outcomes = compared(list(PAIRS.values()))
    found = Results(run, outcomes)
    mismatches, changed = list(summary.findings(found))[2:4]
    assert mismatches.startswith("Schema mismatches: 12.5% in off, 12.5% in guard.")
    assert "3 of the 5" in changed and "A prompt fix explains 1, which leaves 2." in changed
    assert [(each.title, each.trial.number) for each in choose_harms(found, 1)] == [
        ("A good reply changed", 4),
        ("A miss of the schema", 7),
        ("A prompt fix changed a good reply", 5),
    ]
    missed = choose_harms(found, 1)[1].turns[1]
    assert (missed.verdict, missed.is_broken) == ("misses its schema", True)

    (store := Store(tmp_path)).begin(run)
    for (arm, number), each in outcomes.items():
        store.add(arm, number, each)
    assert main(["ab", "--rebuild", str(tmp_path)]) == 0
    assert results(tmp_path)["arms"]["guard"]["changed_good"] == 3
    assert "Good replies changed 0/8 3/8" in words(
        "".join(capsys.readouterr().out.splitlines()[:12])
    )
    assert "Possible harm in guard" in (tmp_path / "report.html").read_text()
