import pytest

from harmony_guard.ab.workload import tool_exchange
from tests.ab.helpers import WEATHER, ab, results, stored


def test_a_checkpoint_is_compared_with_no_server(standin_model, one_thread, tmp_path):
    out = tmp_path / "out"
    history = WEATHER["messages"] + tool_exchange("c", "get_weather", {"city": "Paris"}, "sunny")
    workload = [WEATHER | {"expect": {"tool": "get_weather"}}, WEATHER | {"messages": history}]
    flags = ("--model", standin_model, "--temperature", "0,3", "--max-tokens", 48)
    assert ab(out, *flags, workload=workload) == 0

    found = results(out)
    off, repair, guard = found["arms"].values()
    assert found["stand_in"]
    assert off["malformed"] == repair["malformed"] > guard["malformed"] == 0
    assert min(off["right_tool"], guard["right_tool"]) >= 1
    assert off["removed_probability"] is None
    removed = [record["removed_probability"] for record in stored(out, "guard").values()]
    assert removed[::2] == [0, 0]
    assert min(removed[1::2]) > 0.1
    assert guard["removed_probability"]["mean"] == pytest.approx(sum(removed) / 4)


def test_what_cannot_run_is_refused(tmp_path, capsys):
    assert ab(tmp_path / "out", "--model", tmp_path, "--arms", "strict-tools") == 2
    assert "needs --base-url" in capsys.readouterr().err
    assert ab(tmp_path / "out", "--model", tmp_path) == 2
    assert "cannot load" in capsys.readouterr().err
