"""Requests that were planned alike share one plan in the engine, and nothing of their turns."""

from unittest.mock import Mock

import pytest

from harmony_guard import TurnSpec
from harmony_guard.engines.vllm import turns
from harmony_guard.engines.vllm.channels import Ticket
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.settings import GuardSettings, Mode
from tests.judge import ids

SETTINGS = GuardSettings(Mode.GUARD)
TICKET = Ticket(SETTINGS, watcher=1, spec=b"{}")
PROMPT = ids("<|start|>user<|message|>Hi<|end|><|start|>assistant")


def test_new_turns_share_whatever_their_prompts():
    other = ids("<|start|>user<|message|>Bye<|end|><|start|>assistant")
    key = turns.sharing_key(TICKET, PROMPT, 100)
    assert key is not None and key == turns.sharing_key(TICKET._replace(watcher=2), other, 100)
    assert key != turns.sharing_key(TICKET, PROMPT, 99)


@pytest.mark.parametrize(
    "change",
    [{"spec": b'{"tools":[]}'}, {"earlier_messages": 1}, {"settings": GuardSettings(Mode.REPAIR)}],
    ids=lambda change: next(iter(change)),
)
def test_another_ticket_has_another_key(change):
    changed = TICKET._replace(**change)
    assert turns.sharing_key(changed, PROMPT, 100) != turns.sharing_key(TICKET, PROMPT, 100)


@pytest.mark.parametrize("parent", [None, "a request"])
def test_only_choices_share_if_the_engine_must_read_the_prompt(parent):
    ticket = TICKET._replace(parent=parent)
    assert turns.sharing_key(ticket, PROMPT + ids("<|channel|>final"), 100) == parent
    assert turns.sharing_key(ticket._replace(spec=b""), PROMPT, 100) == parent


def test_each_request_starts_at_the_start():
    shared = turns.Turns(Plan(SETTINGS, TurnSpec()), PROMPT)
    for _ in range(2):
        guard, failure = shared.new_guard()
        assert all(map(guard.accept, ids("<|channel|>final<|message|>Hi<|return|>")))
        assert guard.finished and failure is None


def test_a_failure_does_not_reach_later_requests(monkeypatch):
    shared = turns.Turns(Plan(SETTINGS, TurnSpec()), PROMPT)
    with monkeypatch.context() as patch:
        patch.setattr(turns, "Guard", Mock(side_effect=MemoryError))
        assert shared.new_guard() == (None, "compile")
    guard, failure = shared.new_guard()
    assert guard is not None and failure is None
