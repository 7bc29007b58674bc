"""Each rule of repair, on shapes that the field cases do not have."""

import pytest

from harmony_guard import TurnSpec, parse
from harmony_guard.protocol.forms import MAX_ASIDES
from harmony_guard.protocol.vocabulary import encode, encode_text
from tests.parsing.reading import fields, kinds, offering, read

NEXT = "<|end|><|start|>assistant"
THOUGHT = "<|channel|>analysis<|message|>Think it over."
ANSWER = "<|channel|>final<|message|>Nine jars.<|return|>"
SPEC = offering("count", "count_jars", builtins=["python", "browser"])


def call_to(address, body="{}"):
    return f"<|channel|>commentary to={address}<|message|>{body}<|call|>"


@pytest.mark.parametrize(
    ("rest", "faults"),
    [
        ("<|end|><|start|>assistant<|start|>assistant" + ANSWER, ["bad_header"]),
        ("<|end|><|start|>" + ANSWER, ["bad_header"]),
        ("<|end|>assistant" + ANSWER, ["bad_header"]),
        ("<|end|><|start|>asistant" + ANSWER, ["bad_header"]),
        ("<|end|>\n<|start|>assistant" + ANSWER, ["stray_text"]),
        (ANSWER, ["missing_closer", "bad_header"]),
        (NEXT + "<|channel|>" + ANSWER, ["bad_header"]),
        (NEXT + "<|channel|>analysis" + ANSWER, ["unknown_channel"]),
        (NEXT + "<|channel|> Final?<|message|>Nine jars.<|return|>", ["bad_header"]),
        (NEXT + "<|channel|>answer<|message|>Nine jars.<|return|>", ["unknown_channel"]),
        (NEXT + "<|channel|>final to=user<|message|>Nine jars.<|return|>", ["bad_header"]),
        (NEXT + "<|channel|>final: Nine jars.<|return|>", ["missing_message_marker"]),
        (NEXT + "<|channel|>finalNine jars.<|end|>", ["missing_message_marker"]),
        (NEXT + "<|channel|>final Nine jars.", ["missing_message_marker", "truncated"]),
        (NEXT + "final Nine jars.<|return|>", ["missing_message_marker"]),
        (NEXT + "Nine jars.<|return|>", ["missing_message_marker"]),
        ("<|end|>Nine jars.<|return|>", ["missing_message_marker"]),
        (NEXT + "<|channel|>final<|message|>Nine<|channel|> jars.<|return|>", ["stray_token"]),
        (NEXT + "<|channel|>final<|message|>Nine<|start|> jars.<|return|>", ["stray_token"]),
        ("<|end|><|start|>user<|message|>Go on." + NEXT + ANSWER, ["foreign_message"]),
        (
            "<|end|><|start|>jars<|channel|>commentary<|message|>[9]" + NEXT + ANSWER,
            ["foreign_message"],
        ),
        (
            NEXT + "<|channel|>final<|message|>Nine jars.<|end|><|start|>user<|message|>Sure?"
            f"{NEXT}<|channel|>final<|message|>Yes.<|return|>",
            ["wrong_closer", "foreign_message", "trailing_output"],
        ),
    ],
)
def test_the_answer_survives(rest, faults):
    turn = read(THOUGHT + rest)
    assert (turn.reasoning, turn.content) == ("Think it over.", "Nine jars.")
    assert kinds(turn) == faults


