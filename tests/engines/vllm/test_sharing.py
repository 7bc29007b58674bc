"""Alike requests share one plan, and nothing of their turns."""

from unittest.mock import Mock

import pytest

from harmony_guard import TurnSpec
from harmony_guard.engines.vllm import params, turns
from harmony_guard.engines.vllm.channels import Ticket
from harmony_guard.engines.vllm.compat.engine import SamplingParams
from harmony_guard.engines.vllm.host import Host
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


def prompt_with(tool="f", question="Hi", end="<|end|><|start|>assistant"):
    tools = f"namespace functions {{\ntype {tool} = () => any;\n}} // namespace functions"
    return ids(
        f"<|start|>developer<|message|>{tools}<|end|><|start|>user<|message|>{question}{end}"
    )


def planned(prompt, **fields):
    return params.plan_params(Host(SETTINGS, 1000), SamplingParams(**fields), prompt, None)


def test_a_batch_has_its_tools_read_once_and_each_prompt_keeps_its_room(monkeypatch):
    monkeypatch.setattr(params, "plan", reader := Mock(wraps=params.plan))
    prompts = [prompt_with("once", "Hi " * count) for count in (1, 5, 9)]
    specs = [planned(each, seed=len(each), max_tokens=None).spec for each in prompts]
    assert reader.call_count == 1
    assert [spec.max_tokens for spec in specs] == [1000 - len(each) for each in prompts]
    assert all(list(spec.functions) == ["once"] for spec in specs)


def test_no_plan_is_taken_for_that_of_another_prompt_or_setting(monkeypatch):
    called = "<|end|><|start|>assistant to=python<|channel|>analysis<|message|>1<|call|>"
    ends = [
        "",
        "<|end|>",
        "<|end|><|start|>assistant<|channel|>final",
        called + "<|start|>assistant",
    ]
    prompts = [prompt_with(), prompt_with("g"), *(prompt_with(end=end) for end in ends)]
    settings = [
        {},
        {"temperature": 1.5},
        {"ignore_eos": True},
        {"bad_words": ["final"]},
        {"thinking_token_budget": 5},
        {"max_tokens": 1, "logprobs": 1},
        {"extra_args": {"harmony_guard": "repair"}},
        {"extra_args": {"harmony_guard_spec": '{"tools": [{"name": "h"}]}'}},
    ]

    def plans():
        found = (planned(prompt, **fields) for prompt in prompts for fields in settings)
        return [(p.settings, repr(p.spec), p.stood_down, p.sampling, p.lead.written) for p in found]

    shared = plans()
    monkeypatch.setattr(params, "_plan_from_prompt", params.plan)
    assert shared == plans()
