"""Answers that are a tool call written as text."""

import pytest

from harmony_guard import TurnSpec
from harmony_guard.protocol.vocabulary import Marker, encode, encode_text
from tests.parsing.reading import kinds, offering, read

SPEC = offering("count", "Current Search", builtins=["browser"])
CALL = '{"name": "count", "arguments": {"shelf": 1}}'


def answer(text, spec=SPEC):
    return read([*encode("<|channel|>final<|message|>"), *encode_text(text), Marker.RETURN], spec)


@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f"\n```json\n{CALL}\n```\n",
        f"<tool_call>\n{CALL}\n</tool_call>",
        f"[{CALL}, {CALL}]",
        f"{CALL}\n{CALL}",
        f'{{"content": null, "tool_calls": [{{"id": "1", "function": {CALL}}}]}}',
        '{"parameters": {}, "name": "functions.count"}',
        '{"type": "function_call", "name": "count", "arguments": "{}"}',
        '{"type": "tool_use", "name": "Current Search", "input": {}}',
        '{"action": "browser.search", "action_input": "jars"}',
        '{"count": {"shelf": 1}}',
        '{"count": {}}',
        '{"name": "count", "shelf": 1}',
        '{"name": "count", "arguments": null}',
        '{"toolName": "count", "args": {}}',
        '{"jsonrpc": "2.0", "id": 1, "method": "count", "params": {}}',
        """{'name': 'count', 'arguments': {'all': True, 'q': "it's }", 'r': 'a\\'"'}}""",
        "[{'content': None, 'tool_calls': [{'function': {'name': 'count', 'arguments': '{}'}}]}]",
        '{name: "count", arguments: {shelf: 1e3,},}',
        "count {'shelf': 1}",
        'Action: count\nAction Input: {"shelf": 1}',
        "ACTION: count(1)",
        "[TOOL_CALLS]count[ARGS]{}",
        "await count(shelf=(1, 2));",
        "```tool_code\nprint(default_api.count(shelf=1))\n```",
        "<tool_call><function=count>\n<parameter=shelf>\n1\n</parameter>\n</function></tool_call>",
        '<invoke name="count"><parameter name="shelf">1</parameter></invoke>',
        "<count>\n<shelf>1</shelf>\n</count>",
        'count(shelf=":)")',
        '`functions.count({"shelf": 1})`',
        '[count(shelf=1), browser.search(q="jars")]',
        "count(shelf=1)\ncount(shelf=2)",
        'Current Search {"q": "jars"}',
        "<function=count>{}</function>",
        'to=functions.count json{"shelf": 1}',
        "<|channel|>commentary to=functions.count <|constrain|>json<|message|>{}<|call|>",
    ],
)
def test_it_is_reported_and_never_delivered(text):
    turn = answer(text)
    assert (turn.content, turn.tool_calls) == (text, [])
    assert (kinds(turn), turn.usable) == (["call_as_text"], False)


@pytest.mark.parametrize(
    "text",
    [
        CALL.replace("count", "wash"),
        f"Send this: {CALL}",
        f"{CALL} is how to ask.",
        f"[{CALL}, 9]",
        '{"name": "count"}',
        '{"name": "count", "description": "Counts.", "parameters": {}}',
        '{"name": ["count"], "arguments": {}}',
        '{"count": 9}',
        '{"name": "count", "id": 7}',
        "{'name': 'wash', 'arguments': {}}",
        "{'name': 'count', 'arguments': {}} or {}",
        "{'name': 'count', 'arguments': {'q': '}}",
        "<count>9</count>",
        '<invoke name="wash"></invoke>',
        "<function=count><parameter=a>1</parameter> or <parameter=a>2</parameter></function>",
        "Tool: count (it counts jars) is best.",
        "print(9)",
        "count",
        "count(shelf) counts jars (all of them)",
        "count returns {}",
        "count (it takes a shelf)",
        "count (verb)",
        "count(it takes a shelf)",
        'count ("to tally")',
        "count (sense: 2)",
        "count (see: the manual)",
        'count ("to tally" in older books)',
        "[count(shelf=1), wash()]",
        "[]",
        "{}",
        "[" * 3000,
    ],
    ids=lambda text: text[:60],
)
def test_any_other_answer_is_fine(text):
    assert set(kinds(answer(text))) <= {"loop"}


@pytest.mark.parametrize(
    ("response_format", "faults"),
    [
        ({"type": "json_object"}, ["call_as_text"]),
        ({"type": "json_schema", "schema": {"required": ["name"]}}, []),
        (
            {"type": "json_schema", "schema": {"required": ["n"]}},
            ["schema_mismatch", "call_as_text"],
        ),
    ],
)
def test_a_client_may_ask_for_that_shape(response_format, faults, monkeypatch):
    monkeypatch.setattr("harmony_guard.parsing.bodies.SCHEMA_SECONDS", 10)
    assert kinds(answer(CALL, offering("count", response_format=response_format))) == faults


@pytest.mark.parametrize("response_format", [None, {"type": "json_object"}])
@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        ('{"name": "weather", "city": "Oslo"}', True),
        ('{"type": "function", "name": "functions.weather", "city": "Oslo", "days": 2}', True),
        ('{"weather": {"city": "Oslo"}}', True),
        ('{"tool": "order", "id": 7}', True),
        ('{"tool": "order", "name": "Bo"}', True),
        ('{"name": "weather", "city": "Oslo", "sky": "sunny"}', False),
        ('{"name": "weather", "days": 2}', False),
        ('{"name": "Bo", "city": "Oslo"}', False),
        ('{"name": "order", "type": "noun"}', False),
        ('{"weather": {"sky": "sunny"}}', False),
    ],
)
def test_unlabelled_arguments_must_be_the_tools_own(text, is_call, response_format):
    weather = {"properties": {"city": {}, "days": {}}, "required": ["city"]}
    order = {"properties": {"id": {}, "name": {}}}
    tools = [{"name": "weather", "parameters": weather}, {"name": "order", "parameters": order}]
    turn = answer(text, TurnSpec(tools, response_format=response_format))
    assert (kinds(turn), turn.tool_calls) == (["call_as_text"] * is_call, [])


@pytest.mark.parametrize("text", ['{"name": "count", "rank": 3}', '{"count": {"jars": 9}}'])
def test_json_that_was_asked_for_may_mention_a_tool(text):
    assert kinds(answer(text, offering("count", response_format={"type": "json_object"}))) == []
