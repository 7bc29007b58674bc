"""Grammars, against xgrammar's own matcher, which is what stock vLLM runs."""

import random

import pytest
import xgrammar as xgr
from llguidance import grammar_from

from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import ordinary_tokens
from tests.constraints.helpers import accepts, compile_text, finished_walks, llguidance_accepts
from tests.constraints.random_schemas import ROUNDS, token

GRAMMARS = {
    "regular": 'root ::= "SELECT " name ("," name){0,2}\nname ::= [a-c]+',
    "sums": 'root ::= root "+" root | "(" root ")" | [0-9]+',
    "a greedy lexer would stick": 'root ::= [a-c]+ tail\ntail ::= "a" | "b(" tail ")"',
    "a greedy lexer would take all": 'start: NAME "b" | "(" start ")"\nNAME: /[a-c]+/',
    "a keyword starts a name": 'root ::= "ab" "c" | "abd" | "(" root ")" "é"?',
    "strings": 'root ::= "[" root* "]" | "\\"" ([^"\\\\] | "\\\\" ["n])* "\\""',
    "lark": 'start: item ("," item)*\nitem: INT | "(" start ")"\n%import common.INT\n%ignore " "',
    "lark in any case": 'start: /[^a]b+/i "c"i /./s',
}
ALPHABET = 'abcdABC01+()[],"\\n é\n'


def compare(source, alphabet, rng, walks):
    compiled = compile_text("grammar", source)
    grammar = xgr.Grammar.from_ebnf(source) if "::=" in source else xgr.Grammar.from_lark(source)
    oracle = xgr.GrammarCompiler(xgr.TokenizerInfo([*alphabet])).compile_grammar(grammar)
    for _ in range(walks):
        ours, text = compiled.matcher(), ""
        theirs = xgr.GrammarMatcher(oracle, terminate_without_stop_token=True)
        for _ in range(12):
            assert ours.complete == theirs.is_completed(), (source, text)
            for character in rng.sample(alphabet, len(alphabet)):
                taken = ours.accept(token(character))
                assert taken == theirs.accept_string(character), (source, text, character)
                if taken:
                    text += character
                    break


@pytest.mark.parametrize("name", GRAMMARS)
def test_a_grammar_means_what_it_does_in_xgrammar(name):
    compare(GRAMMARS[name], ALPHABET, random.Random(0), walks=40)
    assert finished_walks(compile_text("grammar", GRAMMARS[name]), range(3), wander=6, limit=60)


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_grammars_mean_what_they_do_in_xgrammar(seed):
    rng = random.Random(seed)
    words = ['"a"', '"ab"', '"bc"', '"c"', "[ab]+", "[bc]*", '"a"{2,3}', '"abc"?']

    def rule():
        """Its first option holds no rule, so none is endless: xgrammar would enter those."""
        anything = [*words, *["root", "x", "y"] * 2]
        options = [rng.choices(pool, k=rng.randint(1, 3)) for pool in (words, anything, anything)]
        return " | ".join(map(" ".join, options[: rng.randint(1, 3)]))

    for _ in range(40):
        compare("\n".join(f"{name} ::= {rule()}" for name in ("root", "x", "y")), "abc", rng, 8)


@pytest.mark.parametrize(
    ("syntax", "source"),
    [
        ("lark", 'start: NAME "s"\nNAME: /[a-z]+/'),
        ("gbnf", 'root ::= x "s" | "(" root\nx ::= [a-z]+'),
    ],
)
def test_llguidance_by_itself_loses_text_that_we_take(syntax, source):
    """If this fails, the library may be able to replace our translation."""
    assert accepts(compile_text("grammar", source), "as")
    assert not llguidance_accepts(grammar_from(syntax, source), "as")


def test_an_endless_rule_cannot_be_entered():
    matcher = compile_text("grammar", 'root ::= "a" | "b" x\nx ::= "(" x ")"').matcher()
    assert not matcher.accept(token("b"))


def test_a_spelled_marker_is_ordinary_text():
    compiled, row = compile_text("grammar", 'root ::= "<|end|>"'), rows.blank()
    assert accepts(compiled, "<|end|>")
    compiled.matcher().fill(row)
    assert max(rows.tokens_in(row)) < len(ordinary_tokens())
