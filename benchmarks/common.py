"""Recorded turns, and tables."""

import itertools
import json
import os
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from tests import judge

BUILTINS = ["python", "repo_browser", "container"]


class Recorded(NamedTuple):
    tokens: list
    cut: bool

    @property
    def well_formed(self):
        return self.cut or judge.verdict(self.tokens, builtins=BUILTINS) is None


def load(name):
    folder = os.environ.get("HARMONY_GUARD_TEST_DATA")
    if not folder:
        print(f"skipped: set HARMONY_GUARD_TEST_DATA to the folder that holds {name}.jsonl")
        sys.exit(0)
    return list(map(json.loads, (Path(folder) / f"{name}.jsonl").read_text("utf-8").splitlines()))


def recorded_turns():
    return [
        Recorded(judge.recorded_tokens(turn), turn["stop"] == "cut")
        for turn in load("recorded_turns")
    ]


def table(title, header, rows):
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(_cell, row)) + " |", flush=True)


def spread(values):
    """The median, and in brackets the quartiles."""
    low, middle, high = statistics.quantiles(values, method="inclusive")
    return f"{_cell(middle)} ({_cell(low)} to {_cell(high)})"


def _cell(value):
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
