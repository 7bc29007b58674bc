"""The guard mends a turn's form, and never changes what the model meant."""

import json
import random
from functools import partial

import pytest

from harmony_guard import Guard, TurnSpec, parse
from harmony_guard.decoding.guard import current_row
from harmony_guard.parsing.parser import parse_served
from harmony_guard.protocol import rows
from harmony_guard.protocol.faults import MALFORMING, UNOFFERED
from harmony_guard.protocol.policy import Policy, Unoffered
from harmony_guard.serving.settings import GuardSettings, Mode
from tests.engines.vllm.turns import ANSWER, PROMPT, THOUGHT
from tests.judge import ids, raw, served_verdict
from tests.serving.scripted import serve

NEXT = "<|end|><|start|>assistant"
SAID = "<|channel|>final<|message|>Let me check."
ID = {"properties": {"id": {"type": "integer"}}, "required": ["id"], "additionalProperties": False}
TOOLS = [{"name": "delete_user", "parameters": ID}, {"name": "note", "parameters": ID}]
NAMED = {"type": "function", "name": "delete_user"}

each_mask = pytest.mark.parametrize("always", [False, True], ids=["on demand", "always"])


def call(name="note", body='{"id":7}'):
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{body}"


def served(*turns, tool_choice="auto", tools=TOOLS, **more):
    return serve(*turns, arguments={"tools": tools, "tool_choice": tool_choice}, **more)


def calls(reader):
    return [(each.name, each.arguments) for each in reader.turn.tool_calls]


def kinds(found):
    return [each.kind for each in found]


GET_USER = THOUGHT + call("get_user") + "<|call|>"


@each_mask
@pytest.mark.parametrize(
    "choice",
    ["required", {"type": "allowed_tools", "mode": "required", "tools": [{"name": "note"}]}],
)
def test_a_required_call_to_a_missing_tool_is_chosen_again(choice, always):
    reader = served(GET_USER, call() + "<|call|>", tool_choice=choice, always=always)
    assert calls(reader) == [("note", '{"id":7}')] and reader.turn.faults == []
    assert kinds(reader.interventions) == ["unknown_function"]


def test_only_the_last_try_is_held_to_the_list_and_it_has_been_told_it():
    reader = served(GET_USER, GET_USER, GET_USER, tool_choice="required")
    assert [name in ("delete_user", "note") for name, _ in calls(reader)] == [True]
    told = "The available tools are: functions.delete_user, functions.note. Call one of them."
    assert raw(reader._generation.prompt).decode().count(told) == 2


def test_an_answer_where_a_call_is_required_is_reported_as_that():
    reader = served(ANSWER + call() + "<|call|>", tool_choice="required")
    assert ("tool_choice_ignored", len(ids(THOUGHT)) + 1) in reader.interventions


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    "how", [{"can_retry": False}, {"prompt": PROMPT + "<|channel|>analysis<|message|>Hm"}]
)
def test_with_no_retry_the_call_passes_as_written(choice, how):
    turn = NEXT * ("prompt" in how) + GET_USER
    reader = served(turn, tool_choice=choice, **how)
    assert calls(reader) == [("get_user", '{"id":7}')]
    assert (kinds(reader.turn.faults), reader.interventions) == (["unknown_function"], [])


@pytest.mark.parametrize("can_retry", [True, False])
def test_a_closed_list_stays_closed(can_retry):
    steer = GuardSettings(Mode.GUARD, unoffered=Unoffered.STEER)
    for how in {"tool_choice": NAMED}, {"settings": steer, "tools": TOOLS[:1]}:
        assert calls(served(GET_USER, can_retry=can_retry, **how))[0][0] == "delete_user"
    assert calls(served(GET_USER, ANSWER, can_retry=can_retry, tool_choice="none")) == []


@each_mask
@pytest.mark.parametrize("before", ["", SAID + NEXT])
def test_calls_may_follow_a_call_or_an_answer(before, always):
    bodies = [f'{{"id":{number}}}' for number in range(3)]
    turn = THOUGHT + before + NEXT.join(call(body=each) for each in bodies) + "<|call|>"
    reader = served(turn, always=always)
    assert calls(reader) == [("note", each) for each in bodies] and reader.reason == "tool_calls"
    assert (reader.tokens, reader.turn.faults, reader.interventions) == (ids(turn), [], [])
    assert parse(reader.tokens, TurnSpec(TOOLS)) == reader.turn

    reader = served(turn, parallel_calls=False)
    assert calls(reader) == [("note", bodies[0])] and reader.turn.faults == []
    assert reader.turn.content == ("Let me check." if before else None)


