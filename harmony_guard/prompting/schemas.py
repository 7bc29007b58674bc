"""A tool's parameters as the TypeScript-like type that gpt-oss knows, with nothing left out.

The Harmony library shows `$ref`, `anyOf`, `allOf` and more as `any`. One walk over a schema both
writes its type in full, and finds whether the library would have lost any of it.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from harmony_guard import cancellation
from harmony_guard.protocol.constraint import BOUNDS

MAX_GROWTH, FREE_CHARACTERS = 4, 8192
"""A type may be so many times as long as its schema's JSON, and so much longer."""

_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}
_ALSO = "and also"
"""Our own keyword, for the parts of an `allOf` that cannot be merged with the others."""
_BRANCH = {"if", "then", "else"}
_CONDITIONS = (
    *("if", "then", "else", "not", "contains", "dependentSchemas", "dependencies"),
    *("additionalItems", "unevaluatedItems", "unevaluatedProperties", _ALSO),
)
"""They can name keys and values, and no form of type says what they do."""
_ROUNDED = re.compile(r"(?:^|[\[ ])(?:\d{20}|-\d{19})")
"""An integer that may not fit the library's 64 bits."""
_REPLACEABLE = {"type", "title", "default", "examples", "$defs", "$schema", "$id", "$comment"}
_CLASH = object()
_INDENT = "    "


class Written(NamedTuple):
    text: str | None
    """None if it would be too long or too deep."""
    library_hides: bool
    is_whole: bool
    """False if even `text` leaves something out."""


class _Type(NamedTuple):
    options: list[str]
    notes: list[str]
    """Comments for the property that it belongs to."""


class _TooLongError(Exception):
    pass


def write_parameters(schema: Any, size: int, is_strict: bool) -> Written:
    """`size` is the schema's length as JSON."""
    writer = _Writer(schema, is_strict, MAX_GROWTH * size + FREE_CHARACTERS)
    try:
        options, notes = writer.type_of(schema, "", (), is_described=True)
    except (_TooLongError, RecursionError):
        return Written(None, writer.library_hides, False)
    text = "".join(_comments(notes, "")) + " | ".join(options)
    return Written(text, writer.library_hides, writer.is_whole)


