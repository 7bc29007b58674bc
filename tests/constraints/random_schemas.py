"""Small schemas and values over a few names and numbers, so that they often meet."""

import os

from harmony_guard.protocol.vocabulary import encode_text

ROUNDS = int(os.environ.get("HARMONY_GUARD_TEST_ROUNDS", 2))

_NAMES = ["a", "b", "é"]
_SCALARS = [None, True, False, 0, 1, 2, -3, 1.5, 6, "", "a", "ab", "é", "b\n"]
_TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]
_PATTERNS = ["a", "^a", "b$", "^.$", r"\w", "^(?!a)"]


def token(text):
    (only,) = encode_text(text)
    return only


def value(rng, depth=2):
    kind = rng.randrange(4) if depth else None
    if kind == 0:
        return [value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 1:
        return {name: value(rng, depth - 1) for name in _names(rng)}
    return rng.choice(_SCALARS)


def document(rng):
    shared = {"anyOf": [_schema(rng, 1, refer=False), {"type": "array", "items": {"$ref": "#"}}]}
    return {**_schema(rng, 2), "$defs": {"shared": shared}}


def _names(rng):
    return rng.sample(_NAMES, rng.randrange(3))


def _schema(rng, depth, refer=True):
    def child():
        return rng.random() < 0.5 if rng.random() < 0.15 else _schema(rng, depth - 1, refer)

    counts = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers = [
        *[lambda: {"type": rng.choice(_TYPES)}] * 3,
        lambda: {"type": rng.sample(_TYPES, 3)},
        lambda: {"enum": [value(rng, 1) for _ in range(3)]},
        lambda: {"const": value(rng, 1)},
        lambda: {"required": _names(rng)},
        lambda: {rng.choice(counts): rng.randrange(3)},
        lambda: {rng.choice(bounds): rng.choice([0, 1, 1.5, -3])},
        lambda: {"multipleOf": rng.choice([2, 3, 0.5])},
        lambda: {"pattern": rng.choice(_PATTERNS)},
        lambda: {"dependentRequired": {"a": _names(rng)}},
    ]
    if refer:
        makers.append(lambda: {"$ref": "#/$defs/shared"})
    if depth:
        singles = ["items", "additionalProperties", "propertyNames", "not"]
        lists = ["allOf", "anyOf", "oneOf", "oneOf", "prefixItems"]
        makers += [
            lambda: {"properties": {name: child() for name in _names(rng)}},
            lambda: {"patternProperties": {p: child() for p in rng.sample(_PATTERNS, 2)}},
            lambda: {rng.choice(singles): child()},
            lambda: {rng.choice(lists): [child(), child()]},
            lambda: {"if": child(), rng.choice(["then", "else"]): child()},
            lambda: {"items": child(), "uniqueItems": True},
        ] * 3
    return {k: v for maker in rng.sample(makers, rng.randint(1, 3)) for k, v in maker().items()}
