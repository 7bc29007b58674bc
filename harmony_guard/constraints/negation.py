"""The opposite of a schema, as a schema."""

from typing import Any

from harmony_guard.constraints.nodes import TYPES, Node
from harmony_guard.constraints.shapes import Exclusion, named_types, type_of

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
    ways = [way for keyword in node.keywords for way in _violations(node, keyword)]
    types = [name for name in TYPES if name != "null"] if node.is_nullable else None
    return node.derive({"anyOf": ways, "type": types})


def _violations(node: Node, keyword: str) -> list[Any]:
    """Schemas that each break `keyword`."""
    value = node.keywords[keyword]
    values = value if keyword == "enum" else [value]
    match keyword:
        case "type" if ("integer" in named_types(value)) == ("number" in named_types(value)):
            return [{"type": [name for name in TYPES if name not in named_types(value)]}]
        case "enum" | "const" if {*map(type_of, values)} <= {"string", "boolean", "null"}:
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
    reason = "its opposite is not supported, and a `not`, `if` or overlapping `oneOf` needs it"
    node.skip(keyword, reason)
    return [True]
