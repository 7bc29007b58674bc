import json
import math
import random
from decimal import Decimal
from fractions import Fraction

import pytest
from jsonschema import Draft202012Validator

from harmony_guard.protocol.errors import SpecError
from tests.constraints.helpers import accepts, assert_valid, compile_schema, walk
from tests.constraints.random_schemas import ROUNDS

EDGES = [0, 1, 9, 10, 99, 100, 1234, 0.1, 0.5, 0.999, 1.05, 1e-7, 5e-324, 1e23, 2**53 + 1, 1e300]


def neighbours(bound):
    yield from (math.floor(bound) + step for step in range(-8, 9))
    yield from (float(bound), math.nextafter(bound, math.inf), math.nextafter(bound, -math.inf))
    yield from (bound * factor for factor in (-1, 0.1, 0.5, 1.01, 10))


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_bounds_and_multiples_agree_with_the_validator(seed):
    rng = random.Random(seed)
    for _ in range(60):
        pool = [*EDGES, rng.randrange(10**6), round(rng.uniform(0, 300), 3)]
        bounds = sorted(rng.choice(pool) * rng.choice([1, -1]) for _ in range(2))
        schema = {"type": rng.choice(["number", "integer"])}
        for side, bound in zip(["Minimum", "Maximum"], bounds, strict=True):
            if keyword := rng.choice([side.lower(), f"exclusive{side}", None]):
                schema[keyword] = bound
        if step := rng.choice([None, None, None, 1, 7, 10, 0.25]):
            schema["multipleOf"] = step
        judge = Draft202012Validator(schema)
        try:
            compiled = compile_schema(schema)
        except SpecError:
            compiled = None

        for number in (number for bound in bounds for number in neighbours(bound)):
            accepted = compiled is not None and accepts(compiled, json.dumps(number))
            assert judge.is_valid(number) or not accepted, (schema, number)
            spelled_as_asked = isinstance(number, int) or (schema["type"], step) == ("number", None)
            if spelled_as_asked and abs(number) < 10**12:
                assert accepted == judge.is_valid(number), (schema, number)
        if compiled and (text := walk(compiled, rng.random(), wander=8)):
            assert_valid(text, schema)


def test_a_numeral_that_rounds_onto_an_exclusive_bound_is_not_accepted():
    compiled = compile_schema({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1})
    assert accepts(compiled, "0.9999999999999999")
    assert not accepts(compiled, "0.99999999999999999")
    assert not accepts(compiled, "1e-400")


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


def test_a_prime_step_of_about_a_thousand_is_enforced():
    compiled, rng = compile_schema({"type": "integer", "multipleOf": 1009}), random.Random(0)
    for number in (1009 * rng.randrange(-(10**n), 10**n) for n in (1, 6, 12)):
        assert accepts(compiled, str(number)) and not accepts(compiled, str(number + 1))


def test_a_multiple_is_still_one_when_it_is_read_as_a_double():
    compiled, text = compile_schema({"multipleOf": 0.03}), "900719925474098.01"
    assert Fraction(text) % Fraction("0.03") == 0 != Fraction(repr(float(text))) % Fraction("0.03")
    assert not accepts(compiled, text)
    assert accepts(compiled, "9999999999999.99")
