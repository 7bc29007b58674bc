"""Run every benchmark but the soak, each in a process of its own."""

import subprocess
import sys

NAMES = (
    "masks",
    "parser",
    "prompts",
    "quality",
    "schemas",
    "reserve",
    "imports",
    "masker",
    "scheduler",
    "on_demand",
    "offline",
    "throughput",
    "neighbours",
    "gateway",
    "stalls",
    "sharing",
)

failed = [
    name
    for name in sys.argv[1:] or NAMES
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode
]
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
