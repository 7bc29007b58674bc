"""Alike requests share one plan, and nothing of their turns."""

from unittest.mock import Mock

import pytest

from harmony_guard import TurnSpec
from harmony_guard.engines.vllm import params
from harmony_guard.engines.vllm.backend import sharing_key
from harmony_guard.engines.vllm.channels import Ticket
from harmony_guard.engines.vllm.compat.engine import SamplingParams
from harmony_guard.engines.vllm.host import Host
from harmony_guard.protocol.policy import NO_POLICY, Policy, Unoffered
from harmony_guard.serving import guards
from harmony_guard.serving.settings import GuardSettings, Mode
from tests.judge import ids

SETTINGS = GuardSettings(Mode.GUARD)
TICKET = Ticket(SETTINGS, 1, Policy(Unoffered.RETRY, is_lenient=True), b"{}")
PROMPT = ids("<|start|>user<|message|>Hi<|end|><|start|>assistant")


def test_a_ticket_reaches_the_engine_whole():
    TICKET.put_on(sent := SamplingParams())
    assert Ticket.of(sent) == TICKET and Ticket.of(sent).policy.unoffered is Unoffered.RETRY


def test_new_turns_share_whatever_their_prompts():
    other = ids("<|start|>user<|message|>Bye<|end|><|start|>assistant")
    key = sharing_key(TICKET, PROMPT)
    assert key is not None and key == sharing_key(TICKET._replace(number=2), other)


@pytest.mark.parametrize("change", [{"spec": b'{"max_tokens":9}'}, {"policy": NO_POLICY}])
def test_another_ticket_has_another_key(change):
    assert sharing_key(TICKET._replace(**change), PROMPT) != sharing_key(TICKET, PROMPT)


@pytest.mark.parametrize("parent", [None, "a request"])
def test_only_choices_share_if_the_engine_must_read_the_prompt(parent):
    assert sharing_key(TICKET._replace(parent=parent), PROMPT + ids("<|channel|>final")) == parent


def test_each_request_starts_at_the_start():
    shared = guards.GuardFactory(TurnSpec(), NO_POLICY, PROMPT)
    for _ in range(2):
        guard, failure = shared.new_guard()
        assert all(map(guard.accept, ids("<|channel|>final<|message|>Hi<|return|>")))
        assert guard.finished and failure is None


def test_a_failure_does_not_reach_later_requests(monkeypatch):
    shared = guards.GuardFactory(TurnSpec(), NO_POLICY, PROMPT)
    with monkeypatch.context() as patch:
        patch.setattr(guards, "Guard", Mock(side_effect=MemoryError))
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
