"""What is past a server's limits on cost is still enforced for a caller that is not lenient."""

import json

import pytest

from harmony_guard.constraints import unenforced
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from tests.constraints.costly import chain
from tests.constraints.helpers import accepts, compile_schema, compile_text, follows

LINES = "some\nwords\n" * 30


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"\S{11}\S", "maxLength": 342}, LINES + "a" * 12, LINES + "a" * 13),
        ({"pattern": ".{14}.", "maxLength": 345}, LINES + "a" * 15, LINES + "a" * 14),
        ({"pattern": "^a+.{1,20000}$"}, "a" + "some words" * 2000, "a" + "b" * 20_001),
        ({"prefixItems": [{"multipleOf": n} for n in range(2, 200)]}, [4, 9], [4, 8]),
    ],
    ids=["run", "any", "count", "steps"],
)
def test_a_server_reports_what_a_plain_guard_enforces(schema, good, bad):
    assert unenforced(Constraint(ConstraintKind.JSON_SCHEMA, json.dumps(schema)), "it")
    compiled = compile_schema(schema)
    check = follows if len(good) < 1000 else accepts
    assert check(compiled, json.dumps(good)) and not accepts(compiled, json.dumps(bad))


def test_objects_may_refer_to_one_another_260_deep():
    compiled = compile_text(*chain(260, lambda ref, _: {"properties": {"a": ref}}))
    assert accepts(compiled, '{"a":' * 260 + "1" + "}" * 260)
    assert not accepts(compiled, '{"a":' * 260 + "{}" + "}" * 260)


@pytest.mark.parametrize(
    ("kind", "source"),
    [("regex", "(?:" * 100 + "a" + ")" * 100), ("grammar", f'root ::= {"(" * 900}"a"{")" * 900}')],
    ids=["regex", "grammar"],
)
def test_parentheses_that_only_group_may_nest_deeply(kind, source):
    assert accepts(compile_text(kind, source), "a")
