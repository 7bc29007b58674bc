"""Guard transformers: first with one call, then with the logits processor in `generate`."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harmony_guard import TurnSpec, parse
from harmony_guard.engines.transformers import HarmonyLogitsProcessor, chat
from harmony_guard.standin.model import ensure_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", help="such as openai/gpt-oss-20b (default: the stand-in)")
name = parser.parse_args().model or ensure_model()

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name, dtype="auto").to(device)
tokenizer = AutoTokenizer.from_pretrained(name)
messages = [{"role": "user", "content": "What is the capital of France?"}]

(reply,) = chat(model, tokenizer, messages, max_tokens=200)
print(f"chat: {reply.turn.content!r}")

spec = TurnSpec(max_tokens=200)
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = model.generate(
    **inputs.to(device),
    logits_processor=[HarmonyLogitsProcessor(spec)],
    max_new_tokens=spec.max_tokens,
    do_sample=True,
    top_k=0,  # transformers would assume 50, and gpt-oss is meant to be sampled with none.
)
turn = parse(output[0, inputs["input_ids"].shape[1] :].tolist(), spec)
print(f"answer: {turn.content!r}, faults: {[str(fault.kind) for fault in turn.faults]}")
