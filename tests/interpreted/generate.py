"""Generate on the interpreted runner: python -m tests.interpreted.generate JOB.json RESULT.json"""

import json
import sys
from pathlib import Path

import vllm.v1.worker.cpu.shm  # noqa: F401 (before anything takes the names that it replaces)
from vllm import LLM, SamplingParams

from harmony_guard.standin.model import ensure_model
from harmony_guard.standin.platform import StandinPlatform

StandinPlatform.validate_request = lambda *_: None  # This runner can score a prompt.


def main(job, result):
    llm = LLM(
        str(ensure_model()),
        worker_cls="tests.interpreted.worker.Worker",
        enforce_eager=True,
        disable_log_stats=False,
        **job["engine"],
    )
    if job.get("profile"):
        llm.collective_rpc("profile")
    turns, preemptions = {}, {}
    for name, requests in job["batches"].items():
        prompts = [{"prompt_token_ids": job["prompt"]}] * len(requests)
        outputs = llm.generate(prompts, [SamplingParams(**r) for r in requests], use_tqdm=False)
        turns[name] = [list(output.outputs[0].token_ids) for output in outputs]
        counters = {m.name: m.value for m in llm.get_metrics() if hasattr(m, "value")}
        preemptions[name] = counters["vllm:num_preemptions"] - sum(preemptions.values())
    found = {"turns": turns, "preemptions": preemptions, "counters": counters}
    result.write_text(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
