import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from cachetools import LRUCache

from harmony_guard import constraints
from harmony_guard.constraints import guidance
from harmony_guard.constraints.limits import SERVER
from harmony_guard.protocol import rows
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, LOGITS_WIDTH, encode_text
from tests.constraints.helpers import accepts, compile_schema, compile_text, follows, pick
from tests.constraints.random_schemas import token

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "step": {"type": ["integer", "null"], "multipleOf": 7},
        "flags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
    },
    "required": ["name", "step", "flags"],
    "additionalProperties": False,
}
CONSTRAINTS = [
    ("arguments", json.dumps(SCHEMA)),
    ("json_schema", '{"type":"array","items":{"type":["string","integer"]},"uniqueItems":true}'),
    ("json_schema", '{"type":"array","items":{"anyOf":[{"multipleOf":0.7},{"maximum":5}]}}'),
    ("json_schema", '{"type":"string","minLength":200,"maxLength":400}'),
    ("regex", r"(yes|no)+ \d{2}é?"),
    ("choice", json.dumps(["yes", "yes, please", "😀"])),
    ("grammar", 'root ::= "(" root ")" | "[" root "]" | [a-c]+'),
]


def mask(matcher):
    row = rows.blank() - 1
    matcher.fill(row)
    return row


@pytest.mark.parametrize(("kind", "source"), CONSTRAINTS)
def test_a_matcher_is_the_same_as_a_fresh_one_fed_the_same_tokens(kind, source):
    """Whatever it was offered and refused, and however far it went and came back."""
    compiled, rng = compile_text(kind, source), random.Random(0)
    matcher, tokens = compiled.matcher(), []
    for _ in range(250):
        fresh = compiled.matcher()
        assert all(map(fresh.accept, tokens))
        row = mask(fresh)
        assert max(rows.tokens_in(row), default=0) < FIRST_SPECIAL
        assert matcher.complete == fresh.complete
        if rng.random() < 0.7:
            assert (mask(matcher) == row).all()

        stray = rng.choice([rng.randrange(300), rng.randrange(FIRST_SPECIAL, LOGITS_WIDTH), 200002])
        assert rows.allows(row, stray) or not matcher.accept(stray)
        chosen = pick(row, rng, hurry=rng.random() < 0.5)
        if chosen is None or rng.random() < 0.08:
            count = rng.randint(0, len(tokens))
            matcher.rollback(count)
            del tokens[len(tokens) - count :]
        else:
            assert matcher.accept(chosen)
            tokens.append(chosen)


@pytest.mark.parametrize(("kind", "source"), CONSTRAINTS)
def test_matchers_answer_alike_whenever_their_lexer_runs_out(monkeypatch, kind, source):
    constraint, rng = Constraint(ConstraintKind(kind), source), random.Random(0)
    roomy, tight = (constraints._compile(constraint, False, SERVER) for _ in range(2))
    ahead = [roomy.matcher() for _ in range(3)]
    monkeypatch.setattr(guidance, "_GROWTH", 2)
    tight.renew(2)
    pairs = [(each, tight.matcher()) for each in ahead]
    for step in range(60):
        one, other = rng.choice(pairs)
        assert one.complete == other.complete
        assert step % 7 or (mask(one) == mask(other)).all()
        chosen = pick(mask(one), rng, hurry=rng.random() < 0.5)
        assert chosen is None or (one.accept(chosen) and other.accept(chosen))
    assert tight.lexer().states > 2


def test_a_lexer_counts_in_the_cache_for_all_that_it_has_built(monkeypatch):
    monkeypatch.setattr(guidance, "_lexers", LRUCache(120 * 2**20, guidance._lexers.getsizeof))
    programs = [compile_text("regex", f"[a-z ]{{1,{3000 + extra}}}x?") for extra in range(6)]
    assert all(accepts(each, "information " * 250) for each in programs)
    assert 0 < len(guidance._lexers) < 6 and accepts(programs[0], "again")


