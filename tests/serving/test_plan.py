"""Planning and reading a turn, with no host."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from harmony_guard import Guard, SpecError, TurnSpec, constraints
from harmony_guard.constraints import guidance
from harmony_guard.decoding.guard import current_row
from harmony_guard.parsing import bodies, schemas
from harmony_guard.protocol.prompt import offered_tools
from harmony_guard.protocol.vocabulary import encode
from harmony_guard.serving.planner import TurnRequest, plan
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.settings import GuardSettings, Mode

GUARD = GuardSettings(Mode.GUARD)
OPENED = "<|start|>user<|message|>Hi<|end|><|start|>assistant"
HEADER = "<|channel|>commentary to=functions.f7 <|constrain|>json<|message|>"


def strict_tools(count, salt):
    def parameters(index):
        return {"type": "object", "properties": {f"{salt}{index}": {"type": "integer"}}}

    return [{"name": f"f{i}", "strict": True, "parameters": parameters(i)} for i in range(count)]


def read(planned, prompt, turn, allowance):
    reader = TurnReader(planned, prompt, allowance=allowance)
    reader.feed(encode(turn))
    reader.finish(ended=True)
    return reader.turn


def test_a_schema_is_compiled_once_and_only_that_of_a_called_tool_gets_a_lexer(monkeypatch):
    compiled, stock = [], guidance.Program.__init__
    monkeypatch.setattr(guidance.Program, "__init__", lambda *a: compiled.append(stock(*a)))
    guidance._lexers.clear()
    request = TurnRequest(GUARD, {"tools": strict_tools(20, "once")})
    with ThreadPoolExecutor(4) as pool:
        guard = Guard(next(pool.map(plan, [request] * 4)).spec)
    assert (len(compiled), len(guidance._lexers)) == (20, 0)
    assert all(map(guard.accept, encode(HEADER + '{"once7":')))
    assert len(guidance._lexers) == 1 and not guard.accept(*encode("true"))


def test_a_large_schema_has_its_lexer_before_the_turn_begins():
    guidance._lexers.clear()
    Guard(TurnSpec(response_format={"type": "choice", "choice": list(map(str, range(5000)))}))
    assert len(guidance._lexers) == 1


REGEX = {"type": "regex", "regex": "a+b"}
TEXT_TOOL = {"name": "f", "parameters": {"type": "string"}, "format": REGEX}


@pytest.mark.parametrize("compiles_schemas", [True, False])
@pytest.mark.parametrize(
    "fields",
    [
        {"arguments": {"tools": [{"name": "f", "parameters": {"type": "object"}}]}},
        {"arguments": {"tools": strict_tools(1, "a")}},
        {"arguments": {"tools": [{"type": "function", "function": strict_tools(1, "a")[0]}]}},
        {"arguments": {"tools": [TEXT_TOOL]}},
        {"arguments": {"response_format": REGEX}},
        {"response_format": REGEX},
        {"response_format": {"type": "json_schema", "schema": {}}},
    ],
)
def test_a_request_tells_whether_its_plan_will_compile(monkeypatch, fields, compiles_schemas):
    monkeypatch.setattr(constraints, "_exact", exact := Mock(wraps=constraints._exact))
    plan(request := TurnRequest(GUARD, **fields, compiles_schemas=compiles_schemas))
    assert request.may_compile == exact.called


def test_a_plan_for_a_prompt_is_finished():
    prompt = encode(OPENED + "<|channel|>final")
    gaps = {"name": "g", "strict": True, "parameters": {"unevaluatedProperties": False}}
    tools = [TEXT_TOOL | {"format": {"type": "regex", "regex": "("}}, gaps]
    planned = plan(TurnRequest(GUARD, {"tools": tools}, prompt, 99))
    assert (planned.spec.max_tokens, planned.prefill.written) == (99, prompt[-4:])
    assert planned.unenforced == ("f", "g") and planned.spec.functions["f"].constraint is None


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"tools": [{"name": "f"}], "tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"tools": [], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"name": ""}]}, "unreadable_request"),
        ({"tools": [{"name": "f" * 300}]}, "tool_name"),
    ],
)
def test_what_a_spec_refuses_is_left_to_the_host_unless_it_was_written_for_us(arguments, reason):
    planned = plan(TurnRequest(GUARD, arguments))
    assert (planned.settings.mode, planned.stood_down) == (Mode.REPAIR, reason)
    with pytest.raises(SpecError):
        Guard(plan(TurnRequest(GUARD, arguments, is_literal=True)).spec)


def test_a_prompt_that_only_looks_like_too_many_tools_is_served():
    log = " ".join(f"to=user{number}" for number in range(2000))
    prompt = encode(f"<|start|>developer<|message|>{log}<|end|>{OPENED}")
    assert plan(TurnRequest(GUARD, prompt=prompt)).stood_down == "unreadable_request"


def test_a_prompt_declares_the_functions_in_its_closed_blocks():
    block = "namespace functions {\n\ntype a = () => any;\n\ntype b c = (_: {}) => any;\n\n}"
    text = f"type x = (\n{block} // namespace functions\nnamespace functions {{\ntype y = ("
    prompt = encode(f"<|start|>developer<|message|>{text}<|end|>{OPENED}")
    assert offered_tools(prompt) == (["a", "b c"], [])


@pytest.mark.parametrize("text", ["one two ", "棚🫙𓀀", "a𓀀𓀀"])
def test_a_long_open_message_is_read_and_guarded_whole(text):
    arguments = json.dumps({"a": text * 1000}, ensure_ascii=False)
    for header, body, closer in (
        (HEADER, arguments, "<|call|>"),
        ("<|channel|>final<|message|>", text * 1000, "<|return|>"),
    ):
        tokens = encode(OPENED + header + body + closer)
        for cut in range(len(tokens) - 5, len(tokens)):
            prompt = tokens[:cut]
            planned = plan(TurnRequest(GUARD, {"tools": [{"name": "f7"}]}, prompt))
            reader = TurnReader(planned.for_prompt(prompt, 100), prompt)
            reader.feed(tokens[cut:])
            assert reader.turn.messages[-1].text == body and not reader.turn.faults
            assert all(map(Guard(planned.spec, prompt=prompt).accept, tokens[cut:]))


@pytest.mark.parametrize("strict", [False, True])
def test_a_guard_goes_on_from_any_prompt_as_if_it_had_sampled_it(strict):
    spec = TurnSpec([tool | {"strict": strict} for tool in strict_tools(8, "a")])
    turn = encode(f"<|channel|>analysis<|message|>棚🫙<|end|><|start|>assistant{HEADER}")
    turn += encode('{"a7":12}<|call|>')
    sampled = Guard(spec)
    for cut, token in enumerate(turn):
        prefilled = Guard(spec, prompt=encode(OPENED) + turn[:cut])
        assert (current_row(prefilled) == current_row(sampled)).all()
        assert all(map(prefilled.accept, turn[cut:])) and sampled.accept(token)


@pytest.mark.parametrize("token", [-1, 2**31, 2**70])
def test_a_prompt_with_an_id_that_no_token_has_is_refused(token):
    with pytest.raises(SpecError, match="out of vocabulary"):
        plan(TurnRequest(GUARD, prompt=[token, *encode(OPENED)]))


def test_a_bad_token_in_a_long_open_message_is_still_found():
    prompt = encode(f"{OPENED}<|channel|>final<|message|>{'one ' * 999}<|channel|>{'two ' * 999}")
    with pytest.raises(SpecError):
        Guard(TurnSpec(), prompt=prompt)


def test_the_choices_of_a_request_share_the_time_for_schema_checks(monkeypatch):
    clock, checks = [0.0], []

    def run_out_of_time(text, schema, deadline):
        checks.append(clock[0])
        clock[0] = deadline

    monkeypatch.setattr(bodies, "thread_time", lambda: clock[0])
    monkeypatch.setattr(schemas, "find_mismatch", run_out_of_time)
    prompt = encode(OPENED)
    planned = plan(TurnRequest(GUARD, {"tools": strict_tools(8, "a")})).for_prompt(prompt, 100)
    shared = bodies.Allowance()
    assert all(read(planned, prompt, HEADER + "{}<|call|>", shared).tool_calls for _ in range(64))
    assert checks and clock[0] <= 0.05
