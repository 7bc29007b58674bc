"""Each route, streamed or not. `tests/apis` has every shape of a reply, with no server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.vllm.turns import ANSWER, APIS, CALL, CALL_HEADER, THOUGHT, ask
from tests.field_cases import FIELD_CASES
from tests.servers import replay, script

PREAMBLE = THOUGHT + "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"

each_route = pytest.mark.parametrize("api", APIS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def check_field_cases(host, api, stream, cases):
    """Each reads over HTTP as the library reads it."""

    def check(case):
        xargs = replay(case.tokens, harmony_guard="repair")
        case.check(api, ask(host, api, stream, case.tools, len(case.tokens), vllm_xargs=xargs))

    with ThreadPoolExecutor(16) as pool:
        assert len(list(pool.map(check, cases))) > 10


@both_ways
@each_route
def test_field_cases(host, api, stream):
    """The plugin's Responses has code of its own for damaged turns, and so gets them all."""
    is_own_code = host.pid and api == "responses"
    share = FIELD_CASES[2 * APIS.index(api) + stream :: 6]
    check_field_cases(host, api, stream, FIELD_CASES if is_own_code else share)


@both_ways
@each_route
def test_a_guarded_call_is_delivered(host, api, stream):
    reply = ask(host, api, stream, vllm_xargs=replay(CALL))
    assert reply.calls == [("get_weather", '{"city":"Oslo"}')] and not reply.cut
    assert reply.report == {"mode": "guard", "faults": []}


@both_ways
@each_route
def test_a_cut_call_says_so_and_is_not_completed(host, api, stream):
    tokens = script(CALL_HEADER + '{"city":"Somewhere very far away from here')
    reply = ask(host, api, stream, max_tokens=len(tokens), vllm_xargs=replay(tokens))
    assert reply.cut and reply.report["faults"] == ["truncated"]
    whole_objects_only = api == "messages" and not stream
    partial = [("get_weather", '{"city":"Somewhere very far away from here')]
    assert reply.calls == ([] if whole_objects_only else partial)


@both_ways
@each_route
@pytest.mark.parametrize("closer", ["<|end|><|start|>user", "<|call|>", "<|endoftext|>"])
def test_an_answer_with_the_wrong_closer_simply_stops(host, api, stream, closer):
    reply = ask(host, api, stream, vllm_xargs=replay(ANSWER.replace("<|return|>", closer)))
    found = [{"kind": "wrong_closer", "position": len(script(ANSWER)) - 1}]
    report = {"mode": "guard", "faults": [], "interventions": found}
    assert reply == ("Think first.", "It is sunny. 🫙", [], False, report)


def test_a_schema_mismatch_is_reported_and_the_call_delivered(host):
    reply = ask(host, "chat", vllm_xargs=replay(CALL_HEADER + '{"town":1}<|call|>'))
    assert reply.calls == [("get_weather", '{"town":1}')]
    assert reply.report == {"mode": "guard", "faults": ["schema_mismatch"]}


@both_ways
def test_reasoning_can_be_left_out(host, stream):
    reply = ask(host, "chat", stream, include_reasoning=False, vllm_xargs=replay(ANSWER))
    assert (reply.reasoning, reply.content) == ("", "It is sunny. 🫙")


def test_a_preamble_and_an_answer_have_their_phases(host):
    body = {"input": "Hi", "vllm_xargs": replay(PREAMBLE + ANSWER)}
    *events, last = host.stream("/v1/responses", **body)
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    for items in (host.json("/v1/responses", **body)["output"], last["response"]["output"], done):
        phases = [item["phase"] for item in items if item["type"] == "message"]
        assert phases == ["commentary", "final_answer"]
