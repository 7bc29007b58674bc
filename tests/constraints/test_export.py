import json
import random

import pytest
import xgrammar as xgr

from harmony_guard.constraints import export_schema
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from tests.constraints import random_schemas
from tests.constraints.helpers import assert_valid
from tests.data import load

ALPHABET = [*map(chr, range(32, 127)), "é", "\n"]


def export(schema, kind=ConstraintKind.JSON_SCHEMA):
    return export_schema(Constraint(kind, json.dumps(schema)))


def texts_under_xgrammar(schema, rng):
    """Finished random walks. They keep clear of `\\u` and exponents, which exports let through."""
    compiler = xgr.GrammarCompiler(xgr.TokenizerInfo(ALPHABET), max_threads=1)
    compiled = compiler.compile_json_schema(json.dumps(schema), max_whitespace_cnt=1)
    for _ in range(6):
        matcher, text = xgr.GrammarMatcher(compiled, terminate_without_stop_token=True), ""
        while len(text) < 400:
            order = [*rng.sample('"]},-.0159ab', 6), *rng.sample(ALPHABET, len(ALPHABET))]
            order.sort(key=lambda character: character in "\\eE")
            character = next(filter(matcher.accept_string, order), "")
            text += character
            if matcher.is_completed() and (not character or rng.random() < 0.3):
                yield text
                break
            assert character, f"dead end after {text!r} in {schema}"


@pytest.mark.parametrize("seed", range(random_schemas.ROUNDS))
def test_xgrammar_yields_only_valid_instances_of_an_exported_schema(seed):
    rng, checked = random.Random(seed), 0
    for _ in range(80):
        schema = random_schemas.document(rng)
        if (exported := export(schema)) is not None:
            for text in texts_under_xgrammar(exported, rng):
                assert_valid(text, schema)
                checked += 1
    assert checked > 30


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_xgrammar_keeps_to_exported_bounds(kind):
    rng, compiler = random.Random(0), xgr.GrammarCompiler(xgr.TokenizerInfo(ALPHABET))
    for _ in range(25 * random_schemas.ROUNDS):
        low, high = sorted(rng.randint(-(10**n), 10**n) for n in rng.choices([0, 1, 2, 4, 15], k=2))
        bounds = rng.sample([("minimum", low), ("maximum", high)], rng.randint(1, 2))
        schema = {"type": kind, **dict(bounds)}
        compiled = compiler.compile_json_schema(json.dumps(export(schema)))
        for whole in (edge + step for edge in (low, high) for step in (-10, -1, 0, 1, 10)):
            for text in (f"{whole}{tail}" for tail in ("", "0", ".5", ".000001", "e1", "e-1")):
                matcher = xgr.GrammarMatcher(compiled, terminate_without_stop_token=True)
                if matcher.accept_string(text) and matcher.is_completed():
                    assert_valid(text, schema)
                else:  # Other spellings may be left out, but no plain whole number.
                    limits = schema.get("minimum", whole), schema.get("maximum", whole)
                    assert text != str(whole) or not limits[0] <= whole <= limits[1], schema


def test_nearly_all_real_tools_are_exported():
    schemas = [record["parameters"] for record in load("tool_schemas")[::4]]
    exported = [export(schema, ConstraintKind.ARGUMENTS) for schema in schemas]
    assert exported.count(None) <= 0.02 * len(schemas)


def test_arguments_are_exported_as_an_object():
    assert export(True, ConstraintKind.ARGUMENTS) == {"type": "object", "additionalProperties": {}}


@pytest.mark.parametrize(
    "schema", [{"maxLength": 3}, {"pattern": "a"}, {"multipleOf": 2}, {"contains": {}}, False]
)
def test_what_xgrammar_gets_wrong_is_not_exported(schema):
    assert export(schema) is None