@each_mask
@pytest.mark.parametrize("tries", [1, 2])
@pytest.mark.parametrize("ending", [ANSWER, THOUGHT + call() + "<|call|>"])
def test_an_answer_before_a_withheld_call_has_no_fault_when_read_again(ending, tries, always):
    missing = SAID + NEXT + call("get_user") + "<|call|>"
    reader = served(*[missing] * tries, ANSWER if tries == 2 else ending, always=always)
    assert reader.turn.content.count("Let me check.") == tries and reader.turn.faults == []
    again = partial(parse_served, reader.tokens, TurnSpec(TOOLS), "stop")
    assert again(reader.interventions) == reader.turn
    elsewhere = [(kind, at + 1) for kind, at in reader.interventions]
    assert kinds(again(elsewhere).faults) == ["wrong_closer"] * tries


@pytest.mark.timeout(60)
def test_many_withheld_calls_are_read_again_in_linear_time():
    said, count = ids(SAID + NEXT), 5000
    withheld = [("unknown_function", len(said) * n) for n in range(2, count + 1)]
    turn = parse_served(said * count + ids(SAID + "<|return|>"), None, "stop", withheld)
    assert kinds(turn.faults) == ["wrong_closer"]


def test_a_call_may_follow_an_answer_that_the_prompt_began():
    reader = served(" Now." + NEXT + call() + "<|call|>", prompt=PROMPT + SAID)
    assert (calls(reader), reader.turn.faults) == ([("note", '{"id":7}')], [])


@each_mask
@pytest.mark.parametrize(("last", "stop"), [(call(), "<|call|>"), (SAID, "<|return|>")])
@pytest.mark.parametrize(
    "rest",
    [
        "<|start|>functions.note to=assistant<|channel|>commentary<|message|>Done.",
        "<|start|>user<|message|>Go on.",
        "<|start|>assistant<|channel|>final<|message|>Done.<|return|>",
        "<|start|>assistant<|channel|>analysis<|message|>Hm." + NEXT + call() + "<|call|>",
        "<|start|>assistant<|channel|>commentary to<|call|>",
        "It is done.",
        "<|return|>",
        "<|endoftext|>",
        "<|end|><|end|>",
    ],
)
def test_what_is_no_call_ends_the_turn_before_it(last, stop, rest, always):
    reader, turn = served(THOUGHT + last + "<|end|>" + rest, always=always), THOUGHT + last + stop
    assert (reader.tokens, reader.sampled, reader.turn.faults) == (ids(turn), len(ids(turn)), [])
    assert reader.interventions == [("wrong_closer", len(ids(turn)) - 1)]


@pytest.mark.parametrize(("first", "stop"), [(call(), "<|call|>"), (SAID, "<|return|>")])
def test_a_limit_inside_what_may_be_a_call_is_a_visible_cut(first, stop):
    alone, no_budget = ids(first + stop), GuardSettings(Mode.GUARD, reserve=0)
    turn = ids(first + NEXT + call("delete_user") + "<|call|>")
    assert served(turn, room=len(alone), settings=no_budget).tokens == alone
    for room in range(len(alone) + 1, len(turn)):
        reader = served(turn, room=room, settings=no_budget)
        assert (reader.reason, kinds(reader.turn.faults)) == ("length", ["truncated"]), room
        assert reader.tokens == turn[:room]


ON_COMMENTARY = "<|channel|>commentary<|message|>" + " so" * 35 + "<|return|>"


@each_mask
@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize("how", [{"room": 40}, {"thinking_budget": 4}])
def test_the_budget_spares_an_answer_on_commentary(how, tools, always):
    reader = served(ON_COMMENTARY, tools=tools, always=always, **how)
    assert (reader.tokens, reader.reason) == (ids(ON_COMMENTARY), "stop")
    assert not (reader.reasoning_cut or reader.interventions)


def test_one_that_does_not_fit_is_a_visible_cut():
    reader = served(ON_COMMENTARY, room=30)
    assert (reader.tokens, reader.reason) == (ids(ON_COMMENTARY)[:30], "length")


@pytest.mark.parametrize(
    "how", [{"tool_choice": "required"}, {"response_format": {"type": "json_object"}}]
)
def test_a_preamble_that_cannot_be_the_answer_is_closed(how):
    assert served(ON_COMMENTARY, room=40, **how).reasoning_cut


@each_mask
def test_after_whole_reasoning_no_call_is_made_up_of_commentary(always):
    for words in range(145, 156):
        thought = "<|channel|>analysis<|message|>" + " so" * words + NEXT
        turn = thought + "<|channel|>commentary<|message|>It is sunny.<|return|>"
        reader = served(turn, room=200, always=always)
        assert (reader.tokens, reader.reasoning_cut) == (ids(turn), False), words


