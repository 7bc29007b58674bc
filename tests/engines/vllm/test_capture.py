"""From a real server's traffic to `check` and `ab`, on every endpoint."""

import json
import time
from itertools import product
from uuid import uuid4

from harmony_guard.cli import main
from harmony_guard.protocol.vocabulary import encode
from harmony_guard.serving.capture_format import files_in
from tests.ab.helpers import ab, results
from tests.engines.vllm.turns import ANSWER, APIS, BROKEN, PROMPT, ask
from tests.servers import replay


def captured(folder, mark, count):
    """The lines that hold `mark`, once the server's thread has written that many."""
    for _ in range(600):
        texts = (file.read_text() for file in files_in(folder))
        lines = [line for text in texts for line in text.split("\n")[:-1] if mark in line]
        if len(lines) >= count:
            break
        time.sleep(0.1)
    assert len(lines) == count
    return lines


def test_turns_are_captured_checked_and_replayed(server, capture_folder, tmp_path, capsys):
    mark, sent = uuid4().hex, list(product(APIS, (False, True), ("guard", "repair")))
    ask(server, "chat", vllm_xargs=replay(ANSWER, mark=mark))
    ask(server, "chat", vllm_xargs=replay(BROKEN, mark=mark, harmony_guard="off"))
    reports = [
        ask(server, api, stream, vllm_xargs=replay(BROKEN, mark=mark, harmony_guard=mode)).report
        for api, stream, mode in sent
    ]
    lines = captured(capture_folder, mark, len(sent))
    records = list(map(json.loads, lines))
    assert [record["report"] for record in records] == reports
    assert all(api in record["route"] for (api, _, _), record in zip(sent, records, strict=True))
    assert all(record["token_ids"] == encode(BROKEN) for record in records[1::2])

    (file := tmp_path / "capture.jsonl").write_text("\n".join(lines))
    assert main(["check", "--json", str(file)]) == 1
    for turn, report in zip(json.loads(capsys.readouterr().out)["turns"], reports, strict=True):
        assert [fault["kind"] for fault in turn["faults"]] == report["faults"]
        assert turn["interventions"] == report.get("interventions", [])

    out = tmp_path / "out"
    assert ab(out, "--base-url", server.url, "--arms", "off,guard", "--workload", file) == 0
    assert [arm["malformed"] for arm in results(out)["arms"].values()] == [len(sent), 0]


def test_each_turn_of_a_batch_is_found_by_the_responses_id_and_has_no_key(server, capture_folder):
    prompts = [encode(PROMPT), encode(PROMPT + "<|channel|>final<|message|>")]
    body = {"prompt": prompts, "n": 2, "max_tokens": 1, "cache_salt": "hush"}
    headers = {"Authorization": "Bearer hush"}
    reply = server.http.post("/v1/completions?key=hush", json=body, headers=headers).json()
    lines = captured(capture_folder, reply["id"], 4)
    assert "hush" not in "".join(lines)
    found = {record["choice"]: record["request"]["prompt"] for record in map(json.loads, lines)}
    assert found == {choice: prompts[choice // 2] for choice in range(4)}
