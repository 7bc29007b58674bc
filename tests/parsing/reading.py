"""Parse a turn in every way, and hold the result to the rules that bind any output."""

import json
import random
from pathlib import Path

from harmony_guard import Fault, StreamParser, TurnSpec, parse
from harmony_guard.parsing import Closed, Delta, Opened
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, encode, token_bytes

with (Path(__file__).parents[1] / "field_cases.jsonl").open(encoding="utf-8") as lines:
    FIELD_CASES = [json.loads(line) for line in lines]


def offering(*functions, builtins=(), **options):
    return TurnSpec([{"name": name} for name in functions], builtins, **options)


def case_input(case):
    """The tokens, spec and finish reason of a field case."""
    return (
        case.get("token_ids") or encode(case["completion"]),
        offering(*case["tools"], builtins=case["builtin_tools"]),
        "stop" if case["well_formed"] else None,
    )


def fields(turn):
    calls = [{"name": call.name, "arguments": call.arguments} for call in turn.tool_calls]
    return {"reasoning": turn.reasoning, "content": turn.content, "tool_calls": calls}


def kinds(turn):
    return [fault.kind.value for fault in turn.faults]


def read(output, spec=None, finish_reason=None):
    """The turn, which must be the same whole, token by token and in random chunks."""
    tokens = encode(output) if isinstance(output, str) else list(output)
    turn = parse(tokens, spec, finish_reason=finish_reason)
    generator = random.Random(len(tokens))
    streams = [
        stream(tokens, spec, finish_reason, size)
        for size in (lambda: 1, lambda: generator.randrange(9))
    ]
    assert streams[0] == streams[1]
    events, streamed = streams[0]
    assert streamed == turn
    assert_events_tell_the_turn(events, turn)
    assert_nothing_is_lost(tokens, events, turn)
    for call in turn.tool_calls:
        assert call.name.isprintable()
        assert "<|" not in call.name
    return turn


def stream(tokens, spec, finish_reason, size):
    parser, events, start = StreamParser(spec), [], 0
    while start < len(tokens):
        end = start + size()
        events += parser.feed(tokens[start:end])
        start = end
    return events + parser.finish(finish_reason), parser.turn


def assert_events_tell_the_turn(events, turn):
    opened, text, messages = None, "", []
    for event in events:
        if isinstance(event, Opened):
            assert opened is None
            opened, text = event, ""
        elif isinstance(event, Delta):
            assert opened is not None
            text += event.text
        elif isinstance(event, Closed):
            message = event.message
            assert opened == (
                message.part,
                message.channel,
                message.recipient,
                message.content_type,
            )
            assert message.text == text
            opened = None
            messages.append(message)
    assert opened is None
    assert messages == turn.messages
    assert [event for event in events if isinstance(event, Fault)] == turn.faults


def assert_nothing_is_lost(tokens, events, turn):
    """Deltas come from ordinary tokens, in order. Any other text is in a fault or a header."""
    positions = [event.position for event in events if isinstance(event, Delta)]
    assert positions == sorted(positions)
    assert all(0 <= tokens[position] < FIRST_SPECIAL for position in positions)

    headers = "".join(f" to={m.recipient} {m.content_type}" for m in turn.messages)
    elsewhere = "assistant analysis commentary final" + headers
    elsewhere += "".join(fault.text for fault in turn.faults)
    for position in set(range(len(tokens))).difference(positions):
        if 0 <= tokens[position] < FIRST_SPECIAL:
            text = token_bytes(tokens[position]).decode(errors="ignore")
            assert text.strip() in elsewhere, f"token {position} is lost"
