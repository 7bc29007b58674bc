"""The plugin where it cannot work."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from harmony_guard import SpecError
from harmony_guard.serving.settings import GuardSettings, Mode
from tests import forked

pytestmark = pytest.mark.server


def python(source, *arguments, **env):
    command = [sys.executable, "-c", source, *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


OTHER_VERSION = """
from importlib import metadata
metadata.version = lambda name: "0.32.0"
from harmony_guard.engines.vllm import register
register()
"""


@pytest.mark.parametrize(
    ("arguments", "env", "stops"),
    [
        ([], {}, False),
        (["serve", "--served-model-name", "harmony_guard"], {}, False),
        ([], {"HARMONY_GUARD_MODE": "repair"}, True),
        (["serve", "--structured-outputs-config.backend", "harmony_guard"], {}, True),
        (['--structured_outputs_config={"backend": "harmony_guard"}'], {}, True),
    ],
)
def test_another_vllm_stops_only_a_server_that_asked_for_the_guard(arguments, env, stops):
    result = python(OTHER_VERSION, *arguments, **env)
    assert bool(result.returncode) == stops
    assert "vLLM is at 0.32.0. It is tested with vLLM 0.33 to 0.36" in result.stderr


@pytest.mark.parametrize(("comment", "stops"), [("", True), ("# ", False)])
def test_a_file_of_options_can_ask_for_it_too(tmp_path, comment, stops):
    (path := tmp_path / "c.yaml").write_text(
        f"structured-outputs-config:\n  {comment}backend: harmony_guard"
    )
    assert bool(python(OTHER_VERSION, "run-batch", "--config", path).returncode) == stops


NEWER = """
import sys
from importlib import metadata
from vllm.v1.engine.core import EngineCore
from vllm.v1.structured_output import StructuredOutputManager
from harmony_guard.engines.vllm import compat, register

compat.NEWEST, before = (0, 32), StructuredOutputManager.__init__
admit = EngineCore.preprocess_add_request
del EngineCore.preprocess_add_request
try:
    register()
except RuntimeError as error:
    print(error, StructuredOutputManager.__init__ is before)
EngineCore.preprocess_add_request = admit
register()
print("attached", StructuredOutputManager.__init__ is not before)
"""


def test_a_newer_vllm_is_refused_by_name_or_attached_to_with_a_warning():
    result = forked.run([sys.executable, "-c", NEWER], HARMONY_GUARD_MODE="guard")
    refusal, *_, attached = result.stdout[
        result.stdout.index("harmony-guard cannot") :
    ].splitlines()
    assert "EngineCore.preprocess_add_request is missing" in refusal and refusal.endswith("True")
    assert "this one is newer" in result.stdout and attached == "attached True"


@pytest.mark.parametrize(
    ("model_type", "tokenizer", "problem"),
    [
        ("llama", None, "only gpt_oss writes Harmony"),
        ("gpt_oss", None, "--skip-tokenizer-init"),
        (
            "gpt_oss",
            SimpleNamespace(encode=lambda text, **_: [1, 2]),
            "vocabulary is not Harmony's",
        ),
    ],
)
def test_another_model_stops_only_a_server_that_asked_for_the_guard(model_type, tokenizer, problem):
    from harmony_guard.engines.vllm.host import inspect_host

    def config(backend):
        hf_config = SimpleNamespace(model_type=model_type)
        model = SimpleNamespace(model="m", hf_config=hf_config, get_vocab_size=lambda: 201088)
        return SimpleNamespace(
            model_config=model, structured_outputs_config=SimpleNamespace(backend=backend)
        )

    assert inspect_host(config("auto"), tokenizer) is None
    with pytest.raises(RuntimeError, match=problem):
        inspect_host(config("harmony_guard"), tokenizer)


@pytest.mark.parametrize(
    "name", ["MODE", "SAMPLING", "RESERVE", "MASK", "UNOFFERED", "PROMPT", "OVERRIDES"]
)
def test_a_bad_setting_is_named(monkeypatch, name):
    monkeypatch.setenv(f"HARMONY_GUARD_{name}", "sometimes")
    with pytest.raises(SpecError, match=f"HARMONY_GUARD_{name} is 'sometimes'; use"):
        GuardSettings.from_environment(Mode.OFF)
