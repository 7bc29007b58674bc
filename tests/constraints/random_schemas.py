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


def logic(rng, depth):
    """`not`, `if` and their like, over keywords of which some cannot be enforced or negated."""
    if not depth or rng.random() < 0.2:
        leaves = [
            *({"type": name} for name in ("array", "string", "integer")),
            {"contains": {"type": "string"}},
            {"pattern": r"\ba"},
            {"uniqueItems": True},
            {"minProperties": 2},
            {"minItems": 2},
            {"maximum": 1},
        ]
        return rng.choice(leaves) | rng.choice(leaves)
    a, b, c = (logic(rng, depth - 1) for _ in range(3))
    lists = ({keyword: [a, b]} for keyword in ("allOf", "anyOf", "oneOf"))
    return rng.choice([{"not": a}, {"if": a, "then": b, "else": c}, {"items": a}, *lists])


def flawed(rng):
    """A tool's schema with required parts, some of them malformed or impossible."""

    def part(depth):
        bound = rng.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
        numbers = [0, 1, 1.5, 0.5, -3, 10**14, 1e308]
        makers = [
            lambda: {"enum": rng.sample([*_SCALARS, "\ud800", []], rng.randrange(3))},
            lambda: {"const": rng.choice(_SCALARS)},
            lambda: {bound: rng.choice(numbers), "maximum": rng.choice(numbers)},
            lambda: {"minLength": rng.choice([0, 2, 10**7]), "maxLength": rng.choice([0, 3, 1e9])},
            lambda: {"minLength": rng.randrange(400), "maxLength": rng.choice([300, 20_000])},
            lambda: {"minItems": rng.randrange(3), "maxItems": rng.randrange(3)},
            lambda: {"format": rng.choice(["date", "uuid", "email", "int32"])},
            lambda: {"$ref": rng.choice(["#/$defs/a", "#/$defs/a", "#/$defs/b", "#"])},
            lambda: {"required": _names(rng), "additionalProperties": rng.random() < 0.5},
        ]
        if depth:
            makers += [
                lambda: {"items": part(depth - 1), "minItems": 1},
                lambda: {"anyOf": [part(depth - 1) for _ in range(rng.randrange(3))]},
                lambda: {"additionalProperties": part(depth - 1), "required": ["a"]},
                lambda: {"properties": {"a": part(depth - 1)}, "required": ["a"]},
            ]
        schema = {"type": rng.choice([*_TYPES, _TYPES[1:4], []])} if rng.random() < 0.7 else {}
        for maker in rng.sample(makers, rng.choice([0, 1, 1, 1, 2])):
            schema |= maker()
        if schema and rng.random() < 0.1:
            schema[rng.choice(list(schema))] = value(rng, 1)
        return schema

    root = {"type": "object", "properties": {"v": part(2)}, "required": ["v"]}
    return {**(root if rng.random() < 0.8 else part(2)), "$defs": {"a": part(1)}}