def test_once_reasoning_has_met_the_reserve_a_preamble_does_not_use_it_up():
    thought = "<|channel|>analysis<|message|>" + " so" * 300 + NEXT
    preamble = "<|channel|>commentary<|message|>" + " ok" * 20 + NEXT
    reader = served(thought + preamble + call() + "<|call|>", room=256)
    assert (calls(reader), reader.reason) == ([("note", '{"id":7}')], "tool_calls")


def test_a_loop_on_commentary_ends_all_preambles():
    loop = "<|channel|>commentary<|message|>" + " ..." * 2100 + NEXT
    reader = served(loop * 3 + ANSWER, room=6000, tools=[])
    assert reader.reason == "stop" and len(reader.tokens) < 2200


@each_mask
@pytest.mark.parametrize("begun", ["", "<|channel|>commentary", "<|channel|>commentary<|message|>"])
def test_a_spared_preamble_takes_nothing_from_the_reasoning(begun, always):
    turn = "<|channel|>commentary<|message|>" + " ok" * 20 + NEXT + THOUGHT + ANSWER
    rest = ids(turn.removeprefix(begun))
    reader = served(rest, prompt=PROMPT + begun, thinking_budget=15, always=always)
    assert (reader.tokens, reader.reasoning_cut, reader.interventions) == (rest, False, [])


def test_a_second_end_at_the_limit_is_dropped():
    turn = ids(call() + "<|end|><|end|>")
    reader = served(turn, room=len(turn), settings=GuardSettings(Mode.GUARD, reserve=0))
    assert (reader.tokens, reader.turn.faults) == (ids(call() + "<|call|>"), [])


@pytest.mark.parametrize("first", [SAID, call("delete_user")])
@pytest.mark.parametrize(
    "rest",
    [
        "<|end|><|channel|><|return|><|start|>assistant" + call(),
        "<|end|><|start|><|channel|>assistant" + call(),
        NEXT + call().replace(" to=", "<|channel|> to="),
    ],
    ids=["no opening", "no role", "two channels"],
)
def test_a_slip_before_a_later_calls_recipient_is_mended(first, rest):
    reader = served(first + rest + "<|call|>")
    assert reader.tokens == ids(first + NEXT + call() + "<|call|>")
    assert (kinds(reader.interventions), reader.turn.faults) == (["bad_header"], [])


@each_mask
@pytest.mark.parametrize(
    ("written", "rest", "received"),
    [
        ("7.5}", "}", "7}"),
        ("19.99 }", "}", "19}"),
        ("-0.25}", "}", "-0}"),
        ("2.5e6}", "", "2.5e6}"),
    ],
)
def test_a_fraction_in_an_integer_is_dropped_and_never_scaled(written, rest, received, always):
    tools = [{"name": "note", "parameters": ID, "strict": True}]
    turns = call(body='{"id":' + written) + "<|call|>", rest + "<|call|>"
    reader = served(*turns, tools=tools, always=always)
    assert (calls(reader), reader.turn.faults) == ([("note", '{"id":' + received)], [])
    assert kinds(reader.interventions) == ["schema_mismatch"] * bool(rest)
    assert reader.sampled == len(reader.tokens) and reader.reason == "tool_calls"


@each_mask
@pytest.mark.parametrize("written", ["7.5", "[1.5,2,19.99 ]", '{"id":-0.25}', "[2.5e6]"])
def test_with_no_gate_a_fraction_passes_as_written(written, always):
    whole = {"type": "integer"}
    schema = {"anyOf": [whole, {"type": "array", "items": whole}, ID | {"type": "object"}]}
    arguments = {"response_format": {"type": "json_schema", "schema": schema}}
    turn = f"<|channel|>final<|message|>{written}<|return|>"
    reader = serve(turn, arguments=arguments, can_retry=False, always=always)
    assert (reader.turn.content, reader.interventions) == (written, [])
    assert kinds(reader.turn.faults) == ["schema_mismatch"] * ("e" not in written)


def test_past_such_a_fraction_the_schema_holds_and_tokens_can_be_taken_back():
    shape = {"type": "json_schema", "schema": {"items": {"type": "integer"}, "type": "array"}}
    guard = Guard(TurnSpec(response_format=shape), policy=Policy(keeps_fractions=True))
    tokens, masks = ids("<|channel|>final<|message|>[1.5,2.2525,3.5]<|return|>"), []
    for token in tokens:
        masks.append(current_row(guard).copy())
        assert rows.allows(masks[-1], token) and guard.accept(token)
    for count in range(1, len(tokens) - 3):
        guard.rollback(count)
        assert (current_row(guard) == masks[-count]).all() and not guard.accept(ids('"')[0])
        assert all(map(guard.accept, tokens[-count:]))


