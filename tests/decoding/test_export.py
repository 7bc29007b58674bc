"""The whole-turn grammars: the files, the command, and what they promise on a stock vocabulary."""

import json
from functools import cache
from pathlib import Path

import pytest
import xgrammar as xgr

from harmony_guard import TurnSpec
from harmony_guard.cli import main
from harmony_guard.decoding.export import Export
from tests import judge
from tests.judge import ids, plain
from tests.walks import WIDTH, walk

GRAMMARS = Path(__file__).parents[2] / "grammars"
CITY = {"type": "object", "properties": {"root": {"enum": ["Oslo"]}}, "required": ["root"]}
DAYS = {"type": "object", "properties": {"days": {"type": "integer"}}, "required": ["days"]}
TOOLS = [
    {"name": "loose"},
    {"name": "city", "parameters": CITY, "strict": True},
    {"name": "days", "parameters": DAYS, "strict": True},
    {"name": "text", "parameters": {"type": "string"}},
]
SPEC = TurnSpec(TOOLS, ["python", "browser"])


@cache
def stock(form):
    """SPEC's grammar on a vocabulary in which, as in a stock engine, a marker is its spelling."""
    vocabulary = [judge.raw([token]) for token in range(200019)]
    info = xgr.TokenizerInfo(vocabulary, vocab_size=WIDTH, stop_token_ids=[200002, 199999, 200012])
    compiler, export = xgr.GrammarCompiler(info), Export(SPEC)
    if form == "ebnf":
        return compiler.compile_grammar(export.ebnf())
    return compiler.compile_structural_tag(export.structural_tag())


class Stock:
    def __init__(self, form):
        matcher = self.matcher = xgr.GrammarMatcher(stock(form))
        self.accept, self.fill_mask = matcher.accept_token, matcher.fill_next_token_bitmask

    @property
    def finished(self):
        return self.matcher.is_terminated()


def call(name, arguments):
    return [*ids(f"<|channel|>commentary to=functions.{name}<|message|>"), *arguments, judge.CALL]


@pytest.mark.parametrize(
    ("form", "file"), [("ebnf", "turn.ebnf"), ("structural-tag", "turn.tag.json")]
)
def test_the_files_are_what_the_command_prints(capsys, form, file):
    assert main(["grammar", "--format", form, "--tools", str(GRAMMARS / "tools.json")]) == 0
    assert capsys.readouterr().out == (GRAMMARS / file).read_text(), "run `make grammars`"


@pytest.mark.parametrize("form", ["ebnf", "tag"])
@pytest.mark.parametrize(
    ("name", "arguments", "passes"),
    [
        ("loose", '{"b": [1, {"é": null}], "a": 2}\n', True),
        ("city", '{"root": "Oslo"}', True),
        ("days", '{\n  "days": 3\n}', True),
        ("city", '{"days": 3}', False),
        ("days", '{"days": "3"}', False),
        ("text", "hello", True),
        ("loose", "[]", False),
        ("other", "{}", False),
    ],
)
def test_each_tool_has_its_own_arguments(form, name, arguments, passes):
    assert all(map(Stock(form).accept, call(name, plain(arguments)))) == passes


def test_the_tag_is_sound_but_for_invalid_utf8():
    finished = 0
    for seed in range(150):
        engine = Stock("tag")
        tokens = walk(engine, seed, limit=150, rollbacks=0)
        if engine.finished and judge.raw(tokens).decode(errors="ignore").encode() == judge.raw(
            tokens
        ):
            finished += 1
            functions = None if b"functions.text" in judge.raw(tokens) else SPEC.functions
            assert judge.verdict(tokens, functions, SPEC.builtin_tools) is None
    assert finished > 20


def test_what_the_exports_leave_out():
    spelled = call("loose", plain('{"a": "<|end|>"}'))
    special = call("loose", [*plain('{"a": "'), judge.END, *plain('"}')])
    assert not all(map(Stock("tag").accept, spelled)) and not all(map(Stock("tag").accept, special))
    assert all(map(Stock("ebnf").accept, spelled)) and all(map(Stock("ebnf").accept, special))


def test_a_schema_that_only_the_guard_can_enforce_is_named(capsys, tmp_path):
    schema = {"type": "object", "properties": {"a": {"type": "string", "minLength": 2}}}
    file = tmp_path / "tools.json"
    file.write_text(json.dumps([{"name": "f", "parameters": schema, "strict": True}]))
    assert main(["grammar", "--tools", str(file)]) == 0
    printed = capsys.readouterr()
    assert "tool 'f'" in printed.err and 'json_call_to ::= "functions.f"' in printed.out


def test_a_tool_that_the_guard_refuses_is_refused(capsys, tmp_path):
    file = tmp_path / "tools.json"
    file.write_text('[{"name": "a b"}]')
    assert main(["grammar", "--tools", str(file)]) == 2
    assert "cannot hold the tool name 'a b'" in capsys.readouterr().err
