"""Fuzz the parser with sequences of markers, header words and text."""

import sys

import atheris

with atheris.instrument_imports(include=["harmony_guard"]):
    from harmony_guard import parse

from harmony_guard.protocol.forms import MAX_ASIDES
from harmony_guard.protocol.vocabulary import Marker, encode, encode_text
from tests.parsing.reading import offering, read

SPECS = [
    None,
    offering(),
    offering("f", "f_json", builtins=["python", "browser"]),
    offering("f", tool_choice="required"),
    offering("f", tool_choice="none", response_format={"type": "json_object"}),
]
WORDS = "assistant user analysis commentary comment final functions . f _ json code python browser"
PHRASES = [
    *([marker] for marker in Marker),
    *map(encode, WORDS.split()),
    *map(encode, [" ", "\n", "?", ":", " to", "=", "{", "}", "Two words", "棚", "<|endoftext|>"]),
    *map(encode, ["<|end|><|start|>assistant", " to=functions.f", "<|reserved_200013|>"]),
    *(encode(f"<|channel|>{name}<|message|>") for name in ["analysis", "commentary", "final"]),
    *([token] for token in encode("🫙")),
    encode_text("<|channel|>"),
]


def check(data):
    if not data:
        return
    spec, finish_reason = SPECS[data[0] % len(SPECS)], "stop" if data[0] & 128 else None
    tokens = [token for byte in data[1:] for token in PHRASES[byte % len(PHRASES)]]
    turn = read(tokens, spec, finish_reason)
    assert turn.usable or turn.faults
    if turn.usable and len(turn.tool_calls) < 2 and len(turn.messages) <= MAX_ASIDES:
        assert parse(turn.render()).faults == []


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