class _Writer:
    def __init__(self, root: Any, is_strict: bool, characters: int) -> None:
        self.library_hides, self.is_whole = False, True
        self._root, self._is_strict = root, is_strict
        self._left = characters
        self._recurring: dict[int, str] = {}
        """The name of each type that holds itself."""

    def type_of(
        self, schema: Any, indent: str, within: tuple[int, ...], is_described: bool = False
    ) -> _Type:
        """`within` has the schemas that are being written. `is_described`: the library shows a
        description and a `nullable` in this place.
        """
        if not isinstance(schema, dict):
            self.library_hides |= schema is False
            return _Type(["never" if schema is False else "any"], [])
        if isinstance(default := schema.get("default"), int | list | dict):
            self.library_hides |= bool(_ROUNDED.search(_json(default)))
        if "$ref" in schema:
            return self._referred(schema, indent, within)
        own, within = id(schema), (*within, id(schema))
        if parts := _schemas(schema.get("allOf")):
            self.library_hides = True
            found = self.type_of(self._merge([*parts, _without(schema, "allOf")]), indent, within)
        else:
            found = self._plain(schema, indent, within, is_described)
        if own in self._recurring:
            found.notes.append(f"This type is called {self._recurring[own]} below.")
        return found

    def _referred(self, schema: dict[str, Any], indent: str, within: tuple[int, ...]) -> _Type:
        self.library_hides = True
        target, rest = self._resolve(schema["$ref"]), _without(schema, "$ref")
        if id(target) in within:
            return _Type([self._name(target)], self._notes(rest))
        merged = self._merge([target, rest]) if isinstance(target, dict) else target
        if isinstance(target, dict) and "$ref" in target:
            merged = target | rest
        found = self.type_of(merged, indent, (*within, id(target)))
        if id(target) in self._recurring:
            found.notes.append(f"This type is called {self._recurring[id(target)]} below.")
        return found

    def _plain(
        self, schema: dict[str, Any], indent: str, within: tuple[int, ...], is_described: bool
    ) -> _Type:
        self._spend(4)
        for keyword in ("oneOf", "anyOf"):
            if variants := _schemas(schema.get(keyword)):
                return self._union(schema, keyword, variants, indent, within, is_described)
        found = _Type([], self._notes(schema))
        declared = schema.get("type")
        if not is_described:
            is_lost = "description" in schema and declared != "object"
            self.library_hides |= is_lost or schema.get("nullable") is True
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list) and values:
            is_shown = declared == "string" and all(isinstance(each, str) for each in values)
            self.library_hides |= "const" in schema or not is_shown
            found.options.extend(self._spend_on(_json(value)) for value in values)
        else:
            for kind in _kinds(schema):
                found.options.append(self._of_kind(kind, schema, indent, within, found.notes))
        if schema.get("nullable") is True and "null" not in found.options:
            found.options.append("null")
        return found

    def _union(
        self,
        schema: dict[str, Any],
        keyword: str,
        variants: list[Any],
        indent: str,
        within: tuple[int, ...],
        is_described: bool,
    ) -> _Type:
        shared = _without(schema, keyword, "description", "title", "default", "examples", "$defs")
        notes = self._notes({"description": schema.get("description")})
        given = list(map(_mapping, variants))
        is_shown = (
            keyword == "oneOf"
            and shared.keys() <= {"type"}
            and (not shared or all("type" in each for each in given))
            and (not notes or (is_described and "description" not in given[0]))
        )
        self.library_hides |= not is_shown
        options: list[str] = []
        for variant in variants:
            is_merged = not is_shown and shared and isinstance(variant, dict)
            own = self._merge([shared, variant]) if is_merged else variant
            found = self.type_of(own, indent, within, is_described=True)
            if len(variants) > 1:
                found = _with_own_notes(found, _mapping(variant).get("title"), indent)
            options += found.options
            notes += found.notes
        return _Type(list(dict.fromkeys(options)), list(dict.fromkeys(notes)))

    def _of_kind(
        self,
        kind: str,
        schema: dict[str, Any],
        indent: str,
        within: tuple[int, ...],
        notes: list[str],
    ) -> str:
        """The library looks inside an object or an array only if that is the schema's one type."""
        if kind not in ("object", "array"):
            self.library_hides |= kind == "null" == schema.get("type")
            if kind == "integer" and self._is_strict:
                notes.append("A whole number.")
            return _SCALARS.get(kind, "null" if kind == "null" else "any")
        if kind == "object":
            lines = list(self._members(schema, indent, within))
            self.library_hides |= bool(lines) and schema.get("type") != kind
            return "".join(["{\n", *lines, indent, "}"]) if lines else "object"
        items = schema.get("items")
        first = _schemas(schema.get("prefixItems")) or _schemas(items)
        has_items = isinstance(items, dict) and bool(items)
        self.library_hides |= bool(first) or (has_items and schema.get("type") != kind)
        listed = [self.type_of(each, indent, within) for each in first]
        notes += [f"Item {n}: {note}" for n, each in enumerate(listed, 1) for note in each.notes]
        shown = [" | ".join(each.options) for each in listed]
        if has_items or not first:
            options, more = self.type_of(items, indent, within)
            notes += [f"Each item: {note}" for note in more]
            self.library_hides |= len(options) > 1  # It would write `"a" | "b"[]`.
            rest = f"({' | '.join(options)})[]" if len(options) > 1 else f"{options[0]}[]"
            if not first:
                return rest
            shown.append(f"...{rest}")
        return f"[{', '.join(shown)}]"

    def _members(
        self, schema: dict[str, Any], indent: str, within: tuple[int, ...]
    ) -> Iterator[str]:
        properties = _mapping(schema.get("properties"))
        required = dict.fromkeys(
            each for each in as_list(schema.get("required")) if type(each) is str
        )
        members = [
            (key + "?" * (key not in required), each, "") for key, each in properties.items()
        ]
        members += [(key, True, "") for key in required if key not in properties]
        for pattern, each in _mapping(schema.get("patternProperties")).items():
            members.append(("[key: string]", each, f"Keys that match {pattern}"))
        if others := _mapping(schema.get("additionalProperties")):
            members.append(("[key: string]", others, ""))
        self.library_hides |= len(members) > len(properties)
        for key, member, note in members:
            options, notes = self.type_of(member, indent + _INDENT, within, is_described=True)
            given = own = _mapping(member)
            if "$ref" in own:
                given = _mapping(self._resolve(own["$ref"])) | own
            if examples := as_list(given.get("examples")):
                notes.append(f"Examples: {', '.join(map(_json, examples))}")
            default = f" // default: {_json(given['default'])}" if "default" in given else ""
            self._spend(len(indent) * (1 + len(notes)) + len(key) + len(default) + len(note))
            yield from _comments([*_titles(own, key), *filter(None, [note]), *notes], indent)
            yield f"{indent}{key}: {' | '.join(options)},{default}\n"

    def _notes(self, schema: Mapping[str, Any]) -> list[str]:
        bounds = {key: schema[key] for key in BOUNDS if key in schema}
        conditions = {
            key: self._inline(schema[key])
            for key in _CONDITIONS
            if isinstance(schema.get(key), dict | list)
        }
        names = self._inline(_mapping(schema.get("propertyNames")))
        if names and (self._is_strict or re.search("'(enum|const|description)'", str(names))):
            conditions["propertyNames"] = names
        self.library_hides |= bool(conditions or (bounds and self._is_strict))
        said = ", ".join(f"{key}: {_json(value)}" for key, value in (bounds | conditions).items())
        notes = (schema.get("description"), said)
        return [self._spend_on(note) for note in notes if note and isinstance(note, str)]

    def _inline(self, value: Any, within: tuple[int, ...] = ()) -> Any:
        """A schema that is shown as JSON, with its references replaced."""
        self._spend(1)
        if isinstance(value, list):
            return [self._inline(each, within) for each in value]
        if not isinstance(value, dict):
            return value
        is_reference = isinstance(value.get("$ref"), str)
        if is_reference and id(target := self._resolve(value["$ref"])) not in within:
            merged = _mapping(target) | _without(value, "$ref")
            return self._inline(merged, (*within, id(target)))
        return {key: self._inline(each, within) for key, each in value.items()}

    def _merge(self, schemas: list[Any]) -> dict[str, Any]:
        """One schema with the keywords of all."""
        merged: dict[str, Any] = {}
        for schema in map(_mapping, schemas):
            if "$ref" in schema and len(schemas) > 1 and _is_alone(schema, schemas):
                return {key: value for each in schemas for key, value in _mapping(each).items()}
            if "$ref" in schema:
                self._spend(4)
                schema = self._merge([self._resolve(schema["$ref"]), _without(schema, "$ref")])
            self._spend(len(schema) + len(_mapping(schema.get("properties"))))
            apart = _BRANCH if "if" in merged else set()
            aside = {}
            for key, value in schema.items():
                both = _combine(key, merged[key], value) if key in merged else value
                if both is _CLASH or key in apart:
                    aside[key] = value
                else:
                    merged[key] = both
            if aside:
                merged[_ALSO] = [*as_list(merged.get(_ALSO)), aside]
        return merged

    def _name(self, schema: Any) -> str:
        if id(schema) not in self._recurring:
            title = _mapping(schema).get("title")
            name = title if isinstance(title, str) and title else "Recursive"
            is_taken = name in self._recurring.values()
            self._recurring[id(schema)] = f"{name}{len(self._recurring) + 1}" if is_taken else name
        return self._recurring[id(schema)]

    def _resolve(self, reference: Any) -> Any:
        try:
            resource = DRAFT202012.create_resource(self._root)
            return Registry().resolver_with_root(resource).lookup(reference).contents
        except (Unresolvable, AttributeError, TypeError, ValueError, LookupError):
            self.is_whole = False
            return {}

    def _spend(self, characters: int) -> None:
        cancellation.check()
        self._left -= characters
        if self._left < 0:
            raise _TooLongError

    def _spend_on(self, text: str) -> str:
        self._spend(len(text))
        return text


