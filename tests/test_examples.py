"""Every example runs on the stand-in."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
CLEAN_ANSWER = r"answer: ['\"].+, faults: \[\]"
CLIENTS = {
    "per_request_flag": r"report: None\nguard: .+\n  report: \{'mode': 'guard', 'faults': \[\]\}",
    "agent_loop": r"\[get_weather\('.+'\)\]\n\w+",
    "pydantic_answer": r"Capital\(capital='.+', continent='\w+'\)",
    "repair_client_side": r"answer: ['\"]",
    "exported_tag": CLEAN_ANSWER,
}
OFFLINE = [pytest.param("offline_vllm", marks=pytest.mark.server), "with_transformers"]


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


EXPORT = pytest.param("exported_tag", marks=pytest.mark.needs_vllm(0, 35, why="its xgrammar"))


@pytest.mark.parametrize("name", [EXPORT if name == "exported_tag" else name for name in CLIENTS])
def test_a_client(plain_server, name):
    assert re.search(CLIENTS[name], run(name, "--base-url", plain_server.url + "/v1"))


@pytest.mark.parametrize("name", OFFLINE)
def test_an_offline_example(standin_model, name):
    assert re.search(CLEAN_ANSWER, run(name))


def test_the_alerts_use_counters_and_labels_that_a_server_has(server):
    exported = server.http.get("/metrics").text
    rules = (EXAMPLES / "alerts.yml").read_text()
    used = re.findall(r"(harmony_guard_\w+)(?:\{(.*?)\})?", rules)
    assert used
    for name, selector in used:
        for label, values in re.findall(r'(\w+)=~?"(.*?)"', selector) or [("", "")]:
            for value in values.split("|"):
                wanted = f'{label}="{value}"' if label else ""
                assert re.search(rf"^{name}\b.*{wanted}", exported, re.MULTILINE), (name, wanted)
