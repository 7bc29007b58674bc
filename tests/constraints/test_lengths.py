"""Long values: their bounds are exact, and whatever compiles runs to the end of an honest one."""

import json
import random

import pytest

from harmony_guard.constraints.lengths import LONGEST_TOKEN, mark
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import encode_text, ordinary_tokens
from tests.constraints.helpers import accepts, compile_schema, follows
from tests.constraints.random_schemas import ROUNDS, token

PIECES = ["word ", "é", "😀", "中文", '"', "\\", "\n", "\x01", " " * 130, "-" * 70, "\\u00", "x"]


def text_of(rng, length, pieces=PIECES):
    return "".join(rng.choices(pieces, k=length))[:length]


def string(**keywords):
    return {"type": "string", **keywords}


def test_no_token_is_longer_than_a_bound_looks_ahead():
    assert max(map(len, ordinary_tokens())) <= LONGEST_TOKEN


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_length_is_exact_wherever_it_falls_among_the_marks(seed):
    rng = random.Random(seed)
    for _ in range(12):
        least = rng.choice([0, 1, 64, 191, 192, 193, 256, rng.randrange(700)])
        most = least + rng.choice([0, 1, 127, 128, 192, rng.randrange(700)])
        extra = rng.choice([{}, {"pattern": r"[\s\S]?"}])
        compiled = compile_schema(string(minLength=least, maxLength=most, **extra))
        for length in max(least - 1, 0), least, most, most + 1:
            text = json.dumps(text_of(rng, length), ensure_ascii=rng.random() < 0.5)
            check = follows if rng.random() < 0.2 else accepts
            assert check(compiled, text) == (least <= length <= most), (least, most, text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            string(pattern="^#.{1,20000}$"),
            ["#a", "#" + "a" * 20_000],
            ["#", "aa", "#" + "a" * 20_001],
        ),
        (string(pattern="^(ab){150,}$"), ["ab" * 150], ["ab" * 149, "ab" * 150 + "a"]),
        (string(pattern="^(?!a{70})", maxLength=900), ["a" * 69 + "b"], ["a" * 70]),
        (string(maxLength=900, **{"not": {"const": "a" * 70}}), ["a" * 71], ["a" * 70]),
        (
            {
                "anyOf": [
                    string(maxLength=300, pattern="b"),
                    {"const": "a" * 400},
                    string(minLength=600),
                ]
            },
            ["b" * 300, "a" * 400, "a" * 600],
            ["b" * 301, "a" * 300, "a" * 599],
        ),
        (
            {"properties": {"k" * 70: string(maxLength=300)}},
            [{"k" * 70: "a" * 300, "k" * 200: "a" * 999}],
            [{"k" * 70: "a" * 301}],
        ),
    ],
)
def test_length_marks_change_nothing_else(schema, good, bad):
    compiled = compile_schema(schema)
    assert [accepts(compiled, json.dumps(value)) for value in good] == [True] * len(good)
    assert [accepts(compiled, json.dumps(value)) for value in bad] == [False] * len(bad)


@pytest.mark.parametrize(
    ("pattern", "count", "most"),
    [(r"\S{12}", 12, 40), (r"(\S{20,})", 20, 300), (".{20}", 20, 300), ("[a-f0-9]{64}", 64, 1000)],
)
def test_a_count_with_no_anchor_can_come_at_the_very_end(pattern, count, most):
    compiled = compile_schema(string(pattern=pattern, maxLength=most))
    start = text_of(random.Random(0), most - count - 1, ["some\n", "words\n", "é\n"]) + "\n"
    assert follows(compiled, json.dumps(start + "a" * count))
    assert not accepts(compiled, json.dumps(start + "a" * (count - 1)))
    assert not accepts(compiled, json.dumps(start + "a" * (count + 1)))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (string(pattern=".{1,100000}"), "a", ""),
        (string(pattern=r"^\S(.{0,9998}\S)?$"), "some words" * 1000, "some words" * 1000 + "!"),
        (string(pattern=r"^([a-z]{1,63}\.){1,255}[a-z]+$", maxLength=253), "a.b", "a..b"),
        (string(pattern="^a+.{1,20000}$", enum=["ab", "ba"]), "ab", "ba"),
    ],
    ids=["no anchor", "counted", "cut short", "listed"],
)
def test_a_pattern_may_hold_a_large_count(schema, good, bad):
    compiled = compile_schema(schema)
    assert accepts(compiled, json.dumps(good)) and not accepts(compiled, json.dumps(bad))


