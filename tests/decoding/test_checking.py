"""Checking a token with no mask: it agrees with the mask, and it says what went wrong."""

import random

import pytest

from harmony_guard import Guard, TurnSpec
from harmony_guard.constraints import guidance
from harmony_guard.decoding import constrained, header, json_object
from harmony_guard.decoding.fail_open import FailOpenGuard
from harmony_guard.decoding.strays import diagnose
from harmony_guard.protocol.faults import BUDGET, FaultKind
from harmony_guard.serving.checker import MAX_REDRAWS, WITHIN_TOKENS, TurnChecker
from tests import judge
from tests.decoding.test_soundness import CASES
from tests.judge import ids, plain
from tests.walks import allowed, allows, hostile_token, mask_of

PROPERTIES = {
    "name": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 200},
    "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    "unit": {"enum": ["celsius", "fahrenheit"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["name"]}
STRICT = {"name": "strict", "strict": True, "parameters": SCHEMA}
SPECS = {name: arguments for name, (arguments, _) in CASES.items()} | {
    "strict": {"tools": [STRICT], "tool_choice": "required", "thinking_budget": 0},
    "regex": {"response_format": {"type": "regex", "regex": "(é|null)+"}, "max_tokens": 30},
    "budget": CASES["auto"][0] | {"max_tokens": 40},
}
THOUGHT = "<|channel|>analysis<|message|>Hm"
NEXT = THOUGHT + "<|end|><|start|>assistant<|channel|>"
ANSWER = NEXT + "final<|message|>"
CALL = NEXT + "commentary to=functions.{}<|message|>"


@pytest.mark.parametrize(
    ("name", "is_open"), [*((name, False) for name in SPECS), ("chat", True), ("budget", True)]
)
def test_a_guard_that_is_never_asked_for_a_mask_judges_alike(name, is_open):
    spec = TurnSpec(**SPECS[name])
    for seed in range(25):
        rng, masked, tokens = random.Random(seed), Guard(spec, open_recipient=is_open), []
        checking = Guard(spec, open_recipient=is_open)
        while not masked.finished and len(tokens) < 80:
            row = mask_of(masked)
            probes = [hostile_token(rng, row if n < 3 else None) for n in range(16)]
            for token in probes:
                accepted = checking.accept(token)
                assert accepted == allows(row, token), judge.raw([*tokens, token])
                checking.rollback(accepted)
                if not accepted:
                    stray = diagnose(checking, token)
                    assert stray == diagnose(masked, token) and stray.kind in {*FaultKind, BUDGET}
                    assert stray.meant is None or allows(row, stray.meant)
            tokens.append(probes[0])
            assert masked.accept(probes[0]) and checking.accept(probes[0])


@pytest.mark.parametrize("tool", ["strict", "loose"])
def test_checking_builds_no_mask(monkeypatch, tool):
    guard = Guard(TurnSpec([STRICT, {"name": "loose"}], max_tokens=4096))
    for phase in (header.HeaderPhase, json_object.JsonObjectPhase, constrained.ConstrainedPhase):
        monkeypatch.delattr(phase, "row")
    monkeypatch.delattr(guidance._Matcher, "fill")
    assert all(map(guard.accept, ids(CALL.format(tool) + '{"name": "abc"}<|call|>')))


def test_only_accept_raises_when_a_mask_was_too_costly(monkeypatch):
    def give_up(matcher, row):
        raise RuntimeError("too complex")

    guard = Guard(TurnSpec([STRICT]))
    assert all(map(guard.accept, ids(CALL.format("strict"))))
    monkeypatch.setattr(guidance._Matcher, "fill", give_up)
    assert mask_of(guard).any()
    with pytest.raises(RuntimeError, match="too complex"):
        guard.accept(plain("{")[0])


