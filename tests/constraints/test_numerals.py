import json
import math
import random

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


@pytest.mark.parametrize("bound", [{"minimum": 10**400}, {"maximum": -1.797e308}])
@pytest.mark.parametrize("step", [{}, {"multipleOf": 2}])
def test_a_bound_past_the_largest_number_leaves_no_value(bound, step):
    with pytest.raises(SpecError, match="no value satisfies"):
        compile_schema({"type": "number", **bound, **step})