def test_many_bounded_urls_fit_the_budget():
    url = string(format="uri", minLength=1, maxLength=2083)
    compiled = compile_schema({"properties": {f"u{index}": url for index in range(40)}})
    assert accepts(compiled, '{"u39": "https://example.com"}')
    assert not accepts(compiled, '{"u39": "example"}')


def test_the_model_cannot_write_a_mark():
    compiled = compile_schema(string(minLength=320))
    assert not follows(compiled, f'"{mark(192)}{"a" * 128}"')


@pytest.mark.parametrize("needed", [1, 30])
def test_room_is_left_for_what_a_pattern_still_needs(needed):
    matcher = compile_schema(string(pattern=f"x{{{needed}}}", maxLength=1000)).matcher()
    row, length = rows.blank(), 0
    assert matcher.accept(token('"'))
    for run in 128, 16, 1:
        while matcher.accept(token(" " * run)):
            length += run
    assert length == 1000 - needed
    matcher.fill(row)
    assert not rows.allows(row, token(" "))
    assert all(map(matcher.accept, encode_text("x" * needed + '"'))) and matcher.complete


def test_a_million_characters_leave_the_rest_enforced():
    schema = {"prefixItems": [string(minLength=20_000, maxLength=10**6), {"enum": ["a"]}]}
    matcher = compile_schema(schema).matcher()
    tokens = [*encode_text('["'), *[token(" information")] * 83_333, *encode_text('1234", "')]
    assert all(map(matcher.accept, tokens))
    assert not matcher.accept(token("b")) and matcher.accept(token("a"))
    matcher.rollback(3)
    assert not matcher.accept(token("5"))


def honest(rng, kind):
    """A schema, and a long or large value of it."""
    size = rng.randrange(14_000, 18_000)
    bounds = rng.choice([{"maxLength": size}, {"minLength": size}, {"maxLength": 2**31 - 1}])
    step, count = rng.choice([7, 4096, 65536, 86400]), rng.randrange(10**6)
    words = [f"w{index}" for index in rng.sample(range(10**6), 600)]
    return [
        (string(**bounds), text_of(rng, size)),
        (string(pattern=rng.choice([r"\S", "^[^<]*$"]), **bounds), text_of(rng, size, ["a b "])),
        (string(pattern=f"^[a-z ]{{1,{size}}}$"), text_of(rng, size, ["some words "])),
        ({"type": "integer", "multipleOf": step, "minimum": step}, step * (count + 1)),
        ({"type": "number", "multipleOf": 0.01, "maximum": 10**4}, count / 100),
        ({"items": string(maxLength=500), "minItems": 599, "maxItems": 10**5}, words),
        ({"items": string(), "uniqueItems": True}, words[:100]),
        ({"required": words[:200:70], "maxProperties": 600}, dict.fromkeys(words)),
    ][kind]


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_whatever_compiles_runs_to_the_end_of_an_honest_value(seed):
    rng = random.Random(seed)
    parts = {f"p{kind}": honest(rng, kind) for kind in range(8)}
    schema = {"properties": {name: parts[name][0] for name in parts}, "required": list(parts)}
    value = {name: parts[name][1] for name in rng.sample(list(parts), len(parts))}
    text = json.dumps(value, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 2]))
    compiled = compile_schema(schema)
    assert accepts(compiled, text) and follows(compiled, text)