def test_one_huge_lexer_does_not_empty_the_cache(monkeypatch):
    monkeypatch.setattr(guidance, "_lexers", LRUCache(30 * 2**20, guidance._lexers.getsizeof))
    small, huge = (compile_text("regex", f"[a-z ]{{1,{count}}}x?") for count in (150, 3000))
    assert accepts(small, "some") and accepts(huge, "information " * 250)
    assert small in guidance._lexers


def test_no_mask_survives_a_rollback():
    matcher = compile_text("grammar", 'root ::= "(" root ")" | "[" root "]" | "x"+').matcher()
    for opener, closer in "()", "[]":
        assert matcher.accept(token(opener)) and matcher.accept(token("x"))
        assert rows.allows(mask(matcher), token(closer))
        matcher.rollback(2)


def test_forced_text_may_be_tokenised_in_any_way():
    row = mask(compile_text("choice", '["hello"]').matcher())
    assert all(rows.allows(row, *encode_text(start)) for start in ("h", "he", "hell", "hello"))


def test_a_choice_is_literal_text():
    choices = ["a.b", 'say "{}"\n', "\\d\x00\x7f", "a", "é😀"]
    compiled = compile_text("choice", json.dumps(choices))
    assert all(accepts(compiled, choice) for choice in choices)
    assert not any(accepts(compiled, text) for text in ("axb", "a.", "aa", ""))


def test_an_ambiguous_grammar_fails_its_own_request_once_it_grows_too_slow():
    matcher = compile_text("grammar", 'root ::= root root root | "(" root ")" | "a"').matcher()
    with pytest.raises(RuntimeError, match="too complex"):
        for _ in range(2000):
            mask(matcher)
            matcher.accept(token("aaaaaaaa"))


def test_a_request_of_1024_tools_stays_cached_and_threads_share_it():
    def compiled(index):
        properties = {"name": {"type": "string"}, f"count{index}": {"type": "integer"}}
        return compile_schema({"type": "object", "properties": properties})

    with ThreadPoolExecutor(4) as pool:
        first = list(pool.map(compiled, range(1024)))
        assert all(pool.map(lambda each: accepts(each, '{"name": "a"}'), first[:4] * 20))
    assert all(compiled(index) is each for index, each in enumerate(first))


@pytest.fixture
def renewals(monkeypatch):
    """Lexers hold 3,000 states here. This lists each program that gets a new one."""
    renew, programs = guidance.Program.renew, []
    monkeypatch.setattr(guidance, "_LEXER_STATES", 3000)
    monkeypatch.setattr(guidance.Program, "renew", lambda *a: programs.append(a[0]) or renew(*a))
    return programs


def test_a_body_outlives_its_lexer(renewals):
    compiled = compile_text("regex", "[^!]{1,900}!")
    assert follows(compiled, "information " * 75 + "!")
    assert len(renewals) > 1
    assert not accepts(compiled, "information " * 75 + "s!")


def test_under_a_librarys_limits_the_lexer_grows_with_the_text(renewals):
    compiled = compile_schema({"pattern": "^b+.{1,15000}$"})
    assert follows(compiled, json.dumps("b" + "😀" * 400))
    assert len(renewals) > 2


def test_a_request_that_fails_leaves_the_others_their_constraint(renewals):
    compiled = compile_text("regex", "a[ a-z]{9000}|b[0-9]{3}")
    under_way = compiled.matcher()
    assert under_way.accept(token("b"))
    with pytest.raises(RuntimeError, match="too many states"):
        follows(compiled, "a" + " information" * 750)
    assert under_way.accept(token("123")) and under_way.complete
    assert accepts(compiled, "b456") and not accepts(compiled, "b45")


def test_a_body_that_is_only_checked_does_not_wear_out_its_lexer(monkeypatch):
    compiled, rng = compile_text("regex", "(a|b)*a(a|b){14}"), random.Random(0)
    monkeypatch.setattr(guidance, "_STATE_BYTES", 1)
    compiled.renew(guidance._LEXER_STATES)
    monkeypatch.delattr(guidance.Program, "renew")
    assert accepts(compiled, "".join(rng.choices("ab", k=40_000)) + "a" * 15)
