"""The backend and the logits processor on vLLM's GPU runner, with its own kernels and samplers."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from harmony_guard import standin
from tests.judge import CALL, ids, raw, verdict

pytestmark = [
    pytest.mark.server,
    pytest.mark.slow,
    pytest.mark.needs_vllm(0, 35, why="the shims to fit its runner"),
]

PROMPT = (
    "<|start|>user<|message|>Hi<|end|><|start|>assistant<|channel|>analysis<|message|>The user "
    "greets.<|end|><|start|>assistant<|channel|>final<|message|>Hello<|end|><|start|>user"
    "<|message|>What is the weather in Paris?<|end|><|start|>assistant"
)
CITY = {
    "properties": {"city": {"const": "Paris"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"name": "get_weather", "strict": True, "parameters": CITY}
SPECS = [
    {"tools": [TOOL], "tool_choice": "required", "thinking_budget": 8},
    {"response_format": {"type": "choice", "choice": ["yes"]}, "thinking_budget": 12},
    {"response_format": {"type": "regex", "regex": "[0-9]{3}"}},
]
BODIES = [
    rb'\s*\{\s*"city"\s*:\s*"Paris"\s*\}\s*<\|call\|>',
    rb"yes<\|return\|>",
    rb"\d{3}<\|return\|>",
]
"""What each spec leaves for the turn's last message."""
SMALL = {"max_model_len": 96, "max_num_seqs": 4, "max_num_batched_tokens": 32, "block_size": 16}
DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
PRESSED = SMALL | {"num_gpu_blocks_override": 7, "speculative_config": DRAFTS}
PROCESSOR = "harmony_guard.engines.vllm.logits_processor:HarmonyLogitsProcessor"


def batch(max_tokens=48, **xargs):
    extras = ({"harmony_guard_spec": json.dumps(spec), **xargs} for spec in SPECS)
    return [
        {"seed": n, "max_tokens": max_tokens, "stop_token_ids": [CALL], "extra_args": x}
        for n, x in enumerate(extras)
    ]


def generate(folder, engine, batches, profile=False, **env):
    job, result = folder / "job.json", folder / "result.json"
    job.write_text(
        json.dumps(
            {"engine": engine, "prompt": ids(PROMPT), "batches": batches, "profile": profile}
        )
    )
    env |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.interpreted.generate", job, result]
    done = subprocess.run(command, env=standin.environment() | env, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return SimpleNamespace(**json.loads(result.read_text()), log=done.stdout + done.stderr)


def check(run, *guarded):
    for name in guarded:
        for turn, body in zip(run.turns[name], BODIES, strict=True):
            assert verdict(turn, ["get_weather"]) is None, raw(turn)
            assert re.fullmatch(body, raw(turn).rpartition(b"<|message|>")[2]), raw(turn)
    assert all(ids("<|constrain|>")[0] in turn[3:] for turn in run.turns["off"])
    assert all(verdict([*turn, *ids("<|return|>")], ["get_weather"]) for turn in run.turns["off"])
    assert "without the mask" not in run.log and "unmasked" not in run.log


def check_pressure(run):
    for counter in ("spec_decode_num_accepted_tokens", "prefix_cache_hits"):
        assert run.counters[f"vllm:{counter}"] > 0, counter
    assert next(iter(run.preemptions.values())) > 0


def test_the_backend_with_drafts_and_preemption(tmp_path):
    always = batch(harmony_guard="guard", harmony_guard_mask="always")
    batches = {"always": always, "on demand": batch(harmony_guard="guard"), "off": batch(16)}
    run = generate(tmp_path, PRESSED, batches)
    check(run, "always", "on demand")
    check_pressure(run)
    assert "(stray_token)" in run.log


def test_on_demand_a_seed_gives_the_masked_turn_out_of_a_cache_that_holds_no_stray(tmp_path):
    """Blocks of four tokens fill often, so that each redraw resumes from cached output."""
    scored = [batch(harmony_guard="guard")[1] | {"prompt_logprobs": 1}]
    batches = {"on demand": batch(harmony_guard="guard")}
    batches["always"] = batch(harmony_guard="guard", harmony_guard_mask="always")
    run = generate(tmp_path, SMALL | {"block_size": 4}, batches | {"scored": scored})
    assert run.turns["on demand"] == run.turns["always"]
    assert run.turns["scored"] == [run.turns["always"][1]]
    assert run.preemptions["on demand"] > 3
    assert run.preemptions["always"] == run.preemptions["scored"] == 0


def test_the_logits_processor_with_drafts_and_preemption(tmp_path):
    engine = PRESSED | {"logits_processors": [PROCESSOR]}
    batches = {"guard": batch(), "off": batch(16, harmony_guard="off")}
    run = generate(tmp_path, engine, batches, profile=True, HARMONY_GUARD_BACKEND="off")
    check(run, "guard")
    check_pressure(run)
