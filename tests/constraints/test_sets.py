import json
import random

import pytest

from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import encode_text, ordinary_tokens
from tests.constraints import random_schemas
from tests.constraints.helpers import accepts, assert_valid, compile_schema, spellings
from tests.constraints.random_schemas import ROUNDS

SET = {"type": "array", "items": {"type": ["string", "integer"]}, "uniqueItems": True}
LIST = {"type": "array"}
ITEMS = ["", ".", ",", '"', "\\", "]", "a", "ab", "é", "1", 0, 1, 10, -1]


def test_an_array_is_accepted_exactly_if_its_items_differ():
    compiled, rng = compile_schema(SET), random.Random(0)
    for _ in range(300):
        items = rng.choices(ITEMS, k=rng.randrange(6))
        for text in spellings(items):
            assert accepts(compiled, text) == (len(set(items)) == len(items)), text


@pytest.mark.parametrize(
    "text",
    [r'["é","\u00E9"]', r'["a","\u0061"]', "[0,-0]", "[1,1.0]", "[1e2,100]", "[100,1e2]", "[1\0"],
)
def test_no_spelling_hides_a_duplicate(text):
    assert not accepts(compile_schema(SET), text)


def test_a_rollback_brings_back_the_items_of_its_set():
    compiled = compile_schema({"items": SET})
    text = '[["a","b"],["c","d"]]'
    for kept, unused, used in ('[["a",', '"b"]', '"a"]'), ('[["a","b"],["c",', '"d","a"]', '"c"]'):
        for more, verdict in (unused, True), (used, False):
            matcher = compiled.matcher()
            assert all(map(matcher.accept, map(random_schemas.token, text[: len(kept) + 4])))
            matcher.rollback(4)
            assert all(map(matcher.accept, map(random_schemas.token, more))) == verdict


def test_long_items_are_counted_and_compared():
    compiled = compile_schema({"items": {"type": "string", "minLength": 300}, "uniqueItems": True})
    assert accepts(compiled, json.dumps(["a" * 300, "a" * 301]))
    assert not accepts(compiled, json.dumps(["a" * 300, "a" * 300]))
    assert not accepts(compiled, json.dumps(["a" * 300, "b" * 299]))


def test_only_sets_are_held_to_it_and_each_on_its_own():
    compiled = compile_schema({"prefixItems": [SET, SET, LIST, {"const": "a"}]})
    assert accepts(compiled, '[["a",1],["a",1],["a","a",1,1],"a"]')


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_a_model_that_keeps_repeating_itself_is_steered_round(seed):
    """It has only a few characters, so nearly every item that it begins is one that it has."""
    rng, row, tokens = random.Random(seed), rows.blank(), ordinary_tokens()
    pool = rows.of(
        i for i, text in enumerate(tokens) if len(text) < 5 and not text.strip(b'[",.01 ')
    )
    (closer,), (quote,) = encode_text("]"), encode_text('"')
    matcher, text = compile_schema(SET).matcher(), b""
    while not matcher.complete:
        matcher.fill(row)
        refused = rows.tokens_in(pool & ~row)
        assert not any(map(matcher.accept, rng.sample(refused, 20)))
        allowed = rows.tokens_in(pool & row)
        quoted = [token for token in allowed if tokens[token].strip(b" .01")]
        token = rng.choice(quoted if quoted and rng.random() < 0.7 else allowed)
        if len(text) > 400:
            ending = quote if text.count(b'"') % 2 else closer
            token = ending if rows.allows(row, ending) else token
        assert matcher.accept(token)
        text += tokens[token]
    assert len(assert_valid(text.decode(), SET)) > 10
