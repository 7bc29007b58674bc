"""Schemas for xgrammar's own converter, which the exported grammars rely on.

It accepts invalid instances for many keywords, so only those listed here are handed to it.
"""

_INTEGER_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {*_INTEGER_BOUNDS, "multipleOf"},
}
