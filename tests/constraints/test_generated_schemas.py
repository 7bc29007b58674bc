"""What Pydantic and the `openai` client's helpers generate."""

import datetime as dt
import enum
import ipaddress
import pathlib
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import openai
import pydantic
import pytest
from pydantic import BaseModel, Field

from harmony_guard.protocol.constraint import ConstraintKind
from tests.constraints.helpers import (
    accepts,
    assert_valid,
    compile_schema,
    finished_walks,
    spellings,
)


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "grün"


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []
    parent: "Tree | None" = None


class Cat(BaseModel):
    lives: int = 9
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    friend: "Annotated[Cat | Dog, Field(discriminator='kind')] | None" = None


class Point(NamedTuple):
    x: float
    y: float = 0.0


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]

FIELDS = {
    "optional": (int | None, None),
    "union": (int | str | list[float], [1.5, -2e-7]),
    "any": (Any, {"a": [1, {"b": None}]}),
    "enum": (Annotated[Colour, Field(description="a sibling of $ref")], Colour.GREEN),
    "literal": (Literal[1, "one", True, None], True),
    "recursion": (Tree, Tree(label="a", children=[Tree(label="<|end|>")])),
    "tagged union": (list[Pet], [Cat(), Dog(kind="puppy", friend=Cat())]),
    "length": (Annotated[str, Field(min_length=2, max_length=4)], '😀\n"é'),
    "pattern": (Annotated[str, Field(pattern=r"^[A-Z]{2}-\d{3,}$")], "AB-1234"),
    "pattern and length": (Annotated[str, Field(pattern=r"^\w+$", max_length=30)], "a_1"),
    "search and length": (Annotated[str, Field(pattern=r"\S", max_length=200)], "  é "),
    "integer range": (Annotated[int, Field(gt=-5, le=1200)], 1200),
    "float range": (Annotated[float, Field(gt=0, lt=1)], 1e-05),
    "multiple": (Annotated[int, Field(multiple_of=15, ge=-100)], -45),
    "halves": (Annotated[float, Field(multiple_of=0.5, ge=0, le=5)], 4.5),
    "decimal": (Decimal, Decimal("-12.50")),
    "money": (Annotated[Decimal, Field(max_digits=6, decimal_places=2)], Decimal("1234.50")),
    "tuple": (tuple[int, str], (1, "a")),
    "open tuple": (tuple[int, ...], (1, 2)),
    "named tuple": (Point, Point(1.0, 2.0)),
    "list length": (Annotated[list[int], Field(min_length=1, max_length=3)], [1, 2, 3]),
    "dict": (Annotated[dict[str, int], Field(min_length=1, max_length=3)], {"a": 1, "é": 2}),
    "dict by enum": (dict[Colour, bool], {Colour.GREEN: True}),
    "dict by pattern": (dict[Annotated[str, Field(pattern="^x")], int], {"xy": 1}),
    "set of enum": (set[Colour], {Colour.GREEN, Colour.RED}),
    "set of str": (set[str], {"a", "ab", "é", ""}),
    "set of int": (frozenset[pydantic.PositiveInt], frozenset({1, 10, 100})),
    "datetime": (dt.datetime, dt.datetime(2024, 2, 29, 23, 59, 1, 500, dt.UTC)),
    "date": (dt.date, dt.date(2000, 2, 29)),
    "time": (dt.time, dt.time(8, 30, tzinfo=dt.UTC)),
    "timedelta": (dt.timedelta, dt.timedelta(days=3, hours=4)),
    "uuid": (uuid.UUID, uuid.UUID(int=7)),
    "uuid4": (pydantic.UUID4, uuid.UUID(int=7, version=4)),
    "url": (pydantic.HttpUrl, "https://example.com:8080/a%20b?c=d#e"),
    "ipv4": (ipaddress.IPv4Address, "192.0.2.1"),
    "ipv6": (ipaddress.IPv6Address, "2001:db8::1"),
    "path": (pathlib.Path, "a/b.txt"),
    "bytes": (bytes, b"abc"),
}


@pytest.mark.parametrize("helper", ["pydantic", "openai"])
@pytest.mark.parametrize("field", FIELDS)
def test_a_generated_schema_is_taken_and_held(field, helper):
    annotation, example = FIELDS[field]
    model = pydantic.create_model("Arguments", value=(annotation, ...))
    if helper == "openai":
        schema = openai.pydantic_function_tool(model)["function"]["parameters"]
    else:
        schema = model.model_json_schema()
    compiled = compile_schema(schema, ConstraintKind.ARGUMENTS)

    for text in spellings(model(value=example).model_dump(mode="json")):
        assert accepts(compiled, text), text
    for text in finished_walks(compiled, range(4), schema=schema):
        assert_valid(text, schema)
