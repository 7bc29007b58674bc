"""A worker that simulates a device: busy for a fixed time each step, while the host goes on.

It computes nothing, and every request writes `TURN`. Of those with `stray_every` in `extra_args`,
one in so many writes an illegal token half-way, unless that step is masked.
Of three drafts, two are accepted. Its KV cache has gpt-oss's two groups, and each token that it
must compute again makes its step longer.
"""

import gc
import itertools
import os

from vllm import LLM, SamplingParams
from vllm.v1.outputs import AsyncModelRunnerOutput, DraftTokenIds

from benchmarks.slices import clock, sleep_until
from harmony_guard.engines.vllm.compat.standin import EMPTY_MODEL_RUNNER_OUTPUT, runner_output
from harmony_guard.standin import activate
from tests.judge import MESSAGE, ids
from tests.kv_cache.layout import TwoGroupWorker

TURN = ids(
    "<|channel|>analysis<|message|>" + "The user wants the weather in Oslo. " * 30 + "<|end|>"
    "<|start|>assistant<|channel|>commentary to=functions.get_weather <|constrain|>json"
    '<|message|>{"city": "Oslo"}<|call|>'
)
BEFORE_QUESTION = ids(
    "<|start|>developer<|message|>namespace functions {\ntype get_weather = () => any;\n"
    "} // namespace functions<|end|><|start|>user<|message|>"
)
AFTER_QUESTION = ids("Weather?<|end|><|start|>assistant")
ARMS = {
    "off": {"harmony_guard": "off"},
    "on demand": {"harmony_guard": "guard"},
    "always": {"harmony_guard": "guard", "harmony_guard_mask": "always"},
}
_STRAY_AT = len(TURN) // 2
_SECONDS_A_TOKEN = 25e-6
"""To compute one again. A prompt's first computation is free, or it would hide the guard's cost."""
_numbers = itertools.count()


def new_prompt(words):
    """No two long ones share a block."""
    question = [*ids(f"{next(_numbers)}."), *ids(" so") * words] if words else []
    return {"prompt_token_ids": [*BEFORE_QUESTION, *question, *AFTER_QUESTION]}


class _Pending(AsyncModelRunnerOutput):
    def __init__(self, output, ready_at):
        self.output, self.ready_at = output, ready_at

    def get_kv_connector_output(self):
        return None

    def get_output(self):
        sleep_until(self.ready_at)
        return self.output


class Device(TwoGroupWorker):
    def load_model(self, **_):
        self.step_seconds = float(os.environ["STEP_SECONDS"])
        self.busy_until, self.written, self.strays = 0, {}, set()
        self.began, self.durations, self.owed, self.computes_again = {}, {}, {}, set()

    def execute_model(self, step):
        for name in step.finished_req_ids:
            self.written.pop(name, None)
        for new in step.scheduled_new_reqs:
            if new.req_id in self.written:
                self.computes_again.add(new.req_id)
            self.written[new.req_id] = len(new.prefill_token_ids) - new.prompt_len
            self.owed[new.req_id] = len(new.prefill_token_ids) - new.num_computed_tokens
            self.began.setdefault(new.req_id, max(self.busy_until, clock()))
            every = new.sampling_params.extra_args.get("stray_every")
            if every and int(new.req_id.partition("-")[0]) % every == 0:
                self.strays.add(new.req_id)
        if not step.num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self.step = step
        again = 0
        for name in list(self.owed):
            count = min(self.owed[name], step.num_scheduled_tokens.get(name, 0))
            again += count * (name in self.computes_again)
            self.owed[name] -= count
            if not self.owed[name]:
                del self.owed[name]
        seconds = self.step_seconds + again * _SECONDS_A_TOKEN
        self.busy_until = max(self.busy_until, clock()) + seconds
        return None

    def sample_tokens(self, grammar):
        masked = set(grammar.structured_output_request_ids if grammar else ())
        if grammar:
            grammar.grammar_bitmask.copy()  # As the GPU runner stages it for the upload.
        self.busy_until = max(self.busy_until, clock())
        names, drafts = list(self.step.num_scheduled_tokens), self.step.scheduled_spec_decode_tokens
        sampled = []
        for name in names:
            if name in self.owed:
                sampled.append([])
                continue
            start = self.written[name]
            end = self.written[name] = start + 1 + min(2, len(drafts.get(name, ())))
            sampled.append(TURN[start:end] or TURN[-1:])
            if name in self.strays and start <= _STRAY_AT < end and name not in masked:
                sampled[-1][_STRAY_AT - start] = MESSAGE
            if start < len(TURN) <= end:
                self.durations[name] = self.busy_until - self.began[name]
        return _Pending(runner_output(names, sampled_token_ids=sampled), self.busy_until)

    def take_draft_token_ids(self):
        drafts = [TURN[length : length + 3] for length in self.written.values()]
        return DraftTokenIds(list(self.written), drafts)

    def take_durations(self):
        found, self.durations = self.durations, {}
        return [
            [at / self.step_seconds for name, at in found.items() if (name in self.strays) == kind]
            for kind in (True, False)
        ]


class Engine:
    """vLLM's offline `LLM`, on that worker."""

    llm = None

    def start(self, requests, step_ms, drafts=0, in_process=False):
        if self.llm:
            self.llm.llm_engine.engine_core.shutdown()
        os.environ |= {"STEP_SECONDS": str(step_ms / 1000), "VLLM_LOGGING_LEVEL": "ERROR"}
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0" if in_process else "1"
        drafter = {"method": "ngram", "num_speculative_tokens": drafts} if drafts else None
        self.llm = LLM(
            str(activate()),
            worker_cls=f"{__name__}.Device",
            enforce_eager=True,
            async_scheduling=True,
            max_num_seqs=requests,
            max_num_batched_tokens=1 << 16,
            block_size=16,
            num_gpu_blocks_override=100_000,
            speculative_config=drafter,
        )
        assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "fork", "the worker has another clock"

    def generate(self, arm, count, stray_every=100, words=0):
        """Returns tokens a second. Only arm `off` may deliver a stray token."""
        params = [
            SamplingParams(
                max_tokens=4096,
                detokenize=False,
                extra_args=ARMS[arm]
                | {"stray_every": int(bool(stray_every) and index % stray_every == 0)},
            )
            for index in range(count)
        ]
        prompts = [new_prompt(words) for _ in range(count)]
        gc.freeze()  # Or a full collection of torch's and vLLM's objects would land in some runs.
        began = clock()
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        seconds = clock() - began
        turns = [list(output.outputs[0].token_ids) for output in outputs]
        assert all(len(turn) == len(TURN) and (arm == "off" or turn == TURN) for turn in turns)
        return count * len(TURN) / seconds

    def durations(self, count, stray_every):
        """In steps: those of the turns that strayed, and those of the others."""
        self.llm.collective_rpc("take_durations")
        self.generate("on demand", count, stray_every)
        return self.llm.collective_rpc("take_durations")[0]
