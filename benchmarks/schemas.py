"""Our translation of JSON Schema beside llguidance's own, on the same engine."""

import json

from llguidance import LLMatcher

from benchmarks.common import load, table
from harmony_guard import SpecError
from harmony_guard.constraints.guidance import _tokenizer
from harmony_guard.protocol.vocabulary import encode_text
from tests.constraints.helpers import accepts, compile_schema


def ours(schema):
    try:
        compiled = compile_schema(schema)
    except SpecError:
        return None
    return lambda text: accepts(compiled, text)


def guidance(schema):
    try:
        start = LLMatcher(_tokenizer(), LLMatcher.grammar_from_json_schema(schema), log_level=0)
    except ValueError:
        return None

    def takes(text):
        matcher, tokens = start.deep_copy(), encode_text(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    return None if start.is_error() else takes


def tally(compiler, cases):
    compiled = [(takes, tests) for schema, tests in cases if (takes := compiler(schema))]
    verdicts = [
        (valid, takes(json.dumps(value, ensure_ascii=False)))
        for takes, tests in compiled
        for value, valid in tests
    ]
    taken = f"{len(compiled)} of {len(cases)}"
    return [taken, *map(verdicts.count, [(True, True), (True, False), (False, True)])]


if __name__ == "__main__":
    sets = {
        "real tools": [
            (tool["parameters"], [(value, True) for value in tool.get("valid_arguments", ())])
            for tool in load("tool_schemas")
        ],
        "JSON Schema suite": [
            (case["schema"], [(test["data"], test["valid"]) for test in case["tests"]])
            for case in load("json_schema_suite")
        ],
    }
    compilers = {"harmony-guard": ours, "llguidance": guidance}
    table(
        "Schemas taken, and their instances",
        ["Schemas", "Compiler", "Taken", "Valid, passed", "Valid, refused", "Invalid, passed"],
        [[name, by, *tally(compilers[by], sets[name])] for name in sets for by in compilers],
    )
