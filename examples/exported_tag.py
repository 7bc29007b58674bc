"""Constrain a stock server, which need not have this package, with the exported tag."""

import subprocess
import sys

from connect import connect

from harmony_guard import parse

client, model = connect(__doc__)

# Add `--tools FILE` if the prompt offers tools. The tag can be saved: it depends on nothing else.
command = [sys.executable, "-m", "harmony_guard", "grammar", "--format", "structural-tag"]
tag = subprocess.check_output(command, text=True)

choice = client.completions.create(
    model=model,
    prompt="<|start|>user<|message|>What is the capital of France?<|end|><|start|>assistant",
    max_tokens=500,
    seed=0,
    extra_body={"structured_outputs": {"structural_tag": tag}, "return_token_ids": True},
).choices[0]
turn = parse(choice.token_ids)
print(f"answer: {turn.content!r}, faults: {[str(fault.kind) for fault in turn.faults]}")
