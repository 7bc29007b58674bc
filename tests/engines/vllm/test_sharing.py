"""What requests share on their way to the engine, and what they do not."""

from unittest.mock import Mock

from harmony_guard import TurnSpec
from harmony_guard.engines.vllm import params
from harmony_guard.engines.vllm.channels import EnginePlan
from harmony_guard.engines.vllm.compat.engine import SamplingParams
from harmony_guard.engines.vllm.host import Host
from harmony_guard.protocol.policy import NO_POLICY, Policy, Unoffered
from harmony_guard.protocol.prompt import _offered_in
from harmony_guard.serving import guards
from harmony_guard.serving.planner import plan
from harmony_guard.serving.settings import GuardSettings, Mode
from tests.judge import ids

SETTINGS = GuardSettings(Mode.GUARD)
SENT = EnginePlan(SETTINGS, 1, Policy(Unoffered.RETRY, is_lenient=True), b"{}")
PROMPT = ids("<|start|>user<|message|>Hi<|end|><|start|>assistant")


def test_a_plan_reaches_the_engine_whole():
    SENT.put_on(sent := SamplingParams())
    assert EnginePlan.of(sent) == SENT and EnginePlan.of(sent).policy.unoffered is Unoffered.RETRY


def test_a_failure_does_not_reach_later_requests(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(guards, "Guard", Mock(side_effect=MemoryError))
        assert guards.new_guard(TurnSpec(), NO_POLICY, PROMPT, "first").failure == "compile"
    guard = guards.new_guard(TurnSpec(), NO_POLICY, PROMPT, "second")
    assert guard.failure is None and guard.advance(ids("Hi")) == 0


def prompt_with(tool="f", question="Hi", end="<|end|><|start|>assistant"):
    tools = f"namespace functions {{\ntype {tool} = () => any;\n}} // namespace functions"
    return ids(
        f"<|start|>developer<|message|>{tools}<|end|><|start|>user<|message|>{question}{end}"
    )


def planned(prompt, **fields):
    sent = SamplingParams(**fields)
    return plan(params.raw_request(Host(SETTINGS, 1000), SETTINGS, sent, prompt))


def test_a_batch_has_its_tools_read_once_and_each_prompt_keeps_its_room():
    before = _offered_in.cache_info().misses
    prompts = [prompt_with("once", "Hi " * count) for count in (1, 5, 9)]
    specs = [planned(each, seed=len(each), max_tokens=None).spec for each in prompts]
    assert _offered_in.cache_info().misses == before + 1
    assert [spec.max_tokens for spec in specs] == [1000 - len(each) for each in prompts]
    assert all(list(spec.functions) == ["once"] for spec in specs)


def test_no_tools_are_taken_for_those_of_another_prompt():
    called = "<|end|><|start|>assistant to=python<|channel|>analysis<|message|>1<|call|>"
    prompts = [prompt_with(), prompt_with("g"), prompt_with(end=called + "<|start|>assistant")]
    offered = [planned(each).spec.offered.names for each in prompts]
    assert offered == [("functions.f",), ("functions.g",), ("functions.f", "python")]
