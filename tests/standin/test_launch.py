"""The platform plugin, the command, and a server that fails to start."""

import os
import subprocess
import sys

import pytest

from harmony_guard.cli import main
from harmony_guard.standin import environment
from harmony_guard.standin.server import ServerError, serve

pytestmark = pytest.mark.server

ASK = """
import os
from harmony_guard.standin import platform_plugin
for os.environ["RIVAL"] in ("absent", "broken", "present"):
    print(platform_plugin())
"""
RIVAL = """
import os
def plugin():
    return {"absent": None, "present": "rival.Platform"}[os.environ["RIVAL"]]
"""


def ask(env, folder):
    (folder / "rival.py").write_text(RIVAL)
    (info := folder / "rival-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: rival\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[vllm.platform_plugins]\nrival = rival:plugin\n")
    env = {**env, "RIVAL": "absent", "VLLM_LOGGING_LEVEL": "ERROR"}
    output = subprocess.check_output([sys.executable, "-c", ASK], env=env, cwd=folder, text=True)
    return output.split()


def test_the_plugin_is_inert_unless_asked_for(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "HARMONY_GUARD_STANDIN"}
    assert ask(env, tmp_path) == ["None"] * 3


def test_the_plugin_stands_aside_for_one_that_finds_its_hardware(tmp_path):
    ours = "harmony_guard.standin.platform.StandinPlatform"
    assert ask(environment(), tmp_path) == [ours, ours, "None"]


def test_the_command_puts_the_users_flags_last(standin_model, monkeypatch):
    def execve(program, arguments, env):
        raise SystemExit((arguments, env))

    monkeypatch.setattr(os, "execve", execve)
    with pytest.raises(SystemExit) as replaced:
        main(["standin", "--served-model-name", "mine", "-dp", "2"])
    arguments, env = replaced.value.code
    assert arguments[arguments.index("serve") + 1] == str(standin_model)
    assert arguments[-4:] == ["--served-model-name", "mine", "-dp", "2"]
    assert env["HARMONY_GUARD_STANDIN"] == "1"


def test_the_command_explains_an_unusable_cache(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HARMONY_GUARD_CACHE", str(tmp_path / "file"))
    assert main(["standin"]) == 2
    assert "Set HARMONY_GUARD_CACHE" in capsys.readouterr().err


def test_a_server_that_dies_is_reported_with_its_log(standin_model, tmp_path):
    (tmp_path / "vllm.py").write_text("raise SystemExit('a broken install')")
    with (
        pytest.raises(ServerError, match=r"exited with status 1(?s:.*)a broken install"),
        serve(env={"PYTHONPATH": str(tmp_path)}),
    ):
        pass
