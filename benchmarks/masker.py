"""Time one decoding step of the logits processors' masker, beside plain xgrammar.

    python -m benchmarks.masker [--device cuda] [--dtype bfloat16]

A step reads the batch's last tokens from the device, advances each row, and masks the logits.
The baseline has an xgrammar matcher on the exported whole-turn grammar and a bitmask row for
each sequence, and applies them with xgrammar's kernel. The `processor` column is the whole
transformers adapter, which also compares every sequence with the last step's.
"""

import argparse
import statistics
import time

import torch
import xgrammar as xgr

from harmony_guard import Guard, TurnSpec
from harmony_guard.decoding.compiler import compiler
from harmony_guard.decoding.export import Export
from harmony_guard.decoding.fail_open import FailOpenGuard
from harmony_guard.decoding.masker import Masker
from harmony_guard.engines.transformers import HarmonyLogitsProcessor
from harmony_guard.protocol.vocabulary import LOGITS_WIDTH, encode

SPEC = TurnSpec([{"name": f"tool_{number}"} for number in range(10)])
PROMPT = encode("<|start|>user<|message|>" + " word" * 500 + "<|end|><|start|>assistant")
PROSE = "The jars on the second shelf are older, so count those first and then the rest. " * 4
TURN = [
    ("header", "<|channel|>analysis"),
    ("free text", f"<|message|>{PROSE}"),
    ("header", "<|end|><|start|>assistant<|channel|>commentary to=functions.tool_3 json"),
    ("JSON", f'<|message|>{{"query": "{PROSE}", "limit": 10, "tags": ["a", "b"]}}'),
]
"""Each token is labelled with the phase of the mask that follows it."""


def baseline(batch, device):
    grammar = compiler().compile_grammar(Export(SPEC).ebnf())
    matchers = [xgr.GrammarMatcher(grammar) for _ in range(batch)]
    bitmask = xgr.allocate_token_bitmask(batch, LOGITS_WIDTH)
    rows = bitmask.numpy()

    def step(input_ids, logits):
        for index, token in enumerate(input_ids[:, -1].tolist()):
            if not matchers[index].accept_token(token):
                raise AssertionError(f"the baseline refused token {token}")
            matchers[index].fill_next_token_bitmask(rows, index)
        xgr.apply_token_bitmask_inplace(logits, bitmask.to(device))

    return step


def masker(batch, device):
    guards = [FailOpenGuard(Guard(SPEC), print) for _ in range(batch)]
    masker = Masker(LOGITS_WIDTH, device)

    def step(input_ids, logits):
        for guard, token in zip(guards, masker.read(input_ids[:, -1]).tolist(), strict=True):
            guard.append(token)
        masker.apply(logits, [guard.mask() for guard in guards], print)

    return step


def processor(batch, device):
    step = HarmonyLogitsProcessor(SPEC)
    step(
        torch.tensor([PROMPT] * batch, device=device),
        torch.zeros(batch, LOGITS_WIDTH, device=device),
    )
    return step


def time_turn(steps, scores):
    """For each contender, the seconds of its steps by phase. They take turns, to share noise."""
    device = scores.device
    # On the CPU, time spent by other processes is left out. A GPU has to be waited for.
    on_cpu = device.type == "cpu"
    clock = time.thread_time if on_cpu else time.perf_counter
    wait = (lambda: None) if on_cpu else torch.get_device_module(device).synchronize
    tokens, logits, seconds = list(PROMPT), torch.empty_like(scores), [{} for _ in steps]
    for phase, text in TURN:
        for token in encode(text):
            tokens.append(token)
            input_ids = torch.tensor(tokens, device=device).repeat(len(scores), 1)
            for step, own in zip(steps, seconds, strict=True):
                logits.copy_(scores)  # As after a forward pass, little else is left in cache.
                wait()
                start = clock()
                step(input_ids, logits)
                wait()
                own.setdefault(phase, []).append(clock() - start)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32, 256])
    args = parser.parse_args()
    torch.set_num_threads(1)

    print(f"Median µs a step on {args.device}, {args.dtype}; in brackets, the speed-up.\n")
    print("| Phase | Batch | xgrammar | masker | processor |\n|---|---|---|---|---|")
    for batch in args.batches:
        scores = torch.randn(batch, LOGITS_WIDTH).to(args.device, getattr(torch, args.dtype))
        for size in (1, batch):  # The first pass fills the caches and compiles the kernels.
            steps = [build(size, scores.device) for build in (baseline, masker, processor)]
            results = time_turn(steps, scores[:size])
        for phase in ("free text", "JSON", "header"):
            plain, *ours = (statistics.median(result[phase]) * 1e6 for result in results)
            cells = [f"{plain:,.0f}", *(f"{each:,.0f} ({plain / each:.1f}×)" for each in ours)]
            print(f"| {phase} | {batch} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
