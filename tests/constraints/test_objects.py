import itertools
import json
import random

import pytest
from jsonschema import Draft202012Validator

from harmony_guard.constraints.limits import MAX_COUNTED_MEMBERS, RULE_BITS
from harmony_guard.protocol.errors import SpecError
from tests.constraints.helpers import accepts, assert_valid, compile_schema, walk
from tests.constraints.random_schemas import ROUNDS

ORDERS = [keys for n in range(5) for keys in itertools.permutations("abcxy", n)]


def text_of(keys):
    return "{" + ",".join(f'"{key}":0' for key in keys) + "}"


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_an_object_is_accepted_in_every_order_exactly_if_it_is_valid(seed):
    rng, taken = random.Random(seed), 0
    for _ in range(40):
        impossible = [False, {"type": "array", "minItems": 1, "items": False}]
        schema = {
            "type": "object",
            "properties": {n: rng.choice([{}] * 8 + impossible) for n in "abc"},
            "required": rng.sample("abc", rng.choice([0, 0, 1, 1, 2, 3])),
            "additionalProperties": rng.choice([True, True, *impossible]),
        }
        for keyword in "minProperties", "maxProperties":
            if rng.random() < 0.4:
                schema[keyword] = rng.randrange(5)
        judge = Draft202012Validator(schema)
        valid = [keys for keys in ORDERS if judge.is_valid(dict.fromkeys(keys, 0))]
        try:
            compiled = compile_schema(schema)
        except SpecError as refusal:
            assert not valid or "minProperties" in str(refusal), schema
            continue
        taken += 1
        for keys in rng.sample(ORDERS, 40) + ORDERS[:26] + valid[-10:]:
            assert accepts(compiled, text_of(keys)) == (keys in valid), (schema, keys)
        for keys in valid[-5:]:
            for again in set(keys) & set("abc"):
                assert not accepts(compiled, text_of([*keys, again])), (schema, keys)
        if text := walk(compiled, rng.random(), schema=schema, wander=15, limit=100):
            assert_valid(text, schema)
    assert taken > 15


@pytest.mark.parametrize("count", [RULE_BITS, RULE_BITS + 1])
def test_the_order_is_fixed_above_the_stated_size(count):
    names = [f"p{index}" for index in range(count)]
    compiled = compile_schema({"properties": dict.fromkeys(names, True), "required": names})
    assert accepts(compiled, json.dumps(dict.fromkeys(names)))
    assert accepts(compiled, json.dumps(dict.fromkeys(names[::-1]))) == (count == RULE_BITS)
    assert not accepts(compiled, json.dumps(dict.fromkeys(names[:-1])))


def test_optional_names_never_fix_the_order():
    names = [f"p{index}" for index in range(2 * RULE_BITS)]
    properties = {name: {"type": "integer"} for name in names}
    schema = {"properties": properties, "required": names[::4], "additionalProperties": False}
    compiled = compile_schema(schema)
    assert accepts(compiled, text_of(names[::-1])) and accepts(compiled, text_of(names[::4]))
    assert not accepts(compiled, text_of(names[1:]))
    assert not accepts(compiled, text_of([*names, "x"]))
    assert not accepts(compiled, json.dumps(dict.fromkeys(names, 0) | {"p1": None}))


@pytest.mark.parametrize("room", [MAX_COUNTED_MEMBERS, MAX_COUNTED_MEMBERS + 1, 600])
def test_a_large_maximum_is_exact(room):
    schema = {"properties": {"a": {}}, "required": ["b"], "maxProperties": room + 1}
    compiled, others = compile_schema(schema), [f"x{index}" for index in range(room - 1)]
    assert accepts(compiled, text_of(["y", "b", "a", *others[1:]]))
    assert not accepts(compiled, text_of(["y", "b", "a", *others]))
    assert not accepts(compiled, text_of(["a", *others]))


def test_other_names_that_can_have_no_value_leave_the_declared_ones():
    impossible = {"type": "array", "minItems": 1, "items": False}
    schema = {"properties": {"a": {}, "b": {}}, "additionalProperties": impossible}
    counts = {}, {"minProperties": 1}, {"maxProperties": 2}
    for required, count in itertools.product([[], ["a"]], counts):
        compiled = compile_schema({**schema, **count, "required": required})
        assert accepts(compiled, text_of("ba")) and not accepts(compiled, text_of("ax"))
