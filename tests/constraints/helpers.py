import json
import random
import re
from functools import cache

import numpy as np
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from llguidance import LLMatcher

from harmony_guard.constraints import compile_constraint, guidance
from harmony_guard.decoding.guard import Guard
from harmony_guard.protocol import rows
from harmony_guard.protocol.constraint import Constraint, ConstraintKind
from harmony_guard.protocol.vocabulary import Marker, encode_text, ordinary_tokens, token_bytes


def compile_schema(schema, kind=ConstraintKind.JSON_SCHEMA):
    return compile_constraint(Constraint(kind, json.dumps(schema)), "tool 'probe'")


def compile_text(kind, source):
    return compile_constraint(Constraint(ConstraintKind(kind), source), "response_format")


def accepts(compiled, text):
    matcher = compiled.matcher()
    return all(map(matcher.accept, encode_text(text))) and matcher.complete


def llguidance_accepts(grammar, text):
    matcher, tokens = LLMatcher(guidance._tokenizer(), grammar, log_level=0), encode_text(text)
    assert not matcher.is_error()
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def follows(compiled, text):
    """Like `accepts`, under a mask at every step, which must agree."""
    matcher, row = compiled.matcher(), rows.blank()
    for token in encode_text(text):
        matcher.fill(row)
        accepted = matcher.accept(token)
        assert accepted == rows.allows(row, token)
        if not accepted:
            return False
    return matcher.complete


def spellings(value):
    yield json.dumps(value)
    yield json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    yield "\n" + json.dumps(value, ensure_ascii=False, indent=2) + "\n"


def reverse_keys(value):
    if isinstance(value, dict):
        return {name: reverse_keys(value[name]) for name in reversed(value)}
    return list(map(reverse_keys, value)) if isinstance(value, list) else value


@cache
def _pools():
    """Sets of tokens that a walk leans towards: all, single bytes, JSON's syntax, closers."""
    tokens = ordinary_tokens()
    tests = [
        lambda token: True,
        lambda token: len(token) == 1,
        lambda token: not token.strip(b'"\\{}[],:.-+eEudD0123456789 \n'),
        lambda token: token in (b'"', b"}", b"]"),
        lambda token: token in (b'"', b"}", b"]", b",", b":", b"0", b"@", b".", b")"),
    ]
    return [rows.of(i for i, token in enumerate(tokens) if test(token)) for test in tests]


def pick(row, rng, *, hurry):
    """A hostile choice from `row`. In a hurry, it heads for the end of the body."""
    everything, single, syntax, closers, separators = _pools()
    if hurry:
        order = [closers, separators][rng.random() < 0.2 :]
        order = [*order[: rng.choice([0, 2, 2, 2])], single]
    else:
        order = [rng.choice([everything, single, syntax, syntax, separators])]
    for pool in [*order, everything]:
        allowed = row & pool
        if len(words := np.flatnonzero(allowed)):
            word = int(rng.choice(words))
            return word * 32 + rng.choice([b for b in range(32) if allowed.item(word) >> b & 1])
    return None


def _keys(schema):
    """Each string of `schema` that may be a required name, as JSON."""
    if isinstance(schema, dict):
        return [key for value in schema.values() for key in _keys(value)]
    if isinstance(schema, list):
        names = [json.dumps(name).encode() for name in schema if isinstance(name, str)]
        return names + [key for value in schema for key in _keys(value)]
    return []


def _towards_a_key(row, rng, text, keys):
    """The next byte of one of `keys`. An open object needs them, and chance never spells one."""
    if not (begun := re.search(rb'[{,]\s*("[^"]*)\Z', text[-200:])):
        return None
    fitting = [key for key in keys if key.startswith(begun[1])]
    if unused := [key for key in fitting if key not in text]:
        fitting = rng.choice([unused, unused, fitting])
    tokens = [ordinary_tokens().index(bytes([key[len(begun[1])]])) for key in fitting]
    return rng.choice([token for token in tokens if rows.allows(row, token)] or [None])


def walk(compiled, seed, *, schema=None, wander=40, limit=1500):
    """The text of a random walk under the mask, or None if it did not end within `limit`."""
    rng, keys = random.Random(seed), _keys(schema)
    matcher, row, text = compiled.matcher(), rows.blank(), b""
    wander = rng.randrange(wander)
    for step in range(limit):
        if matcher.complete and step > wander:
            return text.decode()
        matcher.fill(row)
        token = _towards_a_key(row, rng, text, keys) if step > wander else None
        token = pick(row, rng, hurry=step > wander) if token is None else token
        if token is None:
            assert matcher.complete, f"dead end after {text!r}"
            return text.decode()
        assert matcher.accept(token), f"the mask allowed {token} after {text!r}"
        text += ordinary_tokens()[token]
    return None


def assert_valid(text, schema):
    """By `jsonschema`, and as JSON that any reader takes: finite numbers, no lone surrogates."""
    value = json.loads(text)
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    judge = validator_for(schema, default=Draft202012Validator)
    assert judge(schema).is_valid(value), f"{text!r} against {schema}"
    return value


def finished_walks(compiled, seeds, **options):
    texts = [text for seed in seeds if (text := walk(compiled, seed, **options)) is not None]
    assert texts, "no walk came to an end"
    return texts


def walk_turn(spec, seed, *, schema=None, limit=3000):
    """The tokens of a whole turn under the guard, or None if it did not end within `limit`."""
    rng, guard, row, tokens = random.Random(seed), Guard(spec), rows.blank(), []
    wander, keys, text = 10 + rng.randrange(40), _keys(schema), b""
    for step in range(limit):
        guard.fill_mask(row)
        markers = [marker.value for marker in Marker if rows.allows(row, marker)]
        token = _towards_a_key(row, rng, text, keys) if step > wander else None
        token = pick(row, rng, hurry=step > wander) if token is None else token
        if token is None or (markers and (step > wander or rng.random() < 0.5)):
            token = rng.choice(markers)
        assert guard.accept(token)
        tokens.append(token)
        text += token_bytes(token)
        if guard.finished:
            return tokens
    return None