@pytest.mark.parametrize(
    "opening",
    [
        "<|channel|>analyse<|message|>Think it over.",
        "<|channel|>finalanalysis<|message|>Think it over.",
        "<|channel|>final<|channel|>analysis<|message|>Think it over.",
        "<|channel|>analysis<|channel|>final<|message|>Think it over.",
        "<|channel|>thinking<|message|>Think it over.",
        "<|channel|>Think it over.",
        "<|channel|>finalanalysis Think it over.",
        "analysisThink it over.",
        "final Think it over.",
        "Finally, a thought<|message|>Think it over.",
        "<|channel|>final Think it over.",
        "<|channel|>Final Think it over.",
        "<|channel|>FINAL: Think it over.",
        "<|channel|>commentary Think it over.",
        "<|channel|>Comment: Think it over.",
        "<|channel|>Final answer needs a recount<|message|>Think it over.",
        "<|channel|>finally<|message|>Think it over.",
        "<|channel|>Comments on the count<|message|>Think it over.",
    ],
)
@pytest.mark.parametrize("between", [NEXT, "<|start|>assistant"])
def test_doubtful_text_before_the_answer_is_reasoning(opening, between):
    turn = read(opening + between + ANSWER)
    assert (turn.reasoning, turn.content) == ("Think it over.", "Nine jars.")


@pytest.mark.parametrize("lead", ["", "<|channel|>analysis ", "<|channel|>Final "])
def test_a_body_in_a_header_ends_at_the_next_channel(lead):
    turn = read(f"{lead}Think it over.{ANSWER}")
    assert (turn.reasoning, turn.content) == ("Think it over.", "Nine jars.")


def test_reasoning_that_quotes_half_a_header_stays_private():
    turn = read(THOUGHT + " Use <|channel|>final for the answer." + NEXT + ANSWER)
    assert turn.reasoning == "Think it over. Use final for the answer."
    assert turn.content == "Nine jars."


def test_a_label_that_slipped_into_the_body_keeps_it_private():
    turn = read("<|channel|><|message|>analysisThink it over.<|return|>")
    assert (turn.reasoning, turn.content) == ("analysisThink it over.", None)


@pytest.mark.parametrize("text", ["Comments are open.", "Finalize it.", "**Final** count: nine."])
def test_an_answer_that_starts_like_a_channel_keeps_its_first_word(text):
    assert read(f"{THOUGHT}{NEXT}<|channel|>{text}<|return|>").content == text


@pytest.mark.parametrize(
    ("body", "content", "faults"),
    [
        ("Nine jars.<|return|>", "Nine jars.", []),
        ("Nine jars.<|call|>", None, ["unoffered_tool", "no_answer"]),
        ('{"a":1}<|return|>', None, ["unoffered_tool", "no_answer"]),
    ],
)
def test_a_final_message_to_no_known_tool_may_be_the_answer(body, content, faults):
    turn = read(f"<|channel|>final to=everyone<|message|>{body}", SPEC)
    assert (turn.content, turn.tool_calls, kinds(turn)) == (content, [], ["bad_header", *faults])


@pytest.mark.parametrize(
    "header",
    [
        "ary to=functions.count ",
        "<|channel|>commentary commentary to=functions.count ",
        "<|channel|>commentary <|constrain|>json to=functions.count",
        "<|channel|>commentary to=functions.count to=functions.count ",
        "<|channel|>commentary to=functions.count <|constrain|>json<|constrain|>json",
        "<|channel|>commentary to=functions.count <|constrain|>application/json",
    ],
)
def test_a_call_is_recovered_from_a_header_that_is_damaged_too(header):
    turn = read(header + '{"a":1}<|call|>', SPEC)
    assert fields(turn)["tool_calls"] == [{"name": "count", "arguments": '{"a":1}'}]
    assert kinds(turn) == ["missing_message_marker"]


@pytest.mark.parametrize(
    "stray",
    [
        "<|end|> to=functions.count {}" + NEXT,
        "<|end|>to=functions.count{}<|start|>assistant",
        "<|end|> to=functions.count {}",
        "<|end|> to=functions.count",
        "<|end|> to=functions.count would do",
        "<|end|> to=python print(9)" + NEXT,
        "<|end|>analysis to=functions.count {}" + NEXT,
        "<|end|> to=functions.count {}<|channel|>analysis<|message|>No." + NEXT,
        NEXT + " to=functions.count json {}" + NEXT,
        NEXT + "<|channel|> to=functions.count {}" + NEXT,
        NEXT + "<|channel|>analysis to=functions.count would do" + NEXT,
        "<|start|>assistant to=functions.count {}" + NEXT,
    ],
)
def test_an_address_in_passing_is_no_call(stray):
    turn = read(THOUGHT + stray + ANSWER, SPEC)
    assert (turn.content, turn.tool_calls) == ("Nine jars.", [])
    assert any("to=" in fault.text for fault in turn.faults)