def test_each_fraction_in_a_formatted_answer_is_dropped():
    shape = {"type": "json_schema", "schema": {"items": {"type": "integer"}, "type": "array"}}
    turns = "<|channel|>final<|message|>[1.5,", ",2.25]", "]<|return|>"
    turn = serve(*turns, arguments={"response_format": shape}).turn
    assert (turn.content, turn.faults) == ("[1,2]", [])


def test_a_formatted_answer_is_not_written_again_after_a_missing_tool():
    answer = '<|channel|>final<|message|>{"a":1}'
    turn, shape = answer + NEXT + call("get_user") + "<|call|>", {"type": "json_object"}
    reader = served(turn, response_format=shape)
    assert (reader.tokens, reader.turn.faults) == (ids(answer + "<|return|>"), [])
    assert kinds(reader.interventions) == ["unknown_function"]


def test_an_answer_that_ends_inside_the_reserve_is_no_cut_of_reasoning():
    turn = ids(SAID + " so" * 60 + NEXT + call() + "<|call|>")
    reader = served(turn, room=len(turn))
    assert (reader.tokens, reader.reasoning_cut) == (turn, False)


def test_a_slip_in_a_later_call_is_mended():
    slipped = call("delete_user").replace(" <|constrain|>json", "<|channel|>")
    reader = served(call() + NEXT + slipped + "<|call|>")
    assert calls(reader) == [("note", '{"id":7}'), ("delete_user", '{"id":7}')]
    assert (kinds(reader.interventions), reader.turn.faults) == (["bad_header"], [])


@pytest.mark.parametrize(
    ("choice", "kind"), [("auto", "unknown_function"), (NAMED, "wrong_closer")]
)
def test_a_missing_tool_after_a_call_ends_the_turn_at_that_call(choice, kind):
    first = call("delete_user")
    reader = served(first + NEXT + call("get_user") + "<|call|>", tool_choice=choice)
    assert (reader.tokens, kinds(reader.interventions)) == (ids(first + "<|call|>"), [kind])


def test_a_missing_tool_after_an_answer_is_chosen_again():
    reader = served(SAID + NEXT + call("get_user") + "<|call|>", THOUGHT + call() + "<|call|>")
    assert (reader.turn.content, calls(reader)) == ("Let me check.", [("note", '{"id":7}')])
    assert (kinds(reader.interventions), reader.turn.faults) == (["unknown_function"], [])


def test_an_answer_that_announced_a_missing_tool_is_followed_by_another():
    reader = served(SAID + NEXT + call("get_user") + "<|call|>", ANSWER)
    assert reader.tokens == ids(SAID + NEXT + ANSWER)
    assert (kinds(reader.interventions), reader.turn.faults) == (["unknown_function"], [])
    report = {"interventions": [each._asdict() for each in reader.interventions]}
    assert served_verdict(reader.tokens, {}) and not served_verdict(reader.tokens, report)


def test_end_is_no_way_round_min_tokens():
    reader = served(SAID + NEXT + call() + "<|call|>", min_tokens=50)
    assert calls(reader) == []


@pytest.mark.parametrize(
    ("text", "is_shown"),
    [
        ("{name} is unset.", True),
        ("{{ id }} is a template.", True),
        ('{"id": 7} is what I will send.', True),
        ('{"id": 7}', False),
        ('{"id": 7', False),
        ("{id: 7}", False),
    ],
)
def test_a_preamble_is_hidden_only_if_it_is_arguments(text, is_shown):
    turn = served(f"<|channel|>commentary<|message|>{text}{NEXT}{call()}<|call|>").turn
    assert (turn.content, turn.reasoning) == ((text, None) if is_shown else (None, text))


@pytest.mark.parametrize(
    ("body", "regex", "text", "faults"),
    [
        ('{"name":"demo"}', None, '{"name":"demo"}', []),
        ('{"input":"demo"}', None, "demo", ["wrapped_text"]),
        ('{"diff":"demo"}', "[a-z]+", "demo", ["wrapped_text"]),
        ('{"name":"demo"}', ".+", '{"name":"demo"}', []),
        ('{"input":"demo"}', r"\{.+", '{"input":"demo"}', []),
        ('{"name":"demo"}', "[0-9]+", '{"name":"demo"}', ["schema_mismatch"]),
    ],
)
def test_only_a_plain_wrapper_is_taken_off_a_text(body, regex, text, faults):
    shape = regex and {"type": "regex", "regex": regex}
    tool = {"name": "note", "parameters": {"type": "string"}, "format": shape}
    reader = served(call(body=body) + "<|call|>", tools=[tool])
    assert (calls(reader), kinds(reader.turn.faults)) == ([("note", text)], faults)


