"""Fixtures that every test shares. Each is made when a test first asks for it."""

import time
from importlib.util import find_spec

import pytest

from harmony_guard.engines.vllm import compat
from harmony_guard.standin.model import ensure_model
from tests import servers


@pytest.fixture(scope="session")
def standin_model():
    """The stand-in's checkpoint folder."""
    return ensure_model()


@pytest.fixture(scope="module")
def model(standin_model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(standin_model)


@pytest.fixture(scope="module")
def tokenizer(standin_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(standin_model)


@pytest.fixture
def wait_for():
    def wait(find):
        """Returns what it finds."""
        deadline = time.monotonic() + 120
        while not (found := find()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return found

    return wait


@pytest.fixture
def one_thread():
    """torch's threads spin while they wait for each other, which crawls on a busy machine."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def gpu(monkeypatch):
    """A CUDA device, or else the CPU with a GPU's code under Triton's interpreter."""
    import torch

    if torch.cuda.is_available():
        yield "cuda"
        return
    pytest.importorskip("triton", reason="needs a CUDA device, or Triton for its interpreter")
    from tests.interpreted.device import simulate_gpu

    launches = simulate_gpu(monkeypatch)
    yield "cpu"
    assert launches


@pytest.fixture(scope="session")
def capture_folder(tmp_path_factory):
    """Where `server` captures turns."""
    return tmp_path_factory.mktemp("capture")


@pytest.fixture(scope="session")
def server(tmp_path_factory, capture_folder):
    """vLLM with the guard as its structured-output backend."""
    env, log = {"HARMONY_GUARD_CAPTURE": str(capture_folder)}, tmp_path_factory.mktemp("server")
    with servers.start(*servers.GUARD, env=env, log=log / "log") as client:
        yield client


@pytest.fixture(scope="session")
def plain_server(tmp_path_factory):
    """vLLM with the package merely installed."""
    with servers.start(log=tmp_path_factory.mktemp("plain_server") / "log") as client:
        yield client


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(items):
    sharing = [item for item in items if {"server", "plain_server"} & set(item.fixturenames)]
    for item in sharing:
        item.add_marker(pytest.mark.server)
    for item in items:  # A file's tests share its fixtures, so one process runs them all.
        item.add_marker(pytest.mark.xdist_group(str(item.path.relative_to(item.config.rootpath))))
    # Files that start engines are the slow ones. Run last, one would leave the other process idle.
    slow = {item.path for item in items if item.get_closest_marker("server")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("server") and find_spec("vllm") is None:
        pytest.skip("vLLM is not installed; it comes with the `vllm` extra")
    if (needs := item.get_closest_marker("needs_vllm")) and compat.version() < needs.args:
        pytest.skip(f"needs vLLM {needs.args[0]}.{needs.args[1]}, for {needs.kwargs['why']}")
