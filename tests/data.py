"""Real model output and schemas. They are other people's, so they are read in place."""

import json
import os
from pathlib import Path

import pytest


def load(name):
    folder = os.environ.get("HARMONY_GUARD_TEST_DATA")
    if not folder:
        pytest.skip(f"set HARMONY_GUARD_TEST_DATA to the folder that holds {name}.jsonl")
    with (Path(folder) / f"{name}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]
