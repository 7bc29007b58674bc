"""`vllm run-batch`, beside a server that gets the same bodies."""

import json
import sys

import pytest

from harmony_guard.engines.vllm import compat
from harmony_guard.standin import MODEL_NAME
from harmony_guard.standin.topics import TOOLS
from tests import forked
from tests.engines.vllm.turns import ANSWER, BROKEN, CALL, PROMPT, QUESTION
from tests.prompting.cases import CASES
from tests.servers import GUARD, replay

CHAT = "/v1/chat/completions"
SHAPE = {"type": "json_schema", "json_schema": {"name": "sky", "schema": {"enum": ["wet"]}}}
SHELL = {"type": "custom", "custom": {"name": "shell"}}
BODIES = {
    **{name: each["body"] for name, each in CASES.items() if each["path"] == CHAT},
    "format": {"response_format": SHAPE},
    "broken": {"vllm_xargs": replay(BROKEN)},
    "retried": {"tools": TOOLS, "vllm_xargs": replay(CALL.replace("weather", "user"), ANSWER)},
    "custom tool": {
        "tools": [SHELL],
        "vllm_xargs": replay("<|channel|>commentary to=functions.shell<|message|>ls<|call|>"),
    },
    "half a pair": {"messages": [{"role": "user", "content": "Hi \ud83d"}]},
    "repair": {"guided_decoding": "repair", "vllm_xargs": replay(BROKEN)},
    "off": CASES["ref-defs-1"]["body"] | {"guided_decoding": False},
    "refused": {"vllm_xargs": {"harmony_guard_mask": "sometimes"}},
}


def line(name, body):
    is_raw = "prompt" in body
    common = {"model": MODEL_NAME, "seed": 1, "max_tokens": 60, "return_token_ids": True}
    body = common | ({} if is_raw else {"messages": QUESTION}) | body
    url = "/v1/completions" if is_raw else CHAT
    return {"custom_id": name, "method": "POST", "url": url, "body": body | {"request_id": name}}


def comparable(reply):
    for choice in reply["choices"]:
        for call in choice.get("message", {}).get("tool_calls") or ():
            del call["id"]
    fields = ("choices", "prompt_token_ids", "harmony_guard")
    return {name: reply.get(name) for name in fields}, reply["usage"]["completion_tokens"]


def captured(folder):
    turns = (json.loads(line) for path in folder.glob("*.jsonl") for line in path.open())
    return {each["request_id"]: each | {"time": None} for each in turns}


@pytest.mark.parametrize(
    "command",
    [
        ["-m", "vllm.entrypoints.cli.main", "run-batch"],
        pytest.param(["-m", "vllm.entrypoints.launchers.run_batch"], marks=pytest.mark.slow),
    ],
)
def test_a_line_is_served_as_its_body_is(server, capture_folder, standin_model, tmp_path, command):
    raw = {"raw": {"prompt": PROMPT, "vllm_xargs": replay(BROKEN)}}
    bodies = BODIES | (raw if compat.version() >= (0, 34) else {})
    lines = [line(name, body) for name, body in bodies.items()]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    flags = ["-i", tmp_path / "in", "-o", tmp_path / "out", "--model", standin_model, *GUARD]
    flags += ["--served-model-name", MODEL_NAME, "--worker-cls", "tests.worker.ScriptedWorker"]
    result = forked.run(
        [sys.executable, *command, *flags, "--enforce-eager"],
        HARMONY_GUARD_CAPTURE=str(tmp_path / "captures"),
    )
    assert result.returncode == 0, result.stdout[-3000:]

    outputs = map(json.loads, (tmp_path / "out").read_text().splitlines())
    for sent, output in zip(lines, outputs, strict=True):
        headers = {"content-type": "application/json"}
        served = server.http.post(sent["url"], content=json.dumps(sent["body"]), headers=headers)
        assert output["response"]["status_code"] == served.status_code
        if sent["custom_id"] == "refused":
            assert output["error"]["error"]["message"] == served.json()["error"]["message"]
        else:
            assert comparable(output["response"]["body"]) == comparable(served.json())
    ours = captured(tmp_path / "captures")
    assert {"chatcmpl-broken", "chatcmpl-retried", "chatcmpl-repair"} <= ours.keys()
    assert ours["chatcmpl-broken"] == captured(capture_folder)["chatcmpl-broken"]
