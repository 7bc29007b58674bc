"""A function that takes text, under a grammar."""

import json
import random
import re

import pytest

from harmony_guard import Guard, TurnSpec
from tests.judge import CALL, ids, plain, raw
from tests.walks import allowed, mask_of

PATTERN = r"\{?[ab]{1,4}"
TOOL = {
    "name": "f",
    "parameters": {"type": "string"},
    "format": {"type": "regex", "regex": PATTERN},
}
HEADER = ids("<|channel|>commentary to=functions.f<|message|>")
LIKELY = [
    CALL,
    *(token for each in ("{", '{"', '"', '":"', '"}', "a", "b") for token in plain(each)),
]


@pytest.mark.parametrize("seed", range(10))
def test_a_walk_with_rollbacks_ends_in_the_grammar_or_in_an_object_with_one_string(seed):
    dice, spec, body = random.Random(seed), TurnSpec(**TurnSpec([TOOL]).to_dict()), []
    guard = Guard(spec)
    assert all(map(guard.accept, HEADER))
    while not guard.finished:
        if body and dice.random() < 0.2:
            guard.rollback(count := dice.randint(1, min(2, len(body))))
            del body[-count:]
        fresh = Guard(spec)
        assert all(map(fresh.accept, HEADER + body))
        legal = allowed(mask_of(guard))
        assert legal.tolist() == allowed(mask_of(fresh)).tolist()
        body.append(int(dice.choice([t for t in LIKELY if t in legal] or legal)))
        assert guard.accept(body[-1])
    text = raw(body[:-1]).decode()
    assert re.fullmatch(PATTERN, text) or [type(v) for v in json.loads(text).values()] == [str]