class TestAMendedTurn:
    SLIP = THOUGHT + "assistant"
    LOOSE = call(body='{"ident":1,"id":7}') + "<|call|>"

    def test_a_turn_that_needed_no_help_stays_free(self):
        assert kinds(served(THOUGHT + self.LOOSE).turn.faults) == ["schema_mismatch"]

    @pytest.mark.parametrize(
        ("turns", "how"),
        [
            ([SLIP + LOOSE], {}),
            ([SLIP + LOOSE], {"can_retry": False}),
            ([GET_USER, LOOSE], {"always": True}),
            ([THOUGHT + LOOSE], {"always": True, "thinking_budget": 1}),
            ([call(body='{<|start|>"ident":1,"id":7}') + "<|call|>"], {}),
        ],
    )
    def test_its_call_is_held_to_the_schema(self, turns, how):
        reader = served(*turns, **how)
        assert reader.turn.faults == [] and json.loads(calls(reader)[0][1]).keys() == {"id"}

    @pytest.mark.parametrize(
        ("schema", "value"),
        [
            ({"type": "integer", "maximum": 1000}, "1500"),
            ({"type": "integer"}, "19.99"),
            ({"type": ["integer", "null"], "multipleOf": 5}, "7.5"),
            ({"type": "string", "maxLength": 12}, '"/data/backup/old.tmp"'),
            ({"type": "string", "pattern": "^[a-z]+$", "format": "date"}, '"Monday"'),
            ({"items": {"minimum": 5}, "maxItems": 1, "uniqueItems": True}, "[4.5,4.5]"),
        ],
    )
    def test_a_bound_that_the_model_was_not_shown_changes_no_value(self, schema, value):
        tools = [{"name": "note", "parameters": {"properties": {"id": schema}}}]
        body = f'{{"id":{value}}}'
        reader = served(self.SLIP + call(body=body) + "<|call|>", tools=tools)
        assert (calls(reader), kinds(reader.turn.faults)) == ([("note", body)], ["schema_mismatch"])

    @pytest.mark.parametrize(
        "schema",
        [
            {"not": {"type": "integer"}},
            {"not": {"maximum": 1}},
            {"oneOf": [{"maximum": 1}, {"minimum": 2}]},
            {"if": {"minimum": 3}, "then": {"type": "string"}},
        ],
    )
    def test_no_valid_value_is_lost_with_the_bounds(self, schema):
        tools = [{"name": "note", "parameters": {"properties": {"id": schema}}}]
        reader = served(self.SLIP + call(body='{"id":2.5}') + "<|call|>", tools=tools)
        assert (calls(reader), reader.turn.faults) == ([("note", '{"id":2.5}')], [])

    def test_arguments_that_have_left_the_schema_stay_free(self):
        reader = served(call(body='{"ident":1<|start|>,"x":2}') + "<|call|>")
        assert calls(reader) == [("note", '{"ident":1,"x":2}')]

    @pytest.mark.parametrize(
        "schema",
        [
            False,
            7,
            {"type": "object", "required": ["a"], "additionalProperties": False},
            {"x": "y" * 10**5} | ID,
        ],
    )
    def test_so_do_those_of_a_schema_that_is_broken_or_costly(self, schema):
        reader = served(self.SLIP + self.LOOSE, tools=[{"name": "note", "parameters": schema}])
        assert calls(reader) == [("note", '{"ident":1,"id":7}')] and reader.failure is None


@each_mask
def test_whatever_follows_the_turn_is_well_formed(always):
    starts = [SAID + "<|end|>", call() + NEXT, call() + NEXT + "<|channel|>commentary to=", ""]
    starts += ["assistant" + call(body='{"id":7.5'), "<|channel|>final <|constrain|>comment"]
    for seed in range(90):
        choice = random.Random(seed).choice(["auto", "required", NAMED])
        reader = served(starts[seed % 6], seed=seed, room=90, always=always, tool_choice=choice)
        faults = set(kinds(parse(reader.tokens, TurnSpec(TOOLS, None, choice)).faults))
        assert not faults & (MALFORMING | UNOFFERED), raw(reader.tokens)
        assert not set(kinds(reader.turn.faults)) & MALFORMING, raw(reader.tokens)
