"""Start each real engine on the stand-in, with no guard in it.

`make test-engines` names a Python for each of those that need an environment of their own.
"""

import os
import shutil
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from harmony_guard.standin import MODEL_NAME, environment
from harmony_guard.standin.model import ensure_model
from harmony_guard.standin.server import command, launch, serve
from tests import forked

_HERE = Path(__file__).parent
_ROOT = _HERE.parents[2]
_UNPATCHED = {"HARMONY_GUARD_BACKEND": "off"}
COMMAND = [sys.executable, "-m", "harmony_guard"]


def llama_cpp(*flags):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on the PATH; conda-forge has it as llama.cpp")
    return launch([*COMMAND, "standin", "--engine", "llama.cpp", *flags])


@contextmanager
def vllm():
    with ExitStack() as stack:
        with forked.launching():
            server = stack.enter_context(serve(env=_UNPATCHED))
        yield server


def old_vllm():
    python, env = _python("OLD_VLLM"), environment() | _UNPATCHED
    env["CUDA_VISIBLE_DEVICES"] = ""  # Or else it insists on a GPU driver for Triton.
    env["PYTHONPATH"] = os.pathsep.join([str(_HERE / "for_old_vllm"), str(_ROOT)])
    return launch([python, *command(["--worker-cls", "standin_worker.Worker"], env)[1:]], env)


@contextmanager
def sglang(*more):
    server = [_python("SGLANG"), "-m", "sglang.launch_server", "--model-path", str(ensure_model())]
    flags = f"""--host 127.0.0.1 --served-model-name {MODEL_NAME} --device cpu
        --attention-backend intel_amx --sampling-backend pytorch --skip-server-warmup
        --disable-radix-cache --disable-hybrid-swa-memory --disable-overlap-schedule
        --max-total-tokens 8192 --context-length 2048 --max-running-requests 8
        --mem-fraction-static 0.99 --reasoning-parser gpt-oss --tool-call-parser gpt-oss"""
    with TemporaryDirectory() as scratch:
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(_HERE / "for_sglang"), str(_ROOT)]),
            "SGLANG_EXTERNAL_MODEL_PACKAGE": "standin_models",
            "SGLANG_USE_CPU_ENGINE": "1",
            "TORCHDYNAMO_DISABLE": "1",
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            # With no file to meet at, torch would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}/rendezvous",
            "SGLANG_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        with launch([*server, *flags.split(), *more], env) as started:
            yield started


def _python(name):
    if not (python := os.environ.get(f"HARMONY_GUARD_TEST_{name}")):
        pytest.skip("it runs in `make test-engines`")
    return python
