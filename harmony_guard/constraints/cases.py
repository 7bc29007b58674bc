"""A schema's logic, multiplied out into "one of these shapes"."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

from harmony_guard.constraints.limits import MAX_ALTERNATIVES, MAX_DEPTH
from harmony_guard.constraints.negation import negate
from harmony_guard.constraints.nodes import TYPES, Node
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.shapes import Scalar, Shape, is_scalar

_LOGIC = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_ANYTHING = Shape((), frozenset(TYPES))


class _Superset:
    """Shapes that hold every valid value, and perhaps more. They can prove schemas disjoint."""

    def __init__(self, fuel: Fuel) -> None:
        self._fuel = fuel
        self._shapes: dict[Node, list[Shape]] = {}
        self._open: list[Node] = []

    def of(self, nodes: Iterable[Node]) -> list[Shape]:
        """The shapes of a value that satisfies all of `nodes`."""
        shapes = [_ANYTHING]
        for node in nodes:
            shapes = self._both(shapes, self._of(node))
        return shapes

    def _of(self, node: Node) -> list[Shape]:
        if node not in self._shapes:
            if node in self._open:
                raise node.refusal("$ref", "it leads back to itself before any value is read")
            if len(self._open) > 2 * MAX_DEPTH:
                raise Refusal(f"it is nested past the depth limit of {MAX_DEPTH}")
            self._open.append(node)
            try:
                self._shapes[node] = self._expand(node)
            finally:
                self._open.pop()
        return self._shapes[node]

    def _expand(self, node: Node) -> list[Shape]:
        self._fuel.spend(5 + node.weight)
        shapes = [Shape.of(node) if node.keywords.keys() - _LOGIC else _ANYTHING]
        shapes = [shape for shape in shapes if shape.types]
        for keyword in node.keywords:
            with node.skippable(keyword):
                for options in self._choices(node, keyword, shapes):
                    shapes = self._both(shapes, [s for each in options for s in self._of(each)])
        return [*shapes, Shape.of(node.derive({"const": None}))] if node.is_nullable else shapes

    def _choices(self, node: Node, keyword: str, known: list[Shape]) -> Iterator[Sequence[Node]]:
        """For each list that this yields, one of its nodes must hold."""
        match keyword:
            case "$ref":
                yield [node.target()]
            case "allOf":
                yield from ([each] for each in node.children(keyword))
            case "anyOf" | "oneOf":
                yield node.children(keyword)

    def _both(self, left: list[Shape], right: list[Shape]) -> list[Shape]:
        if left == [_ANYTHING] and len(right) <= MAX_ALTERNATIVES:
            return right
        shapes: dict[tuple[Node, ...], Shape] = {}
        for one in left:
            for other in right:
                self._fuel.spend(1 + sum(node.weight for node in one.nodes + other.nodes))
                if types := one.types & other.types:
                    nodes = tuple(dict.fromkeys(one.nodes + other.nodes))
                    shapes[nodes] = Shape(nodes, types)
            if len(shapes) > MAX_ALTERNATIVES:
                raise Refusal(f"it multiplies out to more than {MAX_ALTERNATIVES} cases")
        return list(shapes.values())

    def disjoint(self, left: list[Shape], right: list[Shape], depth: int = 2) -> bool:
        """True only if no value fits both: by type, by value, or by a property that one needs."""
        return all(self._pair_disjoint(one, other, depth) for one in left for other in right)

    def _pair_disjoint(self, one: Shape, other: Shape, depth: int) -> bool:
        self._fuel.spend(1)
        shared = one.types & other.types
        if one.scalars is not None and other.scalars is not None:
            self._fuel.spend(min(len(one.scalars), len(other.scalars)) // 50)
            if one.scalars.keys().isdisjoint(other.scalars.keys()):
                shared &= {"object", "array"}
        if shared != {"object"} or not depth:
            return not shared
        return any(
            self.disjoint(self._property(one, name), self._property(other, name), depth - 1)
            for name in chain(one.required, other.required)
        )

    def _property(self, shape: Shape, name: str) -> list[Shape]:
        self._fuel.spend(1)
        for node in shape.having("additionalProperties"):
            names = node.keywords.get("properties", ())
            closed = node.keywords["additionalProperties"] is False
            if closed and name not in names and "patternProperties" not in node.keywords:
                return []
        return self.of(shape.declared(name))


class Cases(_Superset):
    """Shapes that hold only valid values. One document's nodes are each expanded once."""

    def __init__(self, fuel: Fuel) -> None:
        super().__init__(fuel)
        self._superset = _Superset(fuel)
        self._negate = cache(negate)

    def _choices(self, node: Node, keyword: str, known: list[Shape]) -> Iterator[Sequence[Node]]:
        value = node.keywords[keyword]
        options: list[Any]
        match keyword:
            case "oneOf":
                supersets = {
                    branch: self._superset.of([branch]) for branch in node.children(keyword)
                }
                if _is_enumeration([shape for shapes in supersets.values() for shape in shapes]):
                    yield list(supersets)
                else:
                    yield [self._exclusive(branch, supersets, known) for branch in supersets]
            case "not":
                yield [self._negate(node.child(keyword))]
            case "if" if node.keywords.keys() & {"then", "else"}:
                test = node.child(keyword)
                then, otherwise = (
                    k not in node.keywords or node.child(k) for k in ("then", "else")
                )
                options = [{"allOf": [test, then]}, {"not": test, "allOf": [otherwise]}]
                yield list(map(node.derive, options))
            case "enum" | "const":
                values = value if keyword == "enum" else [value]
                if options := [_exactly(each) for each in values if not is_scalar(each)]:
                    yield list(map(node.derive, [{"enum": [*filter(is_scalar, values)]}, *options]))
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for name, needs in value.items():
                    then = node.child(keyword, name)
                    present = {"required": needs} if isinstance(needs, list) else then
                    options = [
                        {"properties": {name: False}},
                        {"type": "object", "required": [name], "allOf": [present]},
                    ]
                    yield list(map(node.derive, options))
            case "$dynamicRef" | "$recursiveRef":
                raise Refusal("it is not supported; use `$ref`")
            case _:
                yield from super()._choices(node, keyword, known)

    def _exclusive(
        self, branch: Node, supersets: dict[Node, list[Shape]], known: list[Shape]
    ) -> Node:
        """A branch of `oneOf`, narrowed until no other branch can hold with it."""
        shapes = self._both(known, supersets[branch])
        extras = []
        for other, theirs in supersets.items():
            self._fuel.spend(1)
            if other is branch or self._superset.disjoint(shapes, theirs):
                continue
            for extra in map(branch.derive, _distinctions(shapes, theirs)):
                narrowed = self._both(shapes, self._superset.of([extra]))
                if self._superset.disjoint(narrowed, theirs):
                    shapes = narrowed
                    extras.append(extra)
                    break
            else:
                extras.append(self._negate(other))
        return branch.derive({"allOf": [branch, *extras]})


def _is_enumeration(shapes: list[Shape]) -> bool:
    """Whether they list distinct scalars. A long `oneOf` is often an `enum` with titles."""
    seen: set[Scalar] = set()
    for shape in shapes:
        if not shape.is_finite or not seen.isdisjoint(shape.scalars or ()):
            return False
        seen.update(shape.scalars or ())
    return True


def _distinctions(ours: list[Shape], theirs: list[Shape]) -> Iterator[dict[str, Any]]:
    """Cheap ways to tell objects apart: always write our tag, or never a name only they know."""
    names = dict.fromkeys(name for shape in ours for name in shape.names)
    for name in names:
        if any(shape.declared(name) for shape in theirs):
            yield {"required": [name]}
    for name in dict.fromkeys(name for shape in theirs for name in shape.required):
        if name not in names:
            yield {"properties": {name: False}}


def _exactly(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {name: {"const": each} for name, each in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}
