"""Against the real vLLM."""

import pytest

from harmony_guard.ab.builtin import builtin_workload
from harmony_guard.ab.workload import ask
from harmony_guard.protocol.vocabulary import encode
from tests.ab.helpers import ANSWER, BAD_CHANNEL, CALL, THINK, WEATHER, ab, results, stored, words
from tests.servers import replay

EXPECT = {"tool": "get_weather", "arguments": {"city": "Paris"}}
DOUBLED = CALL.replace(" <|constrain|>json", "<|channel|>commentary")
SCRIPTED = [
    WEATHER | {"vllm_xargs": replay(CALL), "expect": EXPECT},
    WEATHER | {"vllm_xargs": replay(DOUBLED)},
    ask("Hello!", max_tokens=64, vllm_xargs=replay(BAD_CHANNEL)),
    ask("Hello!", max_tokens=64, vllm_xargs=replay(ANSWER), stop=["there"]),
]


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_each_arm_does_what_it_says(server, tmp_path, capsys, api, stream):
    out = tmp_path / "out"
    flags = ("--base-url", server.url, "--api", api, stream, "--temperature", 0)
    assert ab(out, *flags, workload=SCRIPTED) == 0
    found = results(out)
    arms = found["arms"]

    def across(field):
        return [arm[field] for arm in arms.values()]

    assert list(arms) == ["off", "strict-tools", "repair", "guard"]
    assert (found["model"], found["stand_in"]) == ("harmony-guard-standin", True)
    assert across("requests") == across("graded") == [4] * 4
    assert across("malformed") == [2, 1, 2, 0]
    assert across("truncated") == across("right_arguments") == [1] * 4
    assert arms["off"]["faults"] == {"bad_header": 2}
    assert across("broken") == [1, 1, 0, 0]
    assert across("http_error") == ([1, 1, 0, 0] if api == "responses" else [0] * 4)
    assert encode(BAD_CHANNEL) in [record["token_ids"] for record in stored(out, "off").values()]
    assert (arms["guard"]["cost"]["first_token_seconds_p50"] is not None) == (stream == "--stream")

    printed = words(capsys.readouterr().out)
    assert "could not be confirmed" not in printed
    assert ("ids of a replay" in printed) == (api != "chat")


def test_responses_and_its_replay_agree_on_every_kind_of_builtin_request(server, tmp_path):
    out = tmp_path / "out"
    one_each = {case.group: case.request for case in builtin_workload()[1::2]}
    flags = ("--api", "responses", "--arms", "guard", "--max-tokens", 48, "--temperature", 1.3)
    assert ab(out, "--base-url", server.url, *flags, workload=list(one_each.values())) == 0
    assert [record["replay"] for record in stored(out, "guard").values()] == ["same"] * 9


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
def test_a_withheld_call_counts_as_output(server, tmp_path, api, stream):
    missing = CALL.replace("get_weather", "bake_bread")
    length = len(encode(missing))
    request = WEATHER | {"vllm_xargs": replay(missing), "max_tokens": length, "temperature": 0}
    flags = ("--base-url", server.url, "--api", api, stream, "--arms", "guard")
    assert ab(tmp_path / "out", *flags, workload=[request]) == 0
    record = stored(tmp_path / "out", "guard")[0]
    assert len(record["token_ids"]) < record["output_tokens"] == length
    assert record["replay"] == (None if api == "chat" else "same")


def test_an_answer_before_a_withheld_call_is_not_malformed(server, tmp_path):
    missing = ANSWER.replace("<|return|>", "<|end|><|start|>assistant")
    missing += CALL.removeprefix(THINK).replace("get_weather", "bake_bread")
    request = WEATHER | {"vllm_xargs": replay(missing, ANSWER), "max_tokens": 256}
    flags = ("--base-url", server.url, "--arms", "guard", "--temperature", 0)
    assert ab(tmp_path / "out", *flags, workload=[request]) == 0
    assert stored(tmp_path / "out", "guard")[0]["content"].count("Hello there.") == 2
    assert results(tmp_path / "out")["arms"]["guard"]["malformed"] == 0


def test_sampling_is_a_separate_factor(plain_server, tmp_path):
    flags = ("--base-url", f"{plain_server.url}/v1", "--temperature", 2, "--requests", 8)
    assert ab(tmp_path / "same", *flags, "--arms", "off,repair,guard", workload=[WEATHER]) == 0
    off, repair = (stored(tmp_path / "same", arm) for arm in ("off", "repair"))
    assert all(off[n]["token_ids"] == repair[n]["token_ids"] for n in range(8))
    assert len({tuple(record["token_ids"]) for record in off.values()}) > 1
    arms = results(tmp_path / "same")["arms"]
    assert arms["off"]["malformed"] > arms["guard"]["malformed"] == 0
    assert arms["guard"]["sampling_changed"] == 0

    flags += ("--arms", "guard", "--sampling-policy")
    assert ab(tmp_path / "policy", *flags, workload=[WEATHER]) == 0
    assert results(tmp_path / "policy")["arms"]["guard"]["sampling_changed"] == 8


def test_a_guard_that_stands_down_is_reported(server, tmp_path, capsys):
    request = ask("Hello!", max_tokens=8, ignore_eos=True)
    assert (
        ab(tmp_path / "out", "--base-url", server.url, "--arms", "guard", workload=[request]) == 0
    )
    assert "1 of 1 requests ran without the mask" in words(capsys.readouterr().out)


def test_the_arm_stock_prompt_differs_from_guard_only_in_the_prompt(server, tmp_path):
    nested = next(case for case in builtin_workload() if case.group == "nested arguments")
    flags = ("--base-url", server.url, "--arms", "stock-prompt,guard", "--max-tokens", 16)
    assert ab(tmp_path, *flags, workload=[nested.request]) == 0
    for arm in ("stock-prompt", "guard"):
        report = stored(tmp_path, arm)[0]["report"]
        assert report["mode"] == "guard"
        assert report["prompt"] == [{"kind": "hidden_schema", "fixed": arm == "guard"}]
