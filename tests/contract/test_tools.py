"""Namespaces, custom tools and hosted tools, as Codex sends them, through the official SDK."""

import json

import openai
import pytest

from harmony_guard.standin import MODEL_NAME
from tests import data
from tests.engines.vllm.turns import ANSWER, THOUGHT
from tests.prompting.cases import HELLO, shown, text
from tests.servers import replay

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
PATCH = "*** Begin Patch\n+jam\n*** End Patch"
GRAMMAR = 'start: "*** Begin Patch" LF line+ "*** End Patch"\nline: /\\+.*/ LF\n%import common.LF'
COUNT = {"type": "function", "name": "count", "parameters": {"type": "object"}}
SEARCH = {"type": "web_search"}


def custom(definition=GRAMMAR):
    shape = {"type": "grammar", "syntax": "lark", "definition": definition}
    return {"type": "custom", "name": "apply_patch", "format": shape}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "Shelves.", "tools": list(tools)}


TOOLS = [namespace("pantry", COUNT), COUNT | {"name": "pantry__count"}, custom(), SEARCH]


def call(address, body):
    return f"{THOUGHT}<|channel|>commentary to={address}<|message|>{body}<|call|>"


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def last_item(request, host):
    """Returns the last item of a turn, and the report."""

    def send(turn, tools=TOOLS, **more):
        body = {"model": MODEL_NAME, "input": [HELLO], "tools": tools, "max_output_tokens": 99}
        body |= {"extra_body": {"vllm_xargs": replay(turn, replay_resumes=1)}, **more}
        if not request.param:
            response = client.responses.create(**body)
            return response.output[-1], response.harmony_guard
        *events, last = client.responses.create(**body, stream=True)
        item = [each.item for each in events if each.type == "response.output_item.done"][-1]
        assert (item.type, item.name) == ((final := last.response.output[-1]).type, final.name)
        if item.type == "custom_tool_call":
            own = [each for each in events if getattr(each, "item_id", None) == item.id]
            assert "".join(each.delta for each in own[:-1]) == own[-1].input == item.input
        return item, last.response.harmony_guard

    with openai.OpenAI(base_url=f"{host.url}/v1", api_key="none", max_retries=0) as client:
        yield send


def test_a_member_of_a_namespace_collides_with_no_function(last_item):
    item, report = last_item(call("functions.pantry__count_2", "{}"))
    assert (item.type, item.namespace, item.name) == ("function_call", "pantry", "count")
    assert (report["faults"], report["ignored"]) == ([], ["web_search"])
    item, _ = last_item(call("functions.pantry__count", "{}"))
    assert (item.namespace, item.name) == (None, "pantry__count")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "count", "namespace": "pantry"},
        {"type": "function", "name": "count"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "namespace", "name": "pantry"}],
        },
    ],
)
def test_a_member_can_be_required(last_item, choice):
    tools = [namespace("pantry", COUNT), COUNT | {"name": "wash"}]
    item, report = last_item(call("functions.pantry__count", "{}"), tools, tool_choice=choice)
    assert (item.namespace, item.name, report["mode"]) == ("pantry", "count", "guard")


def test_a_response_has_its_clients_own_tools(host):
    reply = host.json(RESPONSES, input="Hi", tools=TOOLS, vllm_xargs=replay(ANSWER))
    assert [tool["type"] for tool in reply["tools"]] == [tool["type"] for tool in TOOLS]


