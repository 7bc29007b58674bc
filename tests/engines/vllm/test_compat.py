"""The compatibility layer: it holds all that we take from vLLM, and its checks can fail."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from harmony_guard.engines.vllm import compat

pytestmark = pytest.mark.server

ROOT = Path(__file__).parents[3]
PLUGIN = ROOT / "harmony_guard/engines/vllm"
PARTS = ("engine", "api", "worker")


def listed():
    tables = [import_module(f"{compat.__name__}.{part}").USED for part in PARTS]
    entries = " ".join(text for table in tables for text in table.values())
    return set(re.sub(r"\(.*?\)", "", entries).split())


def test_this_vllm_has_everything():
    compat.check(*PARTS)
    assert {"parser_cls", "engine_client", "online_renderer"} <= listed()


def test_every_method_that_is_wrapped_or_replaced_by_name_is_listed():
    source = "".join(path.read_text() for path in PLUGIN.rglob("*.py"))
    wrapped = re.findall(r'\((?:api\.\w+|vllm\.\w+|manager|served), "(\w+)"', source)
    replaced = re.findall(r"(\w+)=", " ".join(re.findall(r"vars\(served\)\.update\(.*", source)))
    assert len(wrapped) > 10 and len(replaced) > 3
    assert {*wrapped, *replaced} <= listed()


def test_an_attribute_that_a_constructor_no_longer_sets_is_named(monkeypatch):
    from harmony_guard.engines.vllm.compat.api import OpenAIServingChat

    def __init__(self):
        self.parser_class = None

    monkeypatch.setattr(OpenAIServingChat, "__init__", __init__)
    with pytest.raises(RuntimeError, match=r"OpenAIServingChat\.\w+ is missing"):
        compat.check("api")


def test_a_changed_signature_is_named(monkeypatch):
    from harmony_guard.engines.vllm.compat.engine import EngineCore

    monkeypatch.setattr(EngineCore, "preprocess_add_request", lambda self, requests: None)
    with pytest.raises(RuntimeError, match=r"preprocess_add_request no longer takes \(request\)"):
        compat.check("engine")


@pytest.mark.slow
@pytest.mark.needs_vllm(0, 36, why="the types that `make lint` checks against")
def test_the_type_check_fails_on_an_attribute_that_is_not_listed(tmp_path):
    module = tmp_path / "engines/vllm/unlisted.py"
    module.parent.mkdir(parents=True)
    module.write_text(
        "from harmony_guard.engines.vllm.compat.engine import SamplingParams\n"
        "def use(params: SamplingParams) -> object:\n"
        "    params.top_k = params.max_tokens\n"
        "    return params.clone()\n"
    )
    command = [sys.executable, "-m", "mypy", str(module)]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"unlisted.py.*list (\S+) in compat", output) == [
        "SamplingParams.top_k",
        "SamplingParams.clone",
    ]
