"""docs/faults.md says what the code does."""

import json
import re
from pathlib import Path
from textwrap import shorten

import pytest

from harmony_guard import FaultKind, TurnSpec, parse
from harmony_guard.parsing import bodies

PAGE = Path(__file__).parents[2] / "docs" / "faults.md"
COUNT = {"name": "count", "parameters": {"required": ["shelf"]}}
SPEC = TurnSpec(
    [COUNT, {"name": "wash"}],
    tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [COUNT]},
)


def section(kind, example):
    """The page's section on a kind, as the code would write it."""
    source = re.sub(r"\((.*)\)×(\d+)", lambda match: match[1] * int(match[2]), example)
    turn = parse(source.replace(r"\xff", "\udcff"), SPEC)
    fault = turn.faults[[fault.kind for fault in turn.faults].index(kind)]
    rows = [
        ("output", example),
        ("reasoning", turn.reasoning and json.dumps(turn.reasoning)),
        ("content", turn.content and json.dumps(shorten(turn.content, 60, placeholder=" ..."))),
        *(("call", f"{call.name} {call.arguments}") for call in turn.tool_calls),
        ("left out", fault.text.strip()),
    ]
    table = "".join(f"{label:<11}{text}\n" for label, text in rows if text)
    explanation = re.sub(r"<\|\w+\|>", r"`\g<0>`", f"{kind.problem} {kind.repair}")
    return f"### `{kind}` ({kind.fault_class})\n\n{explanation}\n\n```text\n{table}```\n"


@pytest.mark.parametrize("kind", FaultKind)
def test_each_kind_is_documented_with_its_real_repair(kind, monkeypatch):
    monkeypatch.setattr(bodies, "SCHEMA_SECONDS", 10)
    written = re.search(rf"### `{kind}`.*?output +(.*?)\n.*?```\n", PAGE.read_text("utf-8"), re.S)
    assert written[0] == section(kind, written[1])


def test_the_snippets_run():
    snippets = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)
    assert snippets
    for snippet in snippets:
        exec(snippet, {})