@pytest.mark.parametrize(
    ("source", "arguments", "kind", "closer"),
    [
        (ANSWER + "Hi<|end|>", {}, "wrong_closer", judge.RETURN),
        (ANSWER + "Hi<|endoftext|>", {}, "wrong_closer", judge.RETURN),
        (THOUGHT + "<|call|>", {}, "wrong_closer", judge.END),
        (CALL.format("f") + "{}<|return|>", {}, "wrong_closer", judge.CALL),
        (THOUGHT + "<|start|>", {}, "missing_closer", judge.END),
        (THOUGHT + "<|channel|>", {}, "missing_closer", judge.END),
        (ANSWER + "Hi<|start|>", {}, "missing_closer", None),
        (ANSWER + "<|return|>", {}, "no_answer", None),
        (THOUGHT + "<|end|><|return|>", {}, "no_answer", None),
        (ANSWER + "Hi<|message|>", {}, "stray_token", None),
        (THOUGHT + "<|end|>And", {}, "stray_text", None),
        (THOUGHT + "<|end|><|start|>assistantassistant", {}, "bad_header", None),
        (NEXT + "final<|channel|>", {}, "bad_header", None),
        (NEXT + "commentary to=functions.f<|channel|>", {}, "bad_header", None),
        (NEXT + "notes", {}, "unknown_channel", None),
        (NEXT + "comment<|message|>", {}, "unknown_channel", None),
        (NEXT + "commentary to=functions.get", {}, "unknown_function", None),
        (NEXT + "analysis to=python", {}, "unoffered_tool", None),
        (NEXT + "analysis to", {"tools": []}, "unoffered_tool", None),
        (NEXT + "commentary to", {"tool_choice": "none"}, "tool_choice_ignored", None),
        (NEXT + "final", {"tool_choice": "required"}, "tool_choice_ignored", None),
        (CALL.format("f") + '{"a"<|call|>', {}, "invalid_arguments", None),
        (CALL.format("f") + "[", {}, "invalid_arguments", None),
        (CALL.format("strict") + "[", {}, "invalid_arguments", None),
        (CALL.format("strict") + '{"name": 1', {}, "schema_mismatch", None),
        (ANSWER + "Hi", {"response_format": {"type": "json_object"}}, "schema_mismatch", None),
        (THOUGHT + " so", {"thinking_budget": 1}, "budget", None),
        (NEXT + "analysis", {"thinking_budget": 1}, "budget", None),
        (
            (THOUGHT + "<|end|><|start|>assistant") * 16 + "<|channel|>analysis",
            {"tools": []},
            "too_many_asides",
            None,
        ),
    ],
)
def test_the_kind_of_a_stray_and_what_was_meant(source, arguments, kind, closer):
    guard = Guard(TurnSpec(**{"tools": [{"name": "f"}, STRICT], **arguments}))
    *good, bad = ids(source)
    assert all(map(guard.accept, good)) and not guard.accept(bad)
    assert diagnose(guard, bad) == (kind, closer)


def checker_after(source, min_tokens=0):
    checker = TurnChecker(FailOpenGuard(Guard(), pytest.fail), False, None, min_tokens)
    assert checker.check(ids(source)) == len(ids(source)) - 1 and checker.has_strayed
    return checker


def test_a_wrong_closer_leaves_only_the_right_one_unless_the_turn_must_go_on():
    assert allowed(checker_after(ANSWER + "Hi<|end|>").mask()).tolist() == [judge.RETURN]
    assert len(allowed(checker_after(ANSWER + "Hi<|end|>", min_tokens=50).mask())) > 1000


def test_the_mask_comes_off_after_one_token_of_a_body_or_at_the_end_of_a_header():
    checker = checker_after(NEXT + "notes")
    checker.redraw()
    for source, wants_mask in [("final", True), ("<|message|>", False)]:
        checker.commit(ids(source))
        assert checker.wants_mask == wants_mask
    assert checker.check(ids("Hi<|message|>there")) == 1
    checker.redraw()
    checker.commit(plain("!"))
    start = len(ids(NEXT))
    assert checker.interventions == [("unknown_channel", start), ("stray_token", start + 3)]
    assert not checker.wants_mask


def test_a_host_may_leave_the_rest_of_a_header_unmasked():
    checker, start = checker_after(NEXT + "notes"), len(ids(NEXT))
    checker.redraw()
    checker.commit(ids("final"), masks_header=False)
    assert not checker.wants_mask
    assert checker.status().masked(start + 2) == [False] * start + [True, False]


@pytest.mark.parametrize("gap", [1, 9, 10, 70])
def test_the_mask_stays_on_only_after_8_redraws_in_64_tokens(gap):
    checker, redraws = checker_after(THOUGHT + "<|message|>"), 0
    while redraws < 3 * MAX_REDRAWS and checker.status().mask_reason is None:
        checker.redraw()
        checker.commit(plain(" so"))
        redraws += 1
        words = plain(" on") * (gap - 1)
        assert checker.wants_mask or checker.check([*words, judge.MESSAGE]) == gap - 1
    if gap * (MAX_REDRAWS - 1) < WITHIN_TOKENS:
        assert (redraws, checker.status().mask_reason) == (MAX_REDRAWS, "redraw_limit")
    else:
        assert (redraws, checker.wants_mask) == (3 * MAX_REDRAWS, False)
