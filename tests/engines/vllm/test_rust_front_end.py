"""vLLM's Rust front end, where only the engine's side of the guard runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harmony_guard.standin.topics import TOOLS
from tests import servers
from tests.engines.vllm.turns import BROKEN, CALL, FUNCTIONS, PROMPT, QUESTION
from tests.judge import raw, verdict
from tests.servers import replay

pytestmark = pytest.mark.server
with_chat = pytest.mark.needs_vllm(0, 35, why="its Rust front end to serve chat with gpt-oss")


@pytest.fixture(scope="module")
def rust(tmp_path_factory):
    env = {"VLLM_USE_RUST_FRONTEND": "1", "HARMONY_GUARD_MODE": "guard"}
    with servers.start(env=env, log=tmp_path_factory.mktemp("rust") / "log") as client:
        yield client


def failures(rust, mode, limits):
    """Before 0.36 a turn that is malformed or ends inside a header gets a 500."""

    def fails(seed, max_tokens):
        xargs = {"harmony_guard": mode, "harmony_guard_sampling": "off"}
        xargs["harmony_guard_unoffered"] = "steer"
        body = {"messages": QUESTION, "tools": TOOLS, "temperature": 1.6, "vllm_xargs": xargs}
        body |= {"seed": seed, "max_tokens": max_tokens, "return_token_ids": True}
        if (response := rust.post("/v1/chat/completions", **body)).is_error:
            assert "harmony output parsing failed" in response.text
            return True
        (choice,) = response.json()["choices"]
        if choice["finish_reason"] == "length":
            return b"<|message|>" not in raw(choice["token_ids"]).rpartition(b"<|end|>")[2]
        return bool(verdict(choice["token_ids"], FUNCTIONS))

    with ThreadPoolExecutor(24) as pool:
        return sum(pool.map(fails, range(len(limits)), limits))


@with_chat
@pytest.mark.parametrize("limits", [[120] * 80, [*range(3, 40)] * 2], ids=["hot", "tight"])
def test_turns_break_without_the_guard_and_never_with_it(rust, limits):
    assert failures(rust, "off", limits) > failures(rust, "guard", limits) == 0


@with_chat
def test_tools_can_be_called(rust):
    reply = rust.json(
        "/v1/chat/completions", messages=QUESTION, tools=TOOLS, vllm_xargs=replay(CALL)
    )
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "get_weather", "arguments": '{"city":"Oslo"}'}


def test_a_raw_prompt_is_guarded(rust):
    def written(mode):
        return rust.complete(PROMPT, vllm_xargs=replay(BROKEN, harmony_guard=mode))["token_ids"]

    assert verdict(written("off")) and verdict(written("guard")) is None


def test_a_bad_value_fails_that_request_alone(rust):
    response = rust.post("/v1/completions", prompt=PROMPT, vllm_xargs={"harmony_guard": "on"})
    assert response.is_error and rust.is_healthy()
    assert "vllm_xargs.harmony_guard is 'on'" in rust.log()
