"""A shape: some nodes whose keywords must hold together, with no logic left among them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from harmony_guard.constraints.nodes import TYPES, Node
from harmony_guard.constraints.numerals import Bound, Interval

Scalar = tuple[str, Any]
"""A JSON value with its type, since Python holds `True == 1`."""

_TYPE_OF = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}


class Exclusion(Node):
    """Any value but the strings in `value`. JSON Schema has no keyword for that but `not`."""

    @cached_property
    def keywords(self) -> dict[str, Any]:
        return {"type": list(TYPES)}


class Shape:
    """In `types`, `number` stands for the numbers that are not integers."""

    def __init__(self, nodes: tuple[Node, ...], types: frozenset[str]) -> None:
        self.nodes, self.types = nodes, types

    @classmethod
    def of(cls, node: Node) -> "Shape":
        types = named_types(node.keywords.get("type", list(TYPES)))
        for values in _enumerations(node):
            types &= set(map(type_of, values))
        return cls((node,), frozenset(types))

    @property
    def is_finite(self) -> bool:
        """Whether `scalars` lists every value."""
        return self.scalars is not None and self.types.isdisjoint({"object", "array"})

    def having(self, keyword: str) -> list[Node]:
        return [node for node in self.nodes if keyword in node.keywords]

    def each(self, keyword: str) -> list[Any]:
        return [node.keywords[keyword] for node in self.having(keyword)]

    def counts(self, unit: str) -> tuple[int, int | None]:
        """The least and the most `Length`, `Items` or `Properties`."""
        least = max(map(int, self.each("min" + unit)), default=0)
        return least, min(map(int, self.each("max" + unit)), default=None)

    def declared(self, name: str) -> list[Node]:
        nodes = (node for node in self.having("properties") if name in node.keywords["properties"])
        return [node.child("properties", name) for node in nodes]

    @cached_property
    def interval(self) -> Interval:
        def bounds(sign: int, inclusive: str, exclusive: str) -> list[Bound]:
            keywords = (inclusive, exclusive)
            return [Bound(sign * value, k == exclusive) for k in keywords for value in self.each(k)]

        lower = bounds(1, "minimum", "exclusiveMinimum")
        return Interval(lower, bounds(-1, "maximum", "exclusiveMaximum"))

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for names in self.each("required") for name in names)

    @cached_property
    def names(self) -> dict[str, None]:
        """Declared names in the schema's order, then those that are only required."""
        return (
            dict.fromkeys(name for each in self.each("properties") for name in each) | self.required
        )

    @cached_property
    def scalars(self) -> dict[Scalar, None] | None:
        """The scalars that every `enum` and `const` allows, in order. None without either."""
        lists = [values for node in self.nodes for values in _enumerations(node)]
        if not lists:
            return None
        first, *others = (
            dict.fromkeys((type_of(value), value) for value in values if is_scalar(value))
            for values in lists
        )
        kept = (each for each in first if all(each in other for other in others))
        return dict.fromkeys(each for each in kept if each[0] in self.types)


def _enumerations(node: Node) -> Iterator[list[Any]]:
    if "enum" in node.keywords:
        yield node.keywords["enum"]
    if "const" in node.keywords:
        yield [node.keywords["const"]]


def named_types(names: str | list[str]) -> set[str]:
    types = {names} if isinstance(names, str) else set(names)
    return types | {"integer"} if "number" in types else types


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value)) or ("integer" if value == int(value) else "number")


def is_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list)
