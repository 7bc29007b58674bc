import shutil

import httpx
import pytest

from harmony_guard.ab.plan import Arm, Run, Settings
from harmony_guard.ab.store import Store
from harmony_guard.cli import demo, main
from tests import forked
from tests.ab.helpers import ANSWER, outcome, results, words
from tests.ab.test_report import STORED


@pytest.mark.server
def test_the_demo_shows_a_broken_turn_beside_a_guarded_one(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "_TEMPERATURES", [2.0])  # so that a few requests are enough
    earlier = Store(tmp_path)
    earlier.begin(Run(Settings("m"), [Arm.OFF], 1, demo._WORKLOAD, demo.workload()))
    earlier.add(Arm.GUARD, 0, outcome(ANSWER + "stale"))

    with forked.launching():
        assert main(["demo", "--requests", "12", "--out", str(tmp_path)]) == 0

    found, printed = results(tmp_path), capsys.readouterr().out
    assert found["arms"]["off"]["malformed"] > found["arms"]["guard"]["malformed"] == 0
    assert found["arms"]["guard"]["graded"] == 12
    assert "off: malformed │ guard: well-formed" in words(printed)
    assert "say nothing about gpt-oss" in words(printed)
    assert printed.endswith(f"Report: {tmp_path / 'report.html'}\n")
    with pytest.raises(httpx.ConnectError):
        httpx.get(found["settings"]["base_url"], trust_env=False)


@pytest.mark.server
def test_the_demo_never_replaces_a_real_run(tmp_path, capsys):
    out = shutil.copytree(STORED, tmp_path / "out")
    assert main(["demo", "--out", str(out)]) == 2
    assert "holds another run" in capsys.readouterr().err
    assert (out / "outcomes.jsonl").read_bytes() == (STORED / "outcomes.jsonl").read_bytes()
