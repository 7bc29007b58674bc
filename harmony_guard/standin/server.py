"""Run `vllm serve` or `llama-server` on the stand-in."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from harmony_guard.engines.vllm import compat, is_enabled
from harmony_guard.standin import MODEL_NAME, environment
from harmony_guard.standin.model import ensure_gguf, ensure_model

_HOST = "127.0.0.1"
_FLAGS = ("--host", _HOST, "--served-model-name", MODEL_NAME, "--enforce-eager")
_TOOL_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser", "openai")
_LLAMA_FLAGS = (
    *("--host", _HOST, "--alias", MODEL_NAME, "--ctx-size", "8192", "--threads", "1"),
    "--no-prefill-assistant",  # As in vLLM, a last message of the assistant's is history.
)
_START_SECONDS = 600
_STOP_SECONDS = 10
_TAIL_LINES = 40


class ServerError(RuntimeError):
    """The server did not start. The message ends with the last lines of its log."""


@dataclass(frozen=True)
class Server:
    url: str
    """Without `/v1`."""
    log: Path
    pid: int


def command(flags: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """The `vllm serve` command line to run in `env`. The given flags come last, so they win."""
    tool_flags: Sequence[str] = () if is_enabled(env) else _TOOL_FLAGS  # As the manual says.
    if env.get("VLLM_USE_RUST_FRONTEND") == "1":  # Before 0.36 it reads Harmony unasked.
        is_asked = compat.version() >= (0, 36)
        tool_flags = (*_TOOL_FLAGS, "--reasoning-parser", "openai_gptoss") if is_asked else ()
    # -P keeps a folder named `vllm` in the working directory from shadowing the package.
    vllm = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]
    return [*vllm, "serve", str(ensure_model()), *_FLAGS, *tool_flags, *flags]


def llama_command(flags: Sequence[str]) -> list[str]:
    """The `llama-server` command line. The given flags come last, so they win."""
    return ["llama-server", "--model", str(ensure_gguf()), "--offline", *_LLAMA_FLAGS, *flags]


@contextmanager
def serve(
    *flags: str, env: Mapping[str, str] | None = None, log: str | Path | None = None
) -> Iterator[Server]:
    """Start a server on a free port, wait until it is healthy, and stop it afterwards.

    Args:
        flags: more flags for `vllm serve`.
        env: variables to set on top of this process's own.
        log: the file for the server's output. By default, one that is removed afterwards.

    Raises:
        ServerError: the server died, or was not healthy in time.
    """
    env = {**environment(), "PYTHONUNBUFFERED": "1", **(env or {})}
    with launch(command(flags, env), env, log) as server:
        yield server


@contextmanager
def launch(
    arguments: Sequence[str], env: Mapping[str, str] | None = None, log: str | Path | None = None
) -> Iterator[Server]:
    """`serve`, for any command that takes `--port` and answers on `/health`."""
    port = _free_port()
    with tempfile.TemporaryDirectory(prefix="harmony-guard-") as scratch:
        log = Path(log or Path(scratch, "server.log"))
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*arguments, "--port", str(port)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            server = Server(f"http://{_HOST}:{port}", log, process.pid)
            _wait_until_healthy(server, process)
            yield server
        finally:
            _stop(process)


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def _wait_until_healthy(server: Server, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    with httpx.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if client.get(f"{server.url}/health").is_success:
                    return
            time.sleep(0.2)
    problem = (
        f"was not healthy after {_START_SECONDS} s"
        if process.returncode is None
        else f"exited with status {process.returncode}"
    )
    tail = server.log.read_text("utf-8", "replace").splitlines()[-_TAIL_LINES:]
    raise ServerError("\n".join([f"the stand-in's server {problem}. Its log ends:", *tail]))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Let the server clean up, and then end whatever is left of its process group."""
    try:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
