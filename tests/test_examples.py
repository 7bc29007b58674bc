"""Every example runs on the stand-in."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from prometheus_client import Counter, Gauge, Histogram

from harmony_guard.gateway import traffic
from harmony_guard.serving import metrics
from tests import forked
from tests.engines.vllm.turns import ANSWER
from tests.gateway import hosting
from tests.gateway.fake import FakeEngine

EXAMPLES = Path(__file__).parent.parent / "examples"
CLEAN_ANSWER = r"answer: ['\"].+, faults: \[\]"
CLIENTS = {
    "per_request_flag": r"report: None\nguard: .+\n  report: \{'mode': 'guard', 'faults': \[\]",
    "agent_loop": r"\[get_weather\('.+'\)\]\n\w+",
    "pydantic_answer": r"Capital\(capital='.+', continent='\w+'\)",
    "repair_client_side": r"answer: ['\"]",
    "exported_tag": CLEAN_ANSWER,
}


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


EXPORT = pytest.param("exported_tag", marks=pytest.mark.needs_vllm(0, 35, why="its xgrammar"))


@pytest.mark.parametrize("name", [EXPORT if name == "exported_tag" else name for name in CLIENTS])
def test_a_client(plain_server, name):
    assert re.search(CLIENTS[name], run(name, "--base-url", plain_server.url + "/v1"))


@pytest.mark.server
@pytest.mark.parametrize(
    ("name", "printed"),
    [("offline_vllm", r"answer: .+\ncall: get_weather\(\{"), ("with_transformers", CLEAN_ANSWER)],
)
def test_an_offline_example(standin_model, name, printed):
    result = forked.run([sys.executable, EXAMPLES / f"{name}.py"])
    assert result.returncode == 0 and re.search(printed, result.stdout), result.stdout[-3000:]


def alert_queries():
    [group] = yaml.safe_load((EXAMPLES / "alerts.yml").read_text())["groups"]
    return [rule["expr"] for rule in group["rules"]]


def dashboard_queries():
    dashboard = json.loads((EXAMPLES / "dashboard.json").read_text())
    return [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]


@pytest.mark.parametrize("queries", [alert_queries, dashboard_queries])
def test_queries_use_metrics_and_labels_that_a_server_has(server, queries):
    server.chat(max_tokens=2, temperature=1.5)  # Some series start with their first event.
    with hosting.hosted((engine := FakeEngine()).app) as url, hosting.gateway(url) as gateway:
        engine.play(ANSWER)
        gateway.chat()
        exported = server.http.get("/metrics").text + gateway.http.get("/metrics").text
    for query in queries():
        used = re.findall(r"(?:by \((\w+)\) \(\w+\()?([\w:]+)(?:\{([^}]*)\})?\[", query)
        assert len(used) == query.count("[") > 0, query
        for grouped, name, selector in used:
            wanted = [grouped and f"{grouped}="]
            for label, values in re.findall(r'(\w+)(?:=~?|!=)"([^"$]*)"', selector):
                wanted += [f'{label}="{value}"' for value in values.split("|")]
            for part in wanted:
                assert re.search(rf"^{name}\b.*{part}", exported, re.MULTILINE), (name, part)


def test_the_dashboard_shows_every_metric():
    shown = " ".join(dashboard_queries())
    found = (*vars(metrics).values(), *vars(traffic).values())
    counters = [each for each in found if isinstance(each, Counter | Gauge | Histogram)]
    assert counters
    for counter in counters:
        assert counter.describe()[0].name in shown
