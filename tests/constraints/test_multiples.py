import json
import random
from decimal import Decimal
from fractions import Fraction

import pytest
from llguidance import LLMatcher

from harmony_guard.constraints import guidance
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import encode_text, ordinary_tokens
from tests.constraints.helpers import (
    accepts,
    assert_valid,
    compile_schema,
    follows,
    llguidance_accepts,
    walk,
)
from tests.constraints.random_schemas import ROUNDS


def integer(step, **keywords):
    return {"type": "integer", "multipleOf": step, **keywords}


def test_a_token_that_holds_a_digit_is_only_digits():
    found = {text for text in ordinary_tokens() if set(text) & set(b"0123456789")}
    assert found == {b"%0*d" % (n, value) for n in (1, 2, 3) for value in range(10**n)}


@pytest.mark.parametrize(
    "step", ["0.01", "0.1", "0.05", "0.375", "1.5", "1e-8", "1", "60", "4096", "65536", "86400"]
)
def test_multiples_are_exact_in_decimal(step):
    rng, unit = random.Random(step), Decimal(step)
    low, high = sorted(half * unit / 2 for half in rng.sample(range(-999, 999, 3), 2))
    for bounds in {}, {"exclusiveMinimum": float(low), "maximum": float(high)}:
        compiled = compile_schema({"type": "number", "multipleOf": float(step), **bounds})

        def is_valid(text, bounds=bounds):
            return Fraction(text) % Fraction(step) == 0 and (
                not bounds or low < Decimal(text) <= high
            )

        counts = [rng.randrange(-(10**n), 10**n) for n in (1, 2, 3, 6, 10) for _ in range(6)]
        for number in low, high, *(count * unit for count in counts):
            for near in number, number + unit / 2, number + unit / 10, number - 1:
                for text in f"{near.normalize() + 0:f}", f"{near + 0:.12f}":
                    assert accepts(compiled, text) == is_valid(text), (bounds, text)
        assert all(is_valid(walk(compiled, seed, wander=8).strip()) for seed in range(3))


@pytest.mark.parametrize("step", [1009, 3001, 1048576, 2**31 - 1, 10**15 + 37])
def test_a_step_may_be_large(step):
    compiled, rng = compile_schema(integer(step)), random.Random(0)
    for count in 0, 1, -1, (2**53 - 1) // step, -rng.randrange(2**53 // step):
        assert follows(compiled, str(step * count)) and not follows(compiled, str(step * count + 1))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_mask_allows_exactly_the_digits_that_lead_to_a_multiple(seed):
    rng, row = random.Random(seed), rows.blank()
    for _ in range(20):
        step, low = rng.randrange(1, 10 ** rng.randint(1, 6)), rng.randrange(-(10**6), 10**6)
        high = low + step * rng.randrange(1, 300)
        texts = [str(n) for n in range(-(-low // step) * step, high + 1, step)]
        matcher, text = compile_schema(integer(step, minimum=low, maximum=high)).matcher(), ""
        for token in encode_text(rng.choice(texts)):
            matcher.fill(row)
            pieces = (ordinary_tokens()[each].decode() for each in rows.tokens_in(row))
            rests = [each.removeprefix(text) for each in texts if each.startswith(text)]
            wanted = {rest[:n] for rest in rests for n in (1, 2, 3) if rest[:n].isdigit()}
            assert set(filter(str.isdigit, pieces)) == wanted, (step, low, high, text)
            assert matcher.complete == (text in texts) and matcher.accept(token)
            text += ordinary_tokens()[token].decode()


def test_multiples_and_other_numbers_keep_their_cases_apart():
    cases = [integer(3001), integer(7), {"minimum": -70.5, "maximum": 99}, {"const": -6002}]
    schema = {
        "type": "array",
        "minItems": 2,
        "anyOf": [
            {"prefixItems": [{"type": "number", **case}, {"const": name}], "items": False}
            for case, name in zip(cases, "abcd", strict=True)
        ],
    }
    compiled = compile_schema(schema)
    wanted = {"0": "abc", "-6002": "ad", "-21007": "ab", "-70": "bc", "7e-1": "c", "100": ""}
    for number, names in wanted.items():
        assert "".join(n for n in "abcd" if follows(compiled, f'[{number},"{n}"]')) == names
    for seed in range(20):
        assert_valid(walk(compiled, seed, wander=8), schema)


def test_multiples_go_with_sets_and_long_strings():
    unique = {"items": {"type": "integer"}, "uniqueItems": True}
    compiled = compile_schema({"prefixItems": [{"maxLength": 300}, integer(3001), unique]})
    assert follows(compiled, json.dumps(["1-" * 150, -3001, [-1, 0, 3001]], separators=",:"))
    for value in ["1-" * 151], ["", 3002], ["", 0, [3001, 3001]]:
        assert not follows(compiled, json.dumps(value))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_multiple_can_follow_any_string(seed):
    rng, compiled = random.Random(seed), compile_schema({"items": {"multipleOf": 7}})
    for _ in range(100):
        text = "".join(rng.choices('"\\-7, ', k=rng.randrange(6)))
        number = rng.randrange(-14, 15)
        assert accepts(compiled, json.dumps([text, number])) == (number % 7 == 0)


def test_digits_in_a_string_cost_no_masks(monkeypatch):
    schema = {"prefixItems": [{"pattern": "^[^<>]{1,150}x?$"}, integer(7)]}
    matcher, masks = compile_schema(schema).matcher(), []
    monkeypatch.setattr(guidance._Matcher, "_mask", lambda _, row: masks.append(row))
    assert all(map(matcher.accept, encode_text('["on 2024-01-02, \\" -5'))) and not masks


@pytest.mark.parametrize("text", ["\x02\U00010000", "\x03\U00010000\x045", "-\x02"])
def test_the_model_cannot_write_a_probe_or_a_tag(text):
    assert not follows(compile_schema(integer(7)), text)


@pytest.mark.parametrize("text", ["-3000", "1e6", "1000.0"])
def test_llguidance_by_itself_loses_multiples_that_we_take(text):
    """If this fails, the library may be able to replace our check."""
    theirs = LLMatcher.grammar_from_json_schema(integer(1000))
    assert accepts(compile_schema(integer(1000)), text) and llguidance_accepts(theirs, "3000")
    assert not llguidance_accepts(theirs, text)


def test_a_binary_fraction_has_twelve_whole_digits():
    assert follows(compile_schema({"multipleOf": 1 / 256}), "999999999999.00390625")


def test_a_multiple_is_still_one_when_it_is_read_as_a_double():
    compiled, text = compile_schema({"multipleOf": 0.03}), "900719925474098.01"
    assert Fraction(text) % Fraction("0.03") == 0 != Fraction(repr(float(text))) % Fraction("0.03")
    assert not accepts(compiled, text)
    assert accepts(compiled, "9999999999999.99")
