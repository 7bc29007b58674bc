"""What no mask can enforce is served all the same, and reported."""

import json

import pytest

from tests.engines.vllm.test_constraints import nested, tool
from tests.engines.vllm.turns import ANSWER, APIS, QUESTION, THOUGHT, ask
from tests.servers import replay

PARTLY = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}, "days": {"contains": {"const": 1}}},
    "required": ["unit", "days"],
}
REJECT = {"harmony_guard_unenforceable": "reject"}


def call(arguments, name="forecast"):
    header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
    return f"{THOUGHT}{header}{arguments}<|call|>"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_the_rest_of_a_schema_is_masked_and_a_miss_is_reported(server, api, stream):
    def reply(arguments):
        tools = [tool(parameters=PARTLY), tool("other")]
        return ask(server, api, stream, tools, vllm_xargs=replay(call(arguments)))

    report = {"mode": "guard", "faults": [], "unenforced": ["forecast"]}
    assert reply('{"unit":"C","days":[1]}').on_output == report
    assert reply('{"unit":"C","days":[2]}').on_output == report | {"faults": ["schema_mismatch"]}
    assert reply('{"unit":"K","days":[1]}').report["interventions"][0]["kind"] == "schema_mismatch"


@pytest.mark.parametrize("strict", [False, True])
def test_a_response_format_is_listed_too(server, strict):
    named = {"name": "weather", "schema": PARTLY, "strict": strict}
    answer = THOUGHT + '<|channel|>final<|message|>{"unit":"C","days":[2]}<|return|>'
    body = {"response_format": {"type": "json_schema", "json_schema": named}}
    assert server.chat(vllm_xargs=replay(answer), **body)["harmony_guard"] == {
        "mode": "guard",
        "faults": ["schema_mismatch"],
        "unenforced": ["response_format"],
        "prompt": [{"kind": "hidden_format", "fixed": True}],
    }


def test_a_regex_that_only_vllm_can_run_is_left_to_it(server):
    reply = ask(server, "chat", tools=[], structured_outputs={"regex": r"\u{41}{3}"})
    assert reply.content == "AAA" and reply.report["stood_down"] == "unenforceable"


@pytest.mark.parametrize("api", APIS)
def test_a_tool_that_is_listed_twice_is_masked(server, api):
    good, bad = (replay(call(f'{{"unit":"{unit}","days":2}}')) for unit in "CK")
    twice = [tool(strict=False), tool()]
    assert ask(server, api, tools=twice, vllm_xargs=good).on_output == {
        "mode": "guard",
        "faults": [],
    }
    assert ask(server, api, tools=twice, vllm_xargs=bad).report["interventions"]
    reply = ask(server, api, tools=[tool(), tool(parameters=nested(1))], vllm_xargs=bad)
    assert reply.on_output == {"mode": "guard", "faults": [], "unenforced": ["forecast"]}


@pytest.mark.parametrize("api", APIS)
def test_a_name_with_a_space_is_called_as_it_is(server, api):
    xargs = replay(call('{"a":"b"}', "Current Search"))
    reply = ask(server, api, tools=[tool("Current Search", nested(1), False)], vllm_xargs=xargs)
    assert reply.calls == [("Current Search", '{"a":"b"}')]
    assert reply.report == {"mode": "repair", "faults": [], "stood_down": "tool_name"}


def test_arguments_that_are_no_object_are_not_bent_into_one(server):
    listed = tool(parameters={"type": "array", "items": {"type": "string"}}, strict=False)
    reply = ask(server, "chat", tools=[listed], vllm_xargs=replay(call('["a"]')))
    assert (
        reply.calls == [("forecast", '["a"]')] and reply.report["stood_down"] == "tool_parameters"
    )


def test_allowed_tools_may_list_a_built_in_that_the_server_cannot_run(server):
    search, function = {"type": "web_search_preview"}, {"type": "function", "name": "get_time"}

    choice = {"type": "allowed_tools", "mode": "required", "tools": [search, function]}
    either = ask(server, "responses", more_tools=[search], tool_choice=choice)
    assert [name for name, _ in either.calls] == ["get_time"] and either.report["mode"] == "guard"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"tools": [tool(parameters=PARTLY)]}, "tool 'forecast': `contains`"),
        ({"tools": [tool(), tool(parameters=PARTLY)]}, "duplicate tool name 'forecast'"),
        ({"tools": [tool("a b", strict=False)]}, "cannot hold the tool name 'a b'"),
        ({"tools": [tool(parameters={"$ref": "http://localhost/a"})]}, "$ref"),
        ({"tools": [tool(parameters={"type": "array"})]}, "tool 'forecast'"),
        ({"structured_outputs": {"json": json.dumps(PARTLY)}}, "response_format: `contains`"),
        ({"structured_outputs": {"regex": "("}}, "response_format"),
    ],
)
def test_reject_gives_a_400_even_as_a_stream(server, body, cause):
    body = {"messages": QUESTION, "stream": True, "vllm_xargs": REJECT, **body}
    response = server.post("/v1/chat/completions", **body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("tools", "xargs", "expected"),
    [
        ([tool()], {}, {}),
        ([tool(parameters=PARTLY)], {}, {"unenforced": ["forecast"]}),
        (
            [tool(parameters=PARTLY)],
            REJECT,
            {"unenforced": ["forecast"], "unguardable": "rejected"},
        ),
        ([tool("a b", strict=False)], {}, {"unguardable": "tool_name"}),
        ([tool(f"t{i}", {}, False) for i in range(1025)], {}, {"unguardable": "rejected"}),
    ],
)
def test_mode_repair_counts_what_guard_could_not_do(server, tools, xargs, expected):
    def counts():
        names = ("unenforced_schemas", "unguardable")
        return [server.metric(f"harmony_guard_{name}_total") for name in names]

    before, xargs = counts(), replay(ANSWER, harmony_guard="repair", **xargs)
    report = ask(server, "chat", tools=tools, vllm_xargs=xargs).on_output
    assert report == {"mode": "repair", "faults": [], **expected}
    added = [now - then for now, then in zip(counts(), before, strict=True)]
    assert added == ["unenforced" in expected, "unguardable" in expected]