def _is_alone(schema: Mapping[str, Any], schemas: list[Any]) -> bool:
    """Whether the others only describe it, so that a reference can stay one, and can recur."""
    others = (_mapping(each) for each in schemas if each is not schema)
    return all(each.keys() <= {"description", "title", "default"} for each in others)


def _combine(keyword: str, earlier: Any, later: Any) -> Any:
    match keyword, earlier, later:
        case "properties", dict(), dict():
            both = {key: {"allOf": [earlier[key], later[key]]} for key in earlier if key in later}
            return earlier | later | both
        case _, list(), list() if keyword in ("required", "allOf", _ALSO):
            return earlier + later
        case "enum", list(), list():
            allowed = set(map(_json, later))
            return [each for each in earlier if _json(each) in allowed] or _CLASH
        case "description", str(), str() if earlier != later:
            return f"{later}\n{earlier}"
        case "items" | "additionalProperties", dict(), dict():
            return {"allOf": [earlier, later]}
    return later if later == earlier or keyword in _REPLACEABLE else _CLASH


def _kinds(schema: Mapping[str, Any]) -> list[str]:
    declared = schema.get("type")
    if kinds := [k for k in as_list(declared) or [declared] if isinstance(k, str)]:
        return kinds
    if schema.keys() & {"properties", "required", "additionalProperties", "patternProperties"}:
        return ["object"]
    return ["array" if schema.keys() & {"items", "prefixItems"} else "any"]


def _titles(schema: Mapping[str, Any], key: str) -> list[str]:
    """Pydantic makes one of each key, which says nothing new."""
    title = schema.get("title")
    is_new = isinstance(title, str) and title.lower() != key.rstrip("?").replace("_", " ").lower()
    return [str(title)] if is_new else []


def _with_own_notes(variant: _Type, title: Any, indent: str) -> _Type:
    """Among several, it must be clear which variant a note is about."""
    options, notes = variant
    if len(options) > 1:
        return variant
    if options[0].startswith("{\n") and options[0].endswith("}"):
        return _Type(["".join(["{\n", *_comments(notes, indent), options[0][2:]])], [])
    if "\n" in options[0]:
        return variant
    titles = [title] if isinstance(title, str) else []
    return _Type(options, [f"{options[0]}: {note}" for note in (*titles, *notes)])


def _comments(notes: list[str], indent: str) -> Iterator[str]:
    return (f"{indent}// {line}\n" for note in notes for line in note.splitlines())


def _without(schema: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in keys}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _schemas(value: Any) -> list[Any]:
    return [each for each in as_list(value) if isinstance(each, dict | bool)]