@pytest.mark.parametrize(
    "call",
    [
        " to=functions.count {}<|call|>",
        " to=functions.count {}",
        "<|channel|>commentary to=functions.count {}<|return|>",
        "<|channel|>final to=functions.count<|message|>{}<|return|>",
    ],
)
def test_an_address_that_ends_the_turn_is_a_call(call):
    turn = read(THOUGHT + NEXT + call, SPEC, "stop")
    assert fields(turn)["tool_calls"] == [{"name": "count", "arguments": "{}"}]


@pytest.mark.parametrize("name", ["Current Search", "count code", "a  b\u3000c", "count "])
@pytest.mark.parametrize("content_type", ["", " json", "<|constrain|>json", " <|constrain|>json"])
@pytest.mark.parametrize("header", ["<|channel|>commentary to={}", " to={}<|channel|>analysis"])
def test_an_offered_name_may_hold_spaces(name, content_type, header):
    spec = offering("count", "Current", name)
    tokens = encode(header.format(f"functions.{name}") + content_type + "<|message|>{}<|call|>")
    turn = parse(tokens, spec, strict=True)
    assert fields(turn)["tool_calls"] == [{"name": name, "arguments": "{}"}]
    for length in range(len(tokens)):
        assert kinds(parse(tokens[:length], spec)) == ["truncated"]


def test_a_content_type_is_not_taken_for_arguments():
    turn = read(" to=functions.count<|channel|>commentary json" + NEXT + ANSWER, SPEC)
    assert (turn.content, turn.tool_calls, kinds(turn)) == ("Nine jars.", [], ["bad_header"])


def test_a_role_in_capitals_is_still_the_assistant():
    turn = read(
        THOUGHT + "<|end|><|start|>Assistant<|channel|>commentary<|message|>Nine.<|return|>"
    )
    assert (turn.content, kinds(turn)) == ("Nine.", ["bad_header"])


def test_a_preamble_is_recovered_from_its_header():
    turn = read("<|channel|>commentary One moment." + NEXT + call_to("functions.count"), SPEC)
    assert (turn.content, len(turn.tool_calls)) == ("One moment.", 1)


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("functions.count_jarscommentary", "count_jars"),
        ("functions.count_jars<|channel|>analysis code", "count_jars"),
        ("functions.count_jars?", "count_jars"),
        ("functions.functions.count_jars", "count_jars"),
        ("functions/count_jars", "count_jars"),
        (" functions.count_jars  json", "count_jars"),
        ("to=functions.count", "count"),
        ("count<|constrain|>yaml", "count"),
        ("functions.countassistant<|channel|>commentary", "count"),
        ("pythoncode", "python"),
        ("browser.search json json", "browser.search"),
    ],
)
def test_noise_around_an_offered_name_is_dropped(address, name):
    turn = read(call_to(address), SPEC)
    assert fields(turn)["tool_calls"] == [{"name": name, "arguments": "{}"}]
    assert kinds(turn) == ["bad_header"]


@pytest.mark.parametrize("spec", [SPEC, None])
def test_a_name_never_holds_markup_that_is_only_spelled(spec):
    tokens = encode("<|channel|>commentary") + encode_text(" to=functions.count<|channel|>final")
    turn = read(tokens + encode("<|message|>{}<|call|>"), spec)
    assert [call.name for call in turn.tool_calls] == ["count"]


