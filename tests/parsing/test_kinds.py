"""One example of each kind of fault, with its repair."""

import pytest

from harmony_guard import FaultKind, TurnSpec, parse
from harmony_guard.parsing import bodies

COUNT = {"name": "count", "parameters": {"required": ["shelf"]}}
SPEC = TurnSpec(
    [COUNT, {"name": "wash"}],
    tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [COUNT]},
)
TALLY, NEXT = "<|channel|>analysis<|message|>Tally.", "<|start|>assistant"
FINAL = "<|channel|>final<|message|>"
NINE, SHELF = f"{FINAL}Nine.<|return|>", '{"shelf":1}'
BOTH = {"reasoning": "Tally.", "content": "Nine."}


def call(name, arguments):
    output = f"<|channel|>commentary to=functions.{name}<|message|>{arguments}<|call|>"
    return output, {"calls": [(name, arguments)]}


def leaving_out(text, output, **fields):
    return output.replace("TEXT", text), fields | {"left out": text}


EXAMPLES = {
    "stray_token": leaving_out(
        "<|reserved_200013|>", f"{FINAL}NineTEXT.<|return|>", content="Nine."
    ),
    "stray_text": leaving_out("71", f"{TALLY}<|end|> TEXT {NEXT}{NINE}", **BOTH),
    "bad_header": leaving_out(
        "<|channel|>comment to=functions.count<|channel|>commentary<|message|>",
        f"TEXT{SHELF}<|call|>",
        calls=[("count", SHELF)],
    ),
    "unknown_channel": leaving_out(
        "<|channel|><|message|>", f"TEXTTally.<|end|>{NEXT}{NINE}", **BOTH
    ),
    "missing_message_marker": leaving_out(
        "<|channel|>final", "TEXT Nine.<|return|>", content="Nine."
    ),
    "missing_closer": (TALLY + NEXT + NINE, BOTH),
    "wrong_closer": (f"{FINAL}Nine.<|call|>", {"content": "Nine."}),
    "foreign_message": leaving_out(
        "<|start|>user<|message|>Go on.", f"{TALLY}<|end|>TEXT<|end|>{NEXT}{NINE}", **BOTH
    ),
    "trailing_output": leaving_out("lids lids", f"{NINE}TEXT", content="Nine."),
    "invalid_utf8": (
        f"{FINAL}Nine\udcff<|return|>",
        {"content": "Nine\ufffd", "left out": r"\xff"},
    ),
    "unclear_recipient": leaving_out(
        f"<|channel|>commentary json<|message|>{SHELF}", "TEXT<|call|>"
    ),
    "unknown_function": call("polish", "{}"),
    "unoffered_tool": leaving_out(
        "<|channel|>analysis to=python code<|message|>print(9)", "TEXT<|call|>"
    ),
    "invalid_arguments": call("count", SHELF[:-1]),
    "tool_choice_ignored": call("wash", "{}"),
    "too_many_asides": (
        f"{TALLY}<|end|>{NEXT}" * 17 + NINE,
        BOTH | {"reasoning": "\n".join(["Tally."] * 17)},
    ),
    "no_answer": (f"{TALLY}<|end|>{NEXT}{FINAL}<|return|>", {"reasoning": "Tally."}),
    "truncated": (f"{FINAL}Nine ja", {"content": "Nine ja"}),
    "schema_mismatch": call("count", "{}"),
    "loop": (f"{FINAL}{'and nine ' * 1000}<|return|>", {"content": "and nine " * 1000}),
    "markers_stripped": (
        f"analysisTally.assistantcommentary to=functions.count json{SHELF}",
        {
            "reasoning": "Tally.",
            "calls": [("count", SHELF)],
            "left out": "analysis assistantcommentary to=functions.count json",
        },
    ),
    "call_as_text": (f"{FINAL}count(shelf=1)<|return|>", {"content": "count(shelf=1)"}),
}


@pytest.mark.parametrize("kind", sorted(set(FaultKind) - {FaultKind.WRAPPED_TEXT}))
def test_each_kind_has_its_repair(kind, monkeypatch):
    """Only a host unwraps a text."""
    monkeypatch.setattr(bodies, "SCHEMA_SECONDS", 10)
    output, expected = EXAMPLES[kind]
    turn = parse(output, SPEC)
    found = {
        "reasoning": turn.reasoning,
        "content": turn.content,
        "calls": [(each.name, each.arguments) for each in turn.tool_calls],
        "left out": next(fault for fault in turn.faults if fault.kind == kind).text.strip(),
    }
    assert {field: value for field, value in found.items() if value} == expected
