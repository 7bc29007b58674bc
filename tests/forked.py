"""Run a command line of Python in a fork of one process that has vLLM and its tokenizer loaded.

A new interpreter takes half a minute over those, and a fork a few seconds to be a real server.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preloaded"])


class Process:
    """As much of `subprocess.Popen` as the tests and `standin.server.launch` need."""

    def __init__(self, arguments, env, stdout, **_):
        given = [str(each) for each in arguments[1:] if each != "-P"]
        env = dict(os.environ if env is None else env)
        self._process = CONTEXT.Process(target=_run, args=(given, env, stdout.name))
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)


def launching():
    """A context in which `standin.server` starts its servers as forks."""
    forking = SimpleNamespace(**vars(subprocess) | {"Popen": Process})
    return patch("harmony_guard.standin.server.subprocess", forking)


def run(arguments, **env):
    """Like `subprocess.run`, with both outputs in `stdout`."""
    with tempfile.NamedTemporaryFile() as output:
        process = Process(arguments, os.environ | env, output)
        process.wait()
        text = Path(output.name).read_text("utf-8", "replace")
    return subprocess.CompletedProcess(arguments, process.returncode, text)


def _run(arguments, env, log):
    os.setsid()
    os.environ.clear()
    os.environ.update(env)
    with open(log, "ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", source, *rest]:
            sys.argv = ["-c", *rest]
            exec(source, {"__name__": "__main__"})
        case _:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
