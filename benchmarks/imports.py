"""How long the light entry points take in a new interpreter."""

import subprocess
import sys
import time

from benchmarks.common import table

PROGRAMS = {
    "`import harmony_guard`": ["-c", "import harmony_guard"],
    "a first `parse`": ["-c", "import harmony_guard; harmony_guard.parse('Hi')"],
    "`harmony-guard --help`": ["-m", "harmony_guard", "--help"],
}


def seconds(arguments):
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


if __name__ == "__main__":
    results = [[name, min(seconds(run) for _ in range(3))] for name, run in PROGRAMS.items()]
    table("Start-up", ["Program", "Seconds"], results)
