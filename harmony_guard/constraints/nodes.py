"""One subschema at a time: its place, its keywords in draft 2020-12's spelling, its children."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from harmony_guard.constraints.limits import MAX_COUNT
from harmony_guard.constraints.refusal import Refusal
from harmony_guard.protocol.constraint import BOUNDS

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
UNREADABLE = "(unreadable)"
"""Replaces the keywords that a lenient node has lost: malformed ones, or its bounds."""

_Check = tuple[str, Callable[[Any], bool]]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: Any) -> bool:
    return all(name in TYPES for name in (value if isinstance(value, list) else [value]))


_ANY: _Check = ("", lambda _: True)
_STRING: _Check = ("a string", lambda value: isinstance(value, str))
_NUMBER: _Check = ("a number", _is_number)
_MAP: _Check = ("an object", lambda value: isinstance(value, dict))
_LIST: _Check = ("an array", lambda value: isinstance(value, list))
_MOST: _Check = ("a count", lambda value: _is_number(value) and 0 <= value == int(value))
_LEAST: _Check = (
    f"a count up to {MAX_COUNT}",
    lambda value: _MOST[1](value) and value <= MAX_COUNT,
)

# Every keyword that asserts something: the draft that brought it, and what its value must be.
# A subschema is checked when it is reached.
KEYWORDS: dict[str, tuple[int, _Check]] = {
    "type": (4, (f"one of {', '.join(TYPES)}, or a list of them", _is_type)),
    "enum": (4, _LIST),
    "const": (6, _ANY),
    "multipleOf": (4, ("a positive number", lambda value: _is_number(value) and value > 0)),
    "required": (4, ("a list of names", _is_names)),
    "uniqueItems": (4, ("true or false", lambda value: isinstance(value, bool))),
    "prefixItems": (2020, _LIST),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], (4, _NUMBER)),
    **dict.fromkeys(["minLength", "minItems", "minProperties"], (4, _LEAST)),
    **dict.fromkeys(["maxLength", "maxItems", "maxProperties"], (4, _MOST)),
    **dict.fromkeys(["$ref", "pattern", "format"], (4, _STRING)),
    **dict.fromkeys(["allOf", "anyOf", "oneOf"], (4, _LIST)),
    **dict.fromkeys(["properties", "patternProperties", "dependencies"], (4, _MAP)),
    **dict.fromkeys(["dependentRequired", "dependentSchemas"], (2019, _MAP)),
    **dict.fromkeys(["not", "items", "additionalItems", "additionalProperties"], (4, _ANY)),
    **dict.fromkeys(["contains", "propertyNames"], (6, _ANY)),
    **dict.fromkeys(["if", "then", "else"], (7, _ANY)),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], (2019, _ANY)),
    **dict.fromkeys(["$dynamicRef", "$recursiveRef"], (4, _ANY)),
}
_DRAFTS = {"draft-03": 3, "draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019}
_LATEST = 2020
# The value applies to what the key leaves over, so it must be dropped with the key.
_DEPENDENTS = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}


class Node:
    """Compared by identity. A document has one node for each place, so nodes can key a memo.

    In a lenient document, a keyword that cannot be enforced is skipped: every value passes it,
    and its negation too. So skipping never rejects a valid value, even under `not`.
    """

    def __init__(
        self, value: Any, parent: "Node | None" = None, step: str | int | None = None
    ) -> None:
        self.value, self._parent, self._step = value, parent, step
        self._derived: bool = parent is not None and (step is None or parent._derived)
        self.lenient: bool = parent.lenient if parent else False
        self.has_bounds: bool = parent.has_bounds if parent else True
        self._children: dict[str | int, Node] = {}
        self._resource: Node = parent._resource if parent else self
        self.draft: int = parent.draft if parent and not self._derived else _LATEST
        if isinstance(value, dict):
            if isinstance(dialect := value.get("$schema"), str):
                drafts = (draft for name, draft in _DRAFTS.items() if name in dialect)
                self.draft = next(drafts, _LATEST)
            identifier = value.get("id" if self.draft <= 4 else "$id")
            if isinstance(identifier, str) and identifier.partition("#")[0]:
                self._resource = self

    @property
    def place(self) -> str:
        """The JSON pointer, cut short enough for a message."""
        steps, node = [], self
        while node._parent:
            if not node._derived:
                steps.append(str(node._step).replace("~", "~0").replace("/", "~1"))
            node = node._parent
        text = "/".join(["#", *reversed(steps)])
        return text if len(text) <= 400 else f"{text[:200]}...{text[-200:]}"

    def child(self, key: str | int, *keys: str | int) -> "Node":
        if key not in self._children:
            value = self.value[key]
            self._children[key] = value if isinstance(value, Node) else Node(value, self, key)
        return self._children[key].child(*keys) if keys else self._children[key]

    def children(self, keyword: str) -> list["Node"]:
        return [self.child(keyword, index) for index in range(len(self.keywords.get(keyword, ())))]

    def derive(self, schema: Any) -> "Node":
        """A generated schema, whose errors name this place. It may hold nodes."""
        return Node(schema, self)

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """The keywords that assert something, without annotations or extensions."""
        if isinstance(self.value, bool):
            return {} if self.value else {"enum": []}
        if not isinstance(self.value, dict):
            if self.lenient:
                return {UNREADABLE: True}
            raise Refusal(f"the schema at {self.place} must be an object or a boolean")
        if self.draft == 3:
            raise self.refusal("$schema", "draft 3 is not supported")
        found = {key: value for key, value in self.value.items() if key in KEYWORDS}
        # Go's and Java's encoders write an unset field as null. Only `const` gives that a meaning.
        found = {key: value for key, value in found.items() if value is not None or key == "const"}
        if "$ref" in found and self.draft <= 7:
            found = {"$ref": found["$ref"]}
        for flag, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
            if isinstance(found.get(flag), bool) and found.pop(flag) and bound in found:
                found[flag] = found.pop(bound)
        for keyword, value in list(found.items()):
            since, (expected, check) = KEYWORDS[keyword]
            if since > self.draft:
                self.skip(keyword, "it is not part of the draft that `$schema` names")
            elif not check(value):
                self.skip(keyword, f"it must be {expected}")
            elif self.has_bounds or keyword not in BOUNDS:
                continue
            for each in keyword, _DEPENDENTS.get(keyword, keyword):
                found.pop(each, None)
            found[UNREADABLE] = True
        types = [found["type"]] if isinstance(found.get("type"), str) else found.get("type", ())
        if not self.has_bounds and "integer" in types and "number" not in types:
            found |= {"type": [*types, "number"], UNREADABLE: True}  # As the prompt calls it.
        return found

    @property
    def is_nullable(self) -> bool:
        """OpenAPI's way to allow null, whatever the keywords say. The prompt shows `| null`."""
        return isinstance(self.value, dict) and self.value.get("nullable") is True

    @cached_property
    def weight(self) -> int:
        """The steps that it takes to read the keywords, without going into subschemas."""
        lists = (value for value in self.keywords.values() if isinstance(value, dict | list))
        return 1 + sum(map(len, lists)) // 4

    def target(self) -> "Node":
        """Where `$ref` leads. Nothing is ever fetched."""
        node = self._resource
        base, _, fragment = self.keywords["$ref"].partition("#")
        own_base = str(node.value.get("$id", node.value.get("id", ""))).partition("#")[0]
        first, *steps = unquote(fragment).split("/")
        if first or base not in ("", own_base):
            raise self.refusal("$ref", "it must be a pointer into this schema, like #/$defs/name")
        try:
            for step in steps:
                key = step.replace("~1", "/").replace("~0", "~")
                node = node.child(int(key) if isinstance(node.value, list) else key)
        except (LookupError, TypeError, ValueError):
            raise self.refusal("$ref", "it points to nothing") from None
        return node

    def refusal(self, keyword: str, reason: object) -> Refusal:
        if isinstance(reason, _LocatedRefusal):
            return reason
        return _LocatedRefusal(f"`{keyword}` at {self.place} cannot be enforced: {reason}")

    def skip(self, keyword: str, reason: object) -> None:
        """Refuse `keyword`, unless the document is lenient. Then the caller goes on without it."""
        if not self.lenient:
            raise self.refusal(keyword, reason) from None

    @contextmanager
    def skippable(self, keyword: str) -> Iterator[None]:
        """Call `skip` if the block raises a refusal."""
        try:
            yield
        except Refusal as refusal:
            self.skip(keyword, refusal)


class _LocatedRefusal(Refusal):
    pass


def read(source: str, *, lenient: bool = False, has_bounds: bool = True) -> Node:
    root = Node(json.loads(source))
    root.lenient, root.has_bounds = lenient, has_bounds
    return root
