"""The gateway before each real engine, through the official client, judged on token ids."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from harmony_guard.cli import main
from harmony_guard.gateway.adapters.base import Draw
from harmony_guard.gateway.startup import connect
from harmony_guard.gateway.upstream import Upstream
from harmony_guard.serving.settings import Mode
from harmony_guard.standin import MODEL_NAME
from harmony_guard.standin.server import launch
from harmony_guard.standin.topics import FUNCTION_QUESTIONS, TOOLS
from tests import judge
from tests.engines.vllm.turns import APIS, FUNCTIONS, PROMPT, QUESTION
from tests.gateway import engines, hosting

CHAT = "/v1/chat/completions"
KEY = "for-clients"
ENGINES = [
    engines.llama_cpp,
    pytest.param(engines.vllm, marks=pytest.mark.server),
    engines.old_vllm,
    engines.sglang,
]


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    with request.param() as server:
        yield server


@pytest.fixture(scope="module")
def gateway(engine):
    """Started by its command, as a user would."""
    command = [*engines.COMMAND, "gateway", "--upstream", engine.url]
    env = os.environ | {"HARMONY_GUARD_API_KEY": KEY}
    with launch(command, env) as server, hosting.client(server.url) as client:
        client.http.headers["Authorization"] = f"Bearer {KEY}"
        yield client
        assert client.metric("harmony_guard_errors_total") == 0
        assert "Traceback" not in server.log.read_text() and KEY not in server.log.read_text()


@pytest.fixture(scope="module")
def chat(gateway):
    """Returns a choice, and the report."""

    def send(stream=False, messages=QUESTION, max_tokens=80, xargs=(), extra=(), **fields):
        fields |= {"model": MODEL_NAME, "messages": messages, "max_tokens": max_tokens}
        fields["extra_body"] = {"return_token_ids": True, "vllm_xargs": dict(xargs), **dict(extra)}
        if not stream:
            reply = client.chat.completions.create(**fields)
            return reply.choices[0], reply.harmony_guard
        state, tokens = ChatCompletionStreamState(), []
        for chunk in client.chat.completions.create(stream=True, **fields):
            tokens += chunk.choices[0].token_ids
            state.handle_chunk(chunk)
        choice = state.current_completion_snapshot.choices[0]
        choice.token_ids = tokens
        return choice, chunk.harmony_guard

    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(
        base_url=f"{gateway.url}/v1", api_key=KEY, max_retries=0, http_client=http
    ) as client:
        assert [model.id for model in client.models.list()] == [MODEL_NAME]
        yield send


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_call_and_then_an_answer(chat, stream):
    choice, report = chat(stream, tools=TOOLS, temperature=0)
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("get_weather", "tool_calls")
    assert (report["mode"], report["faults"], report.get("interventions")) == ("guard", [], None)

    said = choice.message.model_dump(include={"role", "reasoning", "tool_calls"})
    result = {"role": "tool", "tool_call_id": call.id, "content": FUNCTION_QUESTIONS[0].result}
    choice, _ = chat(stream, [*QUESTION, said, result], tools=TOOLS, temperature=0)
    assert choice.message.content and choice.finish_reason == "stop"
    assert judge.verdict(choice.token_ids) is None


def test_hot_turns_stray_and_come_out_well_formed(chat):
    def turns(mode, count):
        xargs = {"harmony_guard": mode, "harmony_guard_sampling": "off"}
        hot = {"temperature": 1.4, "top_p": 1, "extra": {"top_k": 0, "min_p": 0}, "xargs": xargs}
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(lambda n: chat(n % 2, tools=TOOLS, seed=n, **hot), range(count))
            return [(c, report) for c, report in found if c.finish_reason != "length"]

    assert any(judge.verdict(c.token_ids, FUNCTIONS) for c, _ in turns("repair", 10))
    guarded = turns("guard", 20)
    assert not any(judge.served_verdict(c.token_ids, report, FUNCTIONS) for c, report in guarded)
    assert {report["mode"] for _, report in guarded} == {"guard"}
    assert sum("interventions" in report for _, report in guarded) >= 3


def test_a_strict_format_and_a_named_tool_hold(chat):
    schema = {
        "properties": {"sky": {"enum": ["sunny", "grey"]}, "dry": {"type": "boolean"}},
        "required": ["sky", "dry"],
        "additionalProperties": False,
        "type": "object",
    }
    shape = {"type": "json_schema", "json_schema": {"name": "sky", "schema": schema}}
    choice, _ = chat(response_format=shape, temperature=0, max_tokens=200)
    jsonschema.validate(json.loads(choice.message.content), schema)

    named = {"type": "function", "function": {"name": "get_time"}}
    choice, _ = chat(tools=TOOLS, tool_choice=named, temperature=0)
    assert judge.verdict(choice.token_ids, ["get_time"], may_answer=False) is None


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_characters_of_several_tokens_come_whole(chat, stream):
    text = "棚 🫙 ᚠᚢ"
    choice, report = chat(stream, extra={"structured_outputs": {"choice": [text]}}, seed=1)
    assert (choice.message.content, report["faults"]) == (text, [])
    assert judge.verdict(choice.token_ids) is None


def test_a_stream_has_the_ids_inside_a_character(engine):
    """The stand-in rates them alike, so a bias sets their order and a penalty stops repeats."""
    jar = judge.plain("🫙")
    bias = {token: 100 - rank / 2 for rank, token in enumerate(jar)}
    sampling = {"temperature": 0, "presence_penalty": 2}

    async def stream():
        adapter, _ = await connect(Upstream(engine.url, 300), None, Mode.GUARD)
        draw = Draw(MODEL_NAME, judge.ids(PROMPT), len(jar), sampling, bias)
        async with adapter.upstream, aclosing(adapter.stream(draw)) as steps:
            return [token async for step in steps for token in step]

    assert len(jar) > 1 and asyncio.run(stream()) == jar


def test_bytes_that_are_no_character_are_drawn_again(chat):
    lead = 158  # E2 begins a character, and cannot go on with one
    choice, report = chat(logit_bias={lead: 100}, max_tokens=16, temperature=0)
    assert "\ufffd" not in (choice.message.content or "x")[:-1] and report["mode"] == "guard"
    assert "invalid_utf8" in {each["kind"] for each in report["interventions"]}


def test_mode_off_is_the_engines_own_route_with_its_ids(gateway):
    reply = gateway.chat(temperature=0, max_tokens=80, guided_decoding="off")
    assert "harmony_guard" not in reply
    assert judge.verdict(reply["choices"][0]["token_ids"]) is None
    assert list(gateway.stream(CHAT, messages=QUESTION, max_tokens=30, guided_decoding="off"))


def test_a_turn_may_have_all_the_room_that_the_context_leaves(chat):
    choice, _ = chat(max_tokens=None, temperature=0)
    assert choice.finish_reason == "stop"


def test_doctor(gateway, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert main(["doctor", gateway.url]) == 0


@pytest.mark.parametrize(
    "api", ["chat", *(pytest.param(a, marks=pytest.mark.slow) for a in APIS[1:])]
)
def test_ab(gateway, monkeypatch, tmp_path, api):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    flags = ["--out", str(tmp_path), "--requests", "6", "--max-tokens", "64", "--api", api]
    assert main(["ab", "--base-url", gateway.url, *flags]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["stand_in"] and results["arms"].keys() == {"off", "repair", "guard"}
    assert (results["arms"]["guard"]["graded"], results["arms"]["guard"]["malformed"]) == (6, 0)
    assert "could not be confirmed" not in (tmp_path / "report.html").read_text()
