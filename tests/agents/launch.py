"""Run a real coding agent as the manual's recipe sets it up, in a home of its own."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from harmony_guard.standin import MODEL_NAME

_ROOT = Path(__file__).parents[2]
_INSTALLED = _ROOT / ".tools/agents"
_PROGRAMS = _INSTALLED / "node_modules/.bin"
_QUIET_CODEX = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {exporter = "none", metrics_exporter = "none"}
features = {plugins = false, apps = false}
"""
_MCP_SERVER = f"""
[mcp_servers.docs]
command = '{sys.executable}'
args = ['{Path(__file__).with_name("mcp_server.py")}']
startup_timeout_sec = 60
required = true
"""


class Agents:
    """Each agent's method runs one task in `project`, and returns the finished process."""

    def __init__(self, url, folder):
        self._url, self._home, self.project = url, folder / "home", folder / "project"
        for each in (self._home / "tmp", self.project):
            each.mkdir(parents=True)

    def codex(self, task, has_catalog=False):
        config = self._recipe("codex.toml")
        if not has_catalog:
            config = config.replace("model_catalog_json", "# model_catalog_json")
        self._write(".codex/config.toml", _QUIET_CODEX + config + _MCP_SERVER)
        self._write(".codex/codex-models.json", self._recipe("codex-models.json"))
        # Its sandbox needs rights that containers lack. Every command here is the script's.
        flags = ("--skip-git-repo-check", "--sandbox", "danger-full-access")
        return self._run("codex", "exec", *flags, task)

    def claude(self, task, *flags):
        self._write(".claude/settings.json", self._recipe("claude-settings.json"))
        quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        flags += ("--permission-mode", "acceptEdits")
        return self._run("claude", "-p", task, *flags, ANTHROPIC_API_KEY="none", **quiet)

    def opencode(self, task):
        self._write(".config/opencode/opencode.json", self._recipe("opencode.json"))
        unwanted = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
        quiet = {f"OPENCODE_DISABLE_{name}": "1" for name in unwanted}
        return self._run("opencode", "run", "--title", "test", task, **quiet)

    def ai_sdk(self, task, *choices):
        program = _INSTALLED / "ai_sdk.mjs"
        return self._run(shutil.which("node"), program, self._url, MODEL_NAME, *choices, task)

    def pydantic_ai(self, task, *choices):
        python, program = (
            _INSTALLED / "python/bin/python",
            Path(__file__).with_name("pydantic_loop.py"),
        )
        return self._run(python, program, self._url, MODEL_NAME, *choices, task)

    def _recipe(self, name):
        text = (_ROOT / "examples/agents" / name).read_text()
        text = text.replace("http://localhost:8800", self._url)
        return text.replace("openai/gpt-oss-20b", MODEL_NAME)

    def _write(self, path, text):
        (self._home / path).parent.mkdir(parents=True, exist_ok=True)
        (self._home / path).write_text(text)

    def _run(self, program, *arguments, **env):
        env |= {"HOME": self._home, "TMPDIR": self._home / "tmp", "PATH": os.environ["PATH"]}
        with socket.socket() as deaf:  # As a proxy, it keeps the agent off every other address.
            deaf.bind(("127.0.0.1", 0))
            nowhere = f"http://127.0.0.1:{deaf.getsockname()[1]}"
            env |= {"HTTPS_PROXY": nowhere, "HTTP_PROXY": nowhere, "NO_PROXY": "127.0.0.1"}
            return subprocess.run(
                [_PROGRAMS / program, *arguments],
                cwd=self.project,
                env=env | {"HARMONY_GUARD_API_KEY": "none"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=180,
                check=False,
            )
