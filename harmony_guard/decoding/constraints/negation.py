"""The opposite of a schema, as a schema."""

from typing import Any

from harmony_guard.decoding.constraints.nodes import TYPES, Node
from harmony_guard.decoding.constraints.refusal import Refusal
from harmony_guard.decoding.constraints.shapes import Exclusion, named_types, type_of

_OPPOSITES = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
}


def negate(node: Node) -> Node:
    """A value fails a schema by breaking any one keyword. Subschemas are negated when reached."""
    return node.derive({"anyOf": [way for k in node.keywords for way in _violations(node, k)]})


def _violations(node: Node, keyword: str) -> list[Any]:
    """Schemas that each break `keyword`."""
    value = node.keywords[keyword]
    match keyword:
        case "type":
            types = named_types(value)
            if "integer" in types and "number" not in types:
                raise Refusal("it needs the opposite of the type `integer`")
            return [{"type": [name for name in TYPES if name not in types]}]
        case "enum" | "const":
            values = value if keyword == "enum" else [value]
            if not {type_of(each) for each in values} <= {"string", "boolean", "null"}:
                raise Refusal(f"it needs the opposite of a number or container in `{keyword}`")
            others = [each for each in (None, True, False) if each not in values]
            strings = Exclusion([each for each in values if isinstance(each, str)])
            types = {"object", "array", "string", "number"}
            return [{"enum": others}, {"type": sorted(types), "allOf": [strings]}]
        case "required":
            return [{"type": "object", "properties": {name: False}} for name in value]
        case "properties":
            return [
                {"type": "object", "required": [name], "properties": {name: {"not": schema}}}
                for name, schema in ((name, node.child(keyword, name)) for name in value)
            ]
        case "$ref":
            return [{"not": node.target()}]
        case "not":
            return [node.child(keyword)]
        case "allOf":
            return [{"not": each} for each in node.children(keyword)]
        case "anyOf":
            return [{"allOf": [{"not": each} for each in node.children(keyword)]}]
        case _ if keyword in _OPPOSITES:
            kind, opposite, step = _OPPOSITES[keyword]
            return [] if step < 0 and not value else [{"type": kind, opposite: value + step}]
    raise Refusal(f"it needs the opposite of `{keyword}`, which is not supported")
