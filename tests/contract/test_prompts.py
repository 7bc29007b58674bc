"""The prompt that reaches the model. Stock's is that of the same server in mode `off`."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from harmony_guard.engines.vllm import compat
from harmony_guard.standin import MODEL_NAME
from tests import data
from tests.engines.vllm.turns import ANSWER, THOUGHT
from tests.prompting.cases import CASES, HELLO, check_expectation, random_bodies, shown, text
from tests.servers import replay

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
LIMITS = {CHAT: "max_completion_tokens", RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}
KNOWS_STOCKS_FAULTS = compat.version() >= compat.NEWEST
"""An older vLLM garbles a faulty request in its own ways."""


@pytest.fixture
def sent(tmp_path):
    """Returns the prompt that the worker got and the report, or None twice for a refusal."""

    def send(host, path, body, limit=1, **xargs):
        record = tmp_path / uuid.uuid4().hex
        body = {key: value for key, value in body.items() if not key.startswith("stream")}
        body |= {"model": MODEL_NAME, LIMITS[path]: limit}
        response = host.post(path, **body, vllm_xargs={"record_prompt": str(record), **xargs})
        if response.is_error and xargs.get("harmony_guard") == "off":
            return None, None
        assert response.is_success, response.text
        return json.loads(record.read_text()), response.json().get("harmony_guard")

    return send


def tells_of_a_change(report):
    is_fixed = any(fault["fixed"] for fault in report.get("prompt", ()))
    return is_fixed or "web_search" in report.get("ignored", ())


@pytest.mark.parametrize("name", CASES)
def test_a_known_fault_is_fixed_and_reported_or_only_reported(host, server, sent, name):
    path, body = CASES[name]["path"], CASES[name]["body"]
    tokens, report = sent(host, path, body)
    check_expectation(tokens, CASES[name]["expect"])
    assert tokens == shown(path, body).tokens
    if not KNOWS_STOCKS_FAULTS:
        return
    stock, _ = sent(server, path, body, harmony_guard="off")
    assert tells_of_a_change(report) == (tokens != stock)

    reported, report = sent(host, path, body, harmony_guard="repair")
    assert text(reported) == text(stock or tokens)
    assert tells_of_a_change(report) == (stock is None)


def check_against_stock(server, sent, requests):
    def check(request):
        path, body = request
        stock, ours = sent(server, path, body, harmony_guard="off")[0], shown(path, body)
        if KNOWS_STOCKS_FAULTS or not ours.fixes.found:
            unfixed = ours.unfixed().tokens
            assert text(unfixed) == text(stock) and unfixed == stock
            assert (ours.tokens != stock) == ours.fixes.changed_prompt
        assert sent(server, path, body)[0] == ours.tokens
        return ours.fixes.changed_prompt

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(check, requests)) == {False, True}


def test_a_prompt_departs_from_stocks_only_where_a_fault_is_fixed(server, sent):
    bodies = (random_bodies(seed, is_clean=seed % 4 == 0) for seed in range(24))
    check_against_stock(server, sent, [pair for each in bodies for pair in each.items()])


def test_so_does_that_of_every_real_clients_request(server, sent):
    rows = data.load("client_requests")
    check_against_stock(server, sent, [(row["path"], row["body"]) for row in rows])


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_begun_answer_is_continued_under_the_guard(host, stream):
    begun = [HELLO, {"role": "assistant", "content": "It is"}]
    body = {"messages": begun, "max_tokens": 20, "vllm_xargs": replay(" sunny.<|end|>")}
    chat = {"continue_final_message": True, "add_generation_prompt": False}
    if stream:
        chunks, events = (
            list(host.stream(CHAT, **body, **chat)),
            list(host.stream(MESSAGES, **body)),
        )
        said = "".join(c["choices"][0]["delta"].get("content") or "" for c in chunks)
        written = "".join(each.get("delta", {}).get("text") or "" for each in events)
        replies = chunks[-1], events[-1]
    else:
        replies = host.json(CHAT, **body, **chat), host.json(MESSAGES, **body)
        said, written = (
            replies[0]["choices"][0]["message"]["content"],
            replies[1]["content"][0]["text"],
        )
    assert said == written == " sunny."
    for report in (reply["harmony_guard"] for reply in replies):
        assert report["prompt"] == [{"kind": "ignored_prefill", "fixed": True}]
        assert [each["kind"] for each in report["interventions"]] == ["wrong_closer"]


def test_faults_are_counted(host):
    def count(fixed):
        return host.metric("harmony_guard_prompt_faults_total", kind="hidden_schema", fixed=fixed)

    before, body = (count("true"), count("false")), CASES["ref-defs-1"]["body"]
    for policy in ("fix", "report", "report"):
        host.json(CHAT, **body, max_tokens=1, vllm_xargs={"harmony_guard_prompt": policy})
    assert (count("true"), count("false")) == (before[0] + 1, before[1] + 2)


def test_count_tokens_counts_the_prompt_that_the_model_would_get(host, sent):
    schema = CASES["ref-defs-1"]["body"]["tools"][0]["function"]["parameters"]
    body = {"messages": [HELLO], "tools": [{"name": "ship", "input_schema": schema}]}
    counted = host.json(f"{MESSAGES}/count_tokens", **body)["input_tokens"]
    assert counted == len(sent(host, MESSAGES, body)[0]) > len(shown(MESSAGES, body, False).tokens)


@pytest.mark.parametrize("mode", ["guard", "repair", "off"])
def test_so_does_tokenize(server, sent, mode):
    bodies = [each["body"] for each in CASES.values() if each["path"] == CHAT]
    if mode == "guard":
        bodies.append(
            {"messages": [HELLO], "tools": [{"type": "custom", "custom": {"name": "sh"}}]}
        )
    for body in bodies if mode == "guard" else [CASES["ref-defs-1"]["body"]]:
        counted = server.json("/tokenize", **body, vllm_xargs={"harmony_guard": mode})
        assert counted["tokens"] == sent(server, CHAT, body, harmony_guard=mode)[0]


def test_tokenize_ignores_a_flag_that_it_cannot_read(server):
    assert server.json("/tokenize", messages=[HELLO], vllm_xargs="odd")["count"]


def test_a_fix_never_costs_a_request_its_room(server, sent):
    body = CASES["ref-defs-1"]["body"]
    stock, _ = sent(server, CHAT, body, harmony_guard="off")
    tokens, report = sent(server, CHAT, body, limit=131_072 - len(stock), **replay(ANSWER))
    assert (tokens, report["prompt"]) == (stock, [{"kind": "hidden_schema", "fixed": False}])


def test_a_tool_loop_keeps_its_reasoning_when_the_output_comes_back(host, sent):
    preamble = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    call = " to=functions.f<|channel|>commentary json<|message|>{}<|call|>"
    turn = THOUGHT + preamble + THOUGHT + call
    body = {"tools": [{"type": "function", "name": "f"}], "input": [HELLO]}
    output = host.json(RESPONSES, **body, vllm_xargs=replay(turn))["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "4"}
    tokens, _ = sent(host, RESPONSES, body | {"input": [HELLO, *output, result]})
    assert f"Hello!<|end|><|start|>assistant{turn}<|start|>functions.f" in text(tokens)
