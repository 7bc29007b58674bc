"""The plugin where it cannot work, and in an engine that runs in the caller's process."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from harmony_guard import SpecError
from harmony_guard.serving.settings import GuardSettings, Mode
from tests import forked, judge
from tests.engines.vllm.turns import CALL
from tests.servers import script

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


OFFLINE = """
import json, sys
from harmony_guard.standin import activate
folder = activate()
from vllm import LLM, SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from harmony_guard.engines.vllm import register
from harmony_guard.standin.topics import TOOLS
from tests.engines.vllm.turns import BROKEN, CALL, PROMPT, QUESTION
from tests.servers import replay

register()
llm = LLM(
    str(folder), enforce_eager=True, worker_cls="tests.worker.ScriptedWorker",
    structured_outputs_config={"backend": "harmony_guard"},
)

def chat(params):
    (result,) = llm.chat(QUESTION, params, tools=TOOLS, use_tqdm=False)
    return [list(output.token_ids) for output in result.outputs]

def run_to_end(prompt, params):
    llm.llm_engine.add_request("text", prompt, params)
    while llm.llm_engine.has_unfinished_requests():
        results = llm.llm_engine.step()
        if results and results[0].finished:
            outputs = results[0].outputs
    return outputs

def sample(xargs=None, **settings):
    return chat(SamplingParams(n=30, seed=0, max_tokens=150, extra_args=xargs, **settings))

wet = SamplingParams(max_tokens=99, structured_outputs=StructuredOutputsParams(choice=["wet"]))
found = {
    "guard": sample({"harmony_guard_sampling": "off"}, temperature=1.6),
    "off": sample({"harmony_guard": "off"}, temperature=1.6),
    "clamped": sample(temperature=1.6),
    "pinned": sample({"harmony_guard_sampling": "pin"}, temperature=0.5),
    "recommended": sample(),
    "text": [
        list(output.token_ids)
        for output in run_to_end(PROMPT, SamplingParams(max_tokens=99, extra_args=replay(BROKEN)))
    ],
    "story": run_to_end(
        "Once", SamplingParams(stop="first", extra_args=replay(CALL))
    )[0].stop_reason,
    "call": chat(SamplingParams(max_tokens=99, extra_args=replay(CALL))),
    "reused": [llm.chat(QUESTION, wet, use_tqdm=False)[0].outputs[0].text for _ in range(2)],
    "refusals": [],
}
for bad in (
    SamplingParams(extra_args={"harmony_guard": "on"}),
    SamplingParams(
        structured_outputs=StructuredOutputsParams(json={"not": {}}),
        extra_args={"harmony_guard_unenforceable": "reject"},
    ),
):
    try:
        chat(bad)
    except ValueError as error:
        found["refusals"].append(str(error))
json.dump(found, open(sys.argv[1], "w"))
"""


def test_an_offline_engine_in_this_process(standin_model, tmp_path):
    command = [sys.executable, "-c", OFFLINE, tmp_path / "found"]
    result = forked.run(command, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    assert result.returncode == 0, result.stdout[-3000:]
    found = json.loads((tmp_path / "found").read_text())

    def verdicts(turns):
        return {judge.verdict(tokens, None) for tokens in turns if len(tokens) < 150}

    assert verdicts(found["guard"]) == {None} != verdicts(found["off"])
    assert found["clamped"] == found["pinned"] == found["recommended"] != found["guard"]
    assert verdicts(found["text"]) == {None}
    assert found["story"] == "first"  # After a prompt that is not Harmony a stop counts anywhere.
    assert found["call"] == [script(CALL)]
    assert all(text.endswith("wet") for text in found["reused"])
    assert len(found["refusals"]) == 2 and '"guard", "repair"' in found["refusals"][0]