@pytest.mark.parametrize(
    "body",
    [PATCH, WRAPPED := json.dumps({"patch": PATCH}), f"\n{WRAPPED}\n"],
    ids=["raw", "wrapped", "spaced"],
)
@pytest.mark.parametrize("address", ["functions.apply_patch", "apply_patch"])
def test_a_patch_passes_untouched_and_comes_back_as_text(last_item, address, body):
    item, report = last_item(call(address, body))
    assert (item.type, item.name, item.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert report["mode"] == "guard" and "interventions" not in report
    faults = ["bad_header"] * ("." not in address) + ["wrapped_text"] * (body != PATCH)
    assert report["faults"] == faults


def test_a_raw_patch_is_held_to_its_grammar_and_a_wrapped_one_is_checked(last_item):
    item, report = last_item(call("functions.apply_patch", PATCH.replace("+", "-")))
    assert item.input.startswith("*** Begin Patch\n+")
    assert report["interventions"][0]["kind"] == "schema_mismatch"
    item, report = last_item(call("functions.apply_patch", '{"patch": "jam"}'))
    assert (item.input, report["faults"]) == ("jam", ["wrapped_text", "schema_mismatch"])


def test_a_grammar_may_itself_ask_for_an_object_with_one_string(last_item):
    tools = [custom(r'start: "{\"q\":\"" /[a-z]+/ "\"}"')]
    item, report = last_item(call("functions.apply_patch", '{"q":"jam"}'), tools)
    assert (item.input, report["faults"]) == ('{"q":"jam"}', [])


def test_on_messages_a_string_comes_in_an_object(host):
    tools = [{"name": "count", "input_schema": {"type": "string"}}]
    xargs = replay(call("functions.count", '{"input":"jam"}'))
    reply = host.json(
        "/v1/messages", messages=[HELLO], max_tokens=99, tools=tools, vllm_xargs=xargs
    )
    assert (reply["content"][-1]["input"], reply["stop_reason"]) == ({"input": "jam"}, "tool_use")


def test_a_grammar_that_cannot_be_enforced_lets_any_text_pass(last_item):
    item, report = last_item(call("functions.apply_patch", "jam"), [custom("start: missing")])
    assert (item.input, report["mode"], report["unenforced"]) == ("jam", "guard", ["apply_patch"])


def test_a_custom_tool_can_be_required(last_item):
    choice = {"type": "custom", "name": "apply_patch"}
    item, report = last_item(ANSWER, [COUNT, custom('start: "jam"')], tool_choice=choice)
    assert item.name == "apply_patch" and report["interventions"]


def test_a_function_that_takes_a_string_keeps_the_mask(last_item):
    tools = [COUNT | {"parameters": {"type": "string"}}]
    item, report = last_item(call("functions.count", '{"text": "jam"}'), tools)
    assert (item.arguments, report) == ("jam", {"mode": "guard", "faults": ["wrapped_text"]})


def test_a_bare_name_is_held_to_its_tools_schema(last_item):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    item, _ = last_item(call("count", '{"a":2}'), [COUNT | {"strict": True, "parameters": schema}])
    assert (item.name, item.arguments[:6]) == ("count", '{"a":1')


@pytest.mark.parametrize(
    ("path", "tool", "function", "choice"),
    [
        (RESPONSES, SEARCH, COUNT, SEARCH),
        (RESPONSES, {"type": "tomorrows_tool"}, COUNT, {"type": "tomorrows_tool"}),
        (RESPONSES, PREVIEW := {"type": "web_search_preview"}, COUNT, PREVIEW),
        (RESPONSES, {"type": "web_search_preview_2025_03_11"}, COUNT, PREVIEW),
        (
            RESPONSES,
            SEARCH,
            COUNT,
            {"type": "allowed_tools", "mode": "required", "tools": [SEARCH]},
        ),
        (CHAT, SEARCH, {"type": "function", "function": {"name": "count"}}, SEARCH),
        (
            "/v1/messages",
            {"type": "web_search_20250305", "name": "web_search"},
            {"name": "count", "input_schema": {"type": "object"}},
            {"type": "tool", "name": "web_search"},
        ),
    ],
)
def test_a_hosted_tool_is_left_out_unless_the_request_needs_it(host, path, tool, function, choice):
    body = {"input": "Hi"} if path == RESPONSES else {"messages": [HELLO], "max_tokens": 99}
    reply = host.json(path, **body, tools=[tool, function], vllm_xargs=replay(ANSWER))
    assert reply["harmony_guard"] == {"mode": "guard", "faults": [], "ignored": [tool["type"]]}
    for needs in ({"tools": [tool]}, {"tools": [tool, function], "tool_choice": choice}):
        response = host.post(path, **body, **needs)
        assert response.status_code == 400 and "cannot run the hosted tool" in response.text


@pytest.mark.parametrize("written", [PATCH, json.dumps({"patch": PATCH})], ids=["raw", "wrapped"])
def test_a_custom_tool_on_chat(host, written):
    shape = {"type": "grammar", "grammar": {"syntax": "lark", "definition": GRAMMAR}}
    named = {"type": "custom", "custom": {"name": "apply_patch"}}
    tools = [{"type": "custom", "custom": {"name": "apply_patch", "format": shape}}]
    body = {"messages": [HELLO], "tools": tools, "tool_choice": named}
    body["vllm_xargs"] = replay(call("functions.apply_patch", written))
    reply = host.json(CHAT, **body)
    [made] = (message := reply["choices"][0]["message"])["tool_calls"]
    custom = {"name": "apply_patch", "input": PATCH}
    assert made == {"id": made["id"], "type": "custom", "custom": custom}
    assert reply["harmony_guard"]["mode"] == "guard"
    assert reply["harmony_guard"]["faults"] == ["wrapped_text"] * (written != PATCH)

    deltas = [chunk["choices"][0]["delta"] for chunk in host.stream(CHAT, **body)]
    calls = [each for delta in deltas for each in delta.get("tool_calls", ())]
    assert calls[0]["type"] == "custom" and not any("function" in each for each in calls)
    assert "".join(each["custom"].get("input", "") for each in calls) == PATCH

    result = {"role": "tool", "tool_call_id": made["id"], "content": "Done."}
    body = {"messages": [HELLO, message, result], "tools": tools, "return_token_ids": True}
    prompt = text(host.json(CHAT, **body, max_tokens=1)["prompt_token_ids"])
    assert "%import common.LF" in prompt and f"{PATCH}<|call|><|start|>functions.apply" in prompt

    tools[0]["custom"]["format"] = {"type": "grammar"}
    assert "must be text, or a grammar" in host.post(CHAT, **body).json()["error"]["message"]


def test_calls_go_back_into_the_prompt_as_the_model_wrote_them(host):
    items = [HELLO]
    for turn in (call("functions.pantry__count_2", "{}"), call("functions.apply_patch", PATCH)):
        items += host.json(RESPONSES, input=items, tools=TOOLS, vllm_xargs=replay(turn))["output"]
        done = {"call_id": items[-1]["call_id"], "output": "Done."}
        items.append({"type": items[-1]["type"] + "_output", **done})
    prompt = shown(RESPONSES, body := {"input": items, "tools": TOOLS}).tokens
    assert host.json(RESPONSES, **body, max_output_tokens=1)["usage"]["input_tokens"] == len(prompt)
    assert "// line: /\\+.*/ LF\n" in text(prompt) and text(prompt).count("Think first.") == 2
    assert "<|start|>functions.pantry__count_2<|channel|>commentary to=assistant" in text(prompt)
    assert f"<|message|>{PATCH}<|call|><|start|>functions.apply_patch" in text(prompt)


def test_every_recorded_request_of_an_agent_is_served_under_the_mask(host):
    for row in data.load("agent_requests"):
        path, body = row["path"], row["body"] | {"model": MODEL_NAME, "stream": None}
        body = {k: v for k, v in body.items() if v is not None and k != "stream_options"}
        reply = host.json(path, **body, vllm_xargs=replay(ANSWER))
        assert "count_tokens" in path or reply["harmony_guard"]["mode"] == "guard", row["client"]
