"""Turning the guard on and off, on a real server."""

import pytest

from harmony_guard.standin.topics import TOOLS
from tests.engines.vllm.load import hot_turns, malformed
from tests.engines.vllm.turns import ANSWER, APIS, BROKEN, QUESTION, ask
from tests.servers import replay

HOT = {"temperature": 1.6, "max_tokens": 150, "tools": TOOLS, "messages": QUESTION}


def test_the_model_breaks_the_format_alone_and_never_under_the_guard(server):
    assert malformed(hot_turns(server, 20, n=3, harmony_guard="off"))
    assert not malformed(hot_turns(server, 50, n=3))


def test_the_backend_option_guards_by_default_and_installing_does_not(server, plain_server):
    assert ask(server, "chat").report["mode"] == "guard"
    assert ask(plain_server, "chat").report is None


@pytest.mark.parametrize(
    ("flag", "mode"),
    [
        ({"vllm_xargs": {"harmony_guard": "guard"}}, "guard"),
        ({"vllm_xargs": {"harmony_guard": True}}, "guard"),
        ({"vllm_xargs": {"harmony_guard": "repair"}}, "repair"),
        ({"vllm_xargs": {"harmony_guard": False}}, None),
        ({"guided_decoding": True}, "guard"),
        ({"guided_decoding": "repair"}, "repair"),
        ({"guided_decoding": "off"}, None),
        ({"guided_decoding": {"backend": "harmony_guard"}}, "guard"),
        ({"guided_decoding_backend": "harmony_guard"}, "guard"),
    ],
)
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_a_request_chooses_its_mode(server, plain_server, api, flag, mode):
    body = {**flag, "vllm_xargs": replay(BROKEN) | flag.get("vllm_xargs", {})}
    for chosen in (server, plain_server):
        reply = ask(chosen, api, **body)
        assert (reply.report or {}).get("mode") == mode
        if mode != "guard":
            assert reply.content == ("It is sunny. 🫙" if mode else "")
        else:
            assert "bad_header" not in reply.report["faults"]


def test_flags_for_vllms_old_backends_stay_ignored(plain_server):
    for flag in ({"guided_decoding_backend": "xgrammar"}, {"guided_decoding": {"json": {}}}):
        assert ask(plain_server, "chat", **flag).report is None


@pytest.mark.parametrize(
    ("flag", "hint"),
    [
        ({"vllm_xargs": {"harmony_guard": "on"}}, '"guard", "repair", "off", true or false'),
        ({"vllm_xargs": {"harmony_guard": ["guard"]}}, '"guard", "repair", "off"'),
        ({"guided_decoding": 2}, '"guard", "repair", "off"'),
        ({"guided_decoding_backend": "harmony-guard"}, 'use "harmony_guard"'),
        ({"guided_decoding": True, "vllm_xargs": {"harmony_guard": "off"}}, "guard and off"),
        ({"vllm_xargs": {"harmony_guard_sampling": "hot"}}, '"clamp", "pin" or "off"'),
        ({"vllm_xargs": {"harmony_guard_reserve": -1}}, "a number of tokens"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_value_gets_a_400_that_lists_the_good_ones(plain_server, flag, hint, stream):
    for path, body in [
        ("/v1/chat/completions", {"messages": QUESTION}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/completions", {"prompt": "Hi"}),
    ]:
        response = plain_server.post(path, stream=stream, **body, **flag)
        assert response.status_code == 400 and hint in response.json()["error"]["message"]


def test_a_bad_value_gets_a_400_on_vllms_other_endpoints_too(server):
    xargs = {"harmony_guard": "on"}
    response = server.post("/v1/chat/completions/batch", messages=[QUESTION], vllm_xargs=xargs)
    assert response.status_code == 400
    assert '"guard", "repair", "off"' in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"stop": ["the"]},
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
    ],
)
def test_mode_off_is_the_same_with_and_without_the_backend(server, plain_server, body):
    for seed in range(4):
        replies = [
            server.chat(**HOT, **body, seed=seed, vllm_xargs={"harmony_guard": "off"}),
            plain_server.chat(**HOT, **body, seed=seed),
        ]
        ours, stock = (reply["choices"][0] for reply in replies)
        assert ours["token_ids"] == stock["token_ids"]
        assert ours["message"]["content"] == stock["message"]["content"]
        assert replies[0].keys() == replies[1].keys()


@pytest.mark.parametrize("api", APIS)
def test_a_well_formed_turn_reads_as_stock_reads_it(server, api):
    guarded = ask(server, api, vllm_xargs=replay(ANSWER))
    stock = ask(server, api, vllm_xargs=replay(ANSWER, harmony_guard="off"))
    assert guarded == stock._replace(report={"mode": "guard", "faults": []})


def test_a_token_that_gets_past_the_mask_leaves_the_rest_to_the_parser(server):
    before = server.metric("harmony_guard_stand_downs_total", reason="refused_token")
    reply = server.chat(vllm_xargs=replay(BROKEN, force=True))
    assert reply["choices"][0]["message"]["content"] == "It is sunny. 🫙"
    assert reply["choices"][0]["stop_reason"] is None
    assert reply["harmony_guard"] == {
        "mode": "repair",
        "faults": ["bad_header"],
        "stood_down": "refused_token",
    }
    assert server.metric("harmony_guard_stand_downs_total", reason="refused_token") == before + 1
