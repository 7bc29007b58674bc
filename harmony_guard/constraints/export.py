"""Schemas for xgrammar's own converter, which the exported grammars rely on.

It accepts invalid instances for many keywords. So it gets a schema that is rebuilt from shapes,
out of the few keywords on which it is sound, with `strict_mode` on.
"""

from collections.abc import Sequence
from typing import Any

from harmony_guard.constraints.cases import Cases
from harmony_guard.constraints.formats import FORMATS
from harmony_guard.constraints.limits import MAX_COUNT
from harmony_guard.constraints.nodes import TYPES, Node
from harmony_guard.constraints.numerals import LARGEST_EXACT
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.scalars import Scalars
from harmony_guard.constraints.shapes import Exclusion, Shape

_Schema = dict[str, Any]

_UNSOUND = {
    "object": ["patternProperties", "propertyNames", "minProperties", "maxProperties"],
    "array": ["prefixItems", "uniqueItems"],
    "string": ["pattern", "minLength", "maxLength"],
    "number": ["multipleOf"],
    "integer": ["multipleOf"],
}


def rebuild(nodes: Sequence[Node], fuel: Fuel) -> _Schema:
    """Raises `Refusal` if xgrammar cannot be trusted with the schema."""
    builder = _Builder(fuel)
    schema = builder.value(nodes)
    return schema | {"$defs": builder.shared} if builder.shared else schema


class _Builder:
    def __init__(self, fuel: Fuel) -> None:
        self._cases, self._scalars = Cases(fuel), Scalars(fuel)
        self._built: dict[tuple[Node, ...], tuple[str, _Schema]] = {}
        self.shared: dict[str, _Schema] = {}

    def value(self, nodes: Sequence[Node]) -> _Schema:
        return _any_of([self._shape(shape) for shape in self._cases.of(nodes)])

    def _shape(self, shape: Shape) -> _Schema:
        if not shape.nodes:
            return {}
        if shape.nodes in self._built:
            name, schema = self._built[shape.nodes]
            self.shared[name] = schema
            return {"$ref": f"#/$defs/{name}"}
        schema = {}
        self._built[shape.nodes] = f"shape{len(self._built)}", schema
        if shape.scalars is None:
            kinds = shape.types - {"integer"} if "number" in shape.types else shape.types
            schema |= _any_of([self._typed(shape, kind) for kind in TYPES if kind in kinds])
        else:
            values = [value for _, value in self._scalars.listed(shape)]
            exact = all(not isinstance(v, int | float) or abs(v) <= LARGEST_EXACT for v in values)
            _need(exact and bool(values) and shape.is_finite)
            schema["enum"] = values
        return schema

    def _typed(self, shape: Shape, kind: str) -> _Schema:
        _need(not any(map(shape.having, _UNSOUND.get(kind, ()))))
        schema: _Schema = {"type": kind}
        match kind:
            case "object":
                schema |= self._object(shape)
            case "array":
                _need(not any(isinstance(items, list) for items in shape.each("items")))
                least, most = shape.counts("Items")
                _need(most is None or least <= most <= MAX_COUNT)
                schema["items"] = self.value(
                    [node.child("items") for node in shape.having("items")]
                )
                schema |= {"minItems": least} if least else {}
                schema |= {} if most is None else {"maxItems": most}
            case "string":
                _need(FORMATS.keys().isdisjoint(shape.each("format")))
                _need(not any(isinstance(node, Exclusion) for node in shape.nodes))
            case "integer" | "number" if any(shape.interval):
                low, high = shape.interval.integers(LARGEST_EXACT)
                _need(low <= high)
                if kind == "number":
                    bounds = (bound for side in shape.interval for bound in side)
                    _need(all(not each.exclusive and each.value % 1 == 0 for each in bounds))
                schema |= {"minimum": low} if shape.interval.lower else {}
                schema |= {"maximum": high} if shape.interval.upper else {}
        return schema

    def _object(self, shape: Shape) -> _Schema:
        """Where names are declared it is closed, since an escape would disguise one as another."""
        rest = shape.having("additionalProperties")
        if not shape.names:
            nodes = [node.child("additionalProperties") for node in rest]
            return {"additionalProperties": self.value(nodes) if self._cases.of(nodes) else False}
        properties = {}
        for name in shape.names:
            undeclaring = (node for node in rest if name not in node.keywords.get("properties", ()))
            nodes = shape.declared(name) + [n.child("additionalProperties") for n in undeclaring]
            if name in shape.required or self._cases.of(nodes):
                properties[name] = self.value(nodes)
        required = list(shape.required)
        return {"properties": properties, "required": required, "additionalProperties": False}


def _any_of(options: list[_Schema]) -> _Schema:
    _need(bool(options))
    return options[0] if len(options) == 1 else {"anyOf": options}


def _need(condition: bool) -> None:
    if not condition:
        raise Refusal("xgrammar is not known to be sound for it")