@pytest.mark.parametrize(
    ("spec", "address", "delivered", "faults"),
    [
        (None, "functions.anything", True, []),
        (None, "browser.open", True, []),
        (None, "functions.", False, ["unclear_recipient", "no_answer"]),
        (None, "functions." + "x" * 600, False, ["unclear_recipient", "no_answer"]),
        (SPEC, "functions.count_jar", True, ["unknown_function"]),
        (SPEC, "functions.count_jars_json", True, ["unknown_function"]),
        (SPEC, "container.exec", False, ["unoffered_tool", "no_answer"]),
        (SPEC, "count_lids", False, ["unoffered_tool", "no_answer"]),
        (offering(builtins=["python"]), "functions.count", False, ["unoffered_tool", "no_answer"]),
        (offering(builtins=["functions"]), "functions.anything", True, []),
        (offering(builtins=["user:docs"]), "user:docs.search", True, []),
        (
            offering("count", tool_choice="none"),
            "functions.count",
            False,
            ["tool_choice_ignored", "no_answer"],
        ),
        (
            offering("a", "b", tool_choice={"type": "function", "name": "a"}),
            "functions.b",
            True,
            ["tool_choice_ignored"],
        ),
    ],
)
def test_which_calls_are_delivered(spec, address, delivered, faults):
    turn = read(call_to(address), spec)
    assert [call.recipient for call in turn.tool_calls] == [address] * delivered
    assert kinds(turn) == faults
    assert turn.content is None


def test_two_recipients_are_not_chosen_between():
    turn = read(" to=functions.count" + call_to("functions.count_jars", '{"a":1}'), SPEC)
    assert turn.tool_calls == []
    assert turn.faults[1].text.endswith('{"a":1}')


@pytest.mark.parametrize("finish_reason", [None, "stop"])
def test_arguments_with_no_recipient_are_not_content(finish_reason):
    turn = read('<|channel|>commentary json<|message|>{"a":1}', SPEC, finish_reason)
    assert turn.messages == []
    assert "unclear_recipient" in kinds(turn)


def test_an_answer_breaks_a_required_choice():
    turn = read(ANSWER, offering("count", tool_choice="required"))
    assert (turn.content, kinds(turn), turn.usable) == (
        "Nine jars.",
        ["tool_choice_ignored"],
        False,
    )


@pytest.mark.parametrize(
    ("arguments", "valid"),
    [
        ("{} \n", True),
        ('{"n":' + "9" * 5000 + "}", True),
        ('{"n":1e999}', True),
        ('{"a":' * 200 + "0" + "}" * 200, True),
        ('{"a":' * 5000, False),
        ('{"n":NaN}', False),
        ('{"n":-Infinity}', False),
        ("{}{}", False),
        ("[]", False),
        ("", False),
    ],
    ids=lambda value: str(value)[:16],
)
@pytest.mark.parametrize("address", ["functions.count", "browser.search"])
def test_arguments_are_one_json_object(address, arguments, valid):
    turn = read(call_to(address, arguments), SPEC)
    assert turn.tool_calls[0].arguments == arguments
    assert set(kinds(turn)) - {"loop"} == (set() if valid else {"invalid_arguments"})


@pytest.mark.parametrize(("count", "faults"), [(MAX_ASIDES, []), (40, ["too_many_asides"])])
def test_asides_are_counted(count, faults):
    turn = read((THOUGHT + NEXT) * count + ANSWER, TurnSpec())
    assert (len(turn.messages), kinds(turn)) == (count + 1, faults)


def test_a_body_that_closes_inside_a_character():
    jar = encode_text("🫙")
    turn = read([*encode("<|channel|>final<|message|>A"), jar[0], *encode("<|return|>")])
    assert (turn.content, kinds(turn)) == ("A\ufffd", ["invalid_utf8"])


def test_a_line_break_after_a_name_does_not_shorten_it():
    output = "<|channel|>commentary to=geojson\ncommentary<|message|>{}<|call|>"
    assert [call.name for call in read(output, offering("geo", "geojson")).tool_calls] == [
        "geojson"
    ]
