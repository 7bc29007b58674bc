import itertools
import json
import re

import pytest

from tests.constraints.helpers import (
    accepts,
    compile_schema,
    compile_text,
    finished_walks,
    spellings,
)

PATTERNS = [
    "a",
    "^a|b$",
    "(^a|b)1?$",
    "^(ab?){1,2}$",
    "^[^a]*$",
    r'^["\\/]+$',
    r"^\d\D$",
    r"^\w\W?$",
    r"^[^\W\d]\s\S$",
    "^..$",
    "(?i)^[^A]B",
    "^(?=.*a)(?!b).{2,3}$",
    r"^(?!^\d*$)\w*$",
    "a($|1)",
    "^[é-😀]+$",
]
PLAIN = ["".join(text) for n in range(4) for text in itertools.product('abB1 "\\', repeat=n)]
AWKWARD = ["".join(text) for n in range(3) for text in itertools.product("a1é٣😀\n\x1c", repeat=n)]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_is_a_search(pattern):
    compiled = compile_schema({"type": "string", "pattern": pattern})
    for text in PLAIN:
        assert accepts(compiled, json.dumps(text)) == bool(re.search(pattern, text)), text
    for text in AWKWARD:
        (verdict,) = {accepts(compiled, spelling) for spelling in spellings(text)}
        in_both_dialects = re.search(pattern, text) and re.search(pattern, text, re.ASCII)
        assert in_both_dialects or not verdict, text
    for text in finished_walks(compiled, range(3), wander=8):
        assert re.search(pattern, json.loads(text))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_regex_is_a_full_match(pattern):
    compiled = compile_text("regex", pattern)
    for text in PLAIN:
        assert accepts(compiled, text) == bool(re.fullmatch(pattern, text)), text
    for text in finished_walks(compiled, range(3), wander=8):
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize("pattern", [r"^[\s\S]+$", r"^[\w\W]+$", "(?s)^.+$"])
def test_the_idioms_for_any_character_take_any(pattern):
    compiled = compile_schema({"pattern": pattern})
    assert all(accepts(compiled, text) for text in spellings("".join(AWKWARD)))


@pytest.mark.parametrize(
    ("pattern", "in_python"),
    [
        (r"^(?<first>a)(?<rest>b*)$", "^ab*$"),
        (r"^a[^]$", r"^a[\s\S]$"),
        (r"^[\d-b]+$", r"^[-\db]+$"),
        (r"\A[\\d-z]a\z", r"^[\\d-z]a$"),
        (r"^[(?<a>]\\z?\z", r"^[(?<a>]\\z?$"),
    ],
)
def test_spellings_that_python_lacks_are_read(pattern, in_python):
    compiled = compile_schema({"type": "string", "pattern": pattern})
    for text in [*PLAIN, "-", "ea", ">\\", ":\\"]:
        assert accepts(compiled, json.dumps(text)) == bool(re.search(in_python, text)), text


@pytest.mark.parametrize(
    "pattern", ["[ab]{2,3}", r"(\S{3,})", "[^a]{2}", ".*a+b?1{2,9}", "(^a)?b*"]
)
def test_repeats_at_the_ends_find_the_same_strings(pattern):
    compiled = compile_schema({"type": "string", "pattern": pattern, "maxLength": 300})
    for text in [*PLAIN, "a 1ab", "ab ab1", "aab111"]:
        assert accepts(compiled, json.dumps(text)) == bool(re.search(pattern, text)), text
