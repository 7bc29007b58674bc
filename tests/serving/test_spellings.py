"""A turn that `repair` reads as usable and valid passes `guard` untouched, however spelled."""

import json
import random
from decimal import Decimal

import pytest

from harmony_guard.serving.settings import GuardSettings, Mode
from tests import data
from tests.constraints.random_schemas import ROUNDS
from tests.decoding.test_harmlessness import retokenised
from tests.judge import ids, plain
from tests.serving.scripted import serve

NEXT = "<|end|><|start|>assistant"
TEXTS = ["a", "Rome", "a/b", "<é>", 'say "hi"\n', "🫙 棚", ""]
NUMBERS = [0, 1, 7, 12, 250, 1500, 10**6, 123456789, -3, -40, 0.5, 0.25, 19.99, 1e-7, -2.5]


def spell_number(number, rng, is_multiple):
    value = Decimal(str(number))
    # docs/schemas.md has why a mantissa that is itself out of bounds is left out.
    orders = (
        [0]
        if is_multiple
        else range(max(min(value.adjusted(), 0), -3), max(value.adjusted(), 0) + 1)
    )
    if rng.random() < 0.4:
        mantissa, exponent = value, ""
    else:
        power = value.adjusted() - rng.choice(orders)
        sign = "-" if power < 0 else rng.choice(["", "+"])
        mantissa = value.scaleb(-power).normalize()
        exponent = f"{rng.choice('eE')}{sign}{abs(power):0{rng.randint(1, 3)}}"
    digits, zeros = f"{mantissa:f}", "0" * rng.choice([0, 0, 1, 6])
    return digits + "." * bool(zeros and "." not in digits) + zeros + exponent


def spell_text(text, rng):
    def character(each):
        units = each.encode("utf-16-be").hex(" ", 2).split()
        escape = "".join(r"\u" + rng.choice([str.lower, str.upper])(unit) for unit in units)
        usual = json.dumps(each, ensure_ascii=False)[1:-1]
        return rng.choice([usual, usual, usual.replace("/", r"\/"), escape])

    return '"' + "".join(map(character, text)) + '"'


def spell(value, rng, has_multiples=False):
    def spaced(text):
        return rng.choice(["", "", " ", "\n\t"]) + text + rng.choice(["", "", " ", "\r\n"])

    if isinstance(value, dict):
        members = [
            f"{spaced(spell_text(key, rng))}:{spell(value[key], rng, has_multiples)}"
            for key in rng.sample(list(value), len(value))
        ]
        return spaced("{" + ",".join(members) + "}")
    if isinstance(value, list):
        return spaced("[" + ",".join(spell(each, rng, has_multiples) for each in value) + "]")
    if isinstance(value, str):
        return spaced(spell_text(value, rng))
    is_number = type(value) in (int, float)
    return spaced(spell_number(value, rng, has_multiples) if is_number else json.dumps(value))


def field(rng):
    """A schema, and a value that satisfies it."""
    number, text = rng.choice(NUMBERS), rng.choice(TEXTS)
    kind = {"type": rng.choice(["integer", "number"]) if number == int(number) else "number"}
    low, high = number - rng.choice([0, 1, 1000]), number + rng.choice([0, 1, 10**7])
    counts, unique = rng.sample([0, 1, 7, 10, 250, 10**6], 3), {"uniqueItems": True}
    schema, value = rng.choice(
        [
            (kind, number),
            (kind | {"minimum": low}, number),
            (kind | {"minimum": low, "maximum": high}, number),
            (kind | {"enum": NUMBERS}, number),
            ({"const": [number, text]}, [number, text]),
            (kind | {"multipleOf": abs(number) or 5}, number),
            ({"type": "array", "items": {"type": "integer"}} | unique, counts),
            ({"type": "array", "items": {"type": "string"}} | unique, TEXTS),
            ({"type": "string", "enum": TEXTS}, text),
            ({"type": "string", "pattern": "^[^x]*$", "maxLength": rng.choice([9, 300])}, text),
            ({"type": "string", "format": "date"}, "2024-02-29"),
            ({"type": "object", "additionalProperties": kind}, {text: number}),
        ]
    )
    return (schema | {"nullable": True}, None) if rng.random() < 0.1 else (schema, value)


def random_turn(rng):
    fields = {name: field(rng) for name in rng.sample(TEXTS, rng.randint(1, 3))}
    schema = {"type": "object", "properties": {name: each[0] for name, each in fields.items()}}
    schema |= {"required": list(fields), "additionalProperties": rng.random() < 0.5}
    value = {name: each[1] for name, each in fields.items()}

    def body():
        return plain(spell(value, rng, "multipleOf" in str(schema)))

    def call():
        side, to = "<|channel|>" + rng.choice(["analysis", "commentary"]), " to=functions.f"
        kind = rng.choice(["", " json", " <|constrain|>json", "<|constrain|>JSON"])
        return ids(rng.choice([side + to, to + side]) + kind + "<|message|>") + body()

    arguments = {"tools": [{"name": "f", "parameters": schema, "strict": rng.random() < 0.8}]}
    asides = ["analysis<|message|>Hm.", "commentary<|message|>{x} first.", "analysis<|message|>"]
    messages = [ids("<|channel|>" + each) for each in rng.sample(asides, rng.randrange(3))]
    calls = [call() for _ in range(rng.randrange(4))]
    if rng.random() < 0.3:
        arguments["response_format"] = {"type": "json_schema", "schema": schema}
        messages.append(ids("<|channel|>final<|message|>") + body())
    elif not calls or rng.random() < 0.3:
        messages.append(ids(f"<|channel|>{rng.choice(['final', 'commentary'])}<|message|>Nine."))
    else:
        arguments["tool_choice"] = rng.choice(
            ["auto", "required", {"type": "function", "name": "f"}]
        )
    tokens = [token for message in messages + calls for token in [*ids(NEXT), *message]][3:]
    tokens += ids("<|call|>" if calls else "<|return|>")
    return arguments, retokenised(tokens, rng) if rng.random() < 0.3 else tokens


def assert_untouched(arguments, tokens, always):
    repaired = serve(tokens, arguments=arguments, settings=GuardSettings(Mode.REPAIR), room=10**5)
    assert repaired.turn.usable and repaired.turn.faults == []
    guarded = serve(tokens, arguments=arguments, always=always, room=10**5)
    assert (guarded.turn, guarded.interventions) == (repaired.turn, []), arguments


@pytest.mark.parametrize("seed", range(ROUNDS))
def test_random_turns(seed):
    rng = random.Random(seed)
    for number in range(80):
        assert_untouched(*random_turn(rng), always=number % 2)


def test_real_calls():
    rng, tools = (
        random.Random(0),
        [t for t in data.load("tool_schemas") if t.get("valid_arguments")],
    )
    for tool in rng.sample(tools, min(len(tools), 40 * ROUNDS)):
        function = {"name": "f", "parameters": tool["parameters"], "strict": True}
        body = plain(spell(rng.choice(tool["valid_arguments"]), rng))
        tokens = [*ids("<|channel|>commentary to=functions.f<|message|>"), *body, *ids("<|call|>")]
        assert_untouched({"tools": [function]}, tokens, always=False)
