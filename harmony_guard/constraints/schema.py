"""A JSON Schema as a grammar, all of whose texts are valid instances."""

from collections.abc import Sequence

from harmony_guard.constraints import guidance, lark, multiples, sets
from harmony_guard.constraints.cases import Cases
from harmony_guard.constraints.lark import Rule, separated
from harmony_guard.constraints.lengths import Lengths
from harmony_guard.constraints.limits import MAX_DEPTH, MAX_OPEN_KEYS, MAX_WHITESPACE, RULE_BITS
from harmony_guard.constraints.nodes import Node
from harmony_guard.constraints.objects import Members
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.scalars import Scalars
from harmony_guard.constraints.shapes import Shape
from harmony_guard.constraints.strings import KEY, Strings
from harmony_guard.constraints.terms import NOTHING, Term, either, literal, regex

_SPACE = regex(r"[ \t\n\r]").repeat(1, MAX_WHITESPACE)
_COMMA, _COLON, _OPEN_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = map(literal, ",:{[]")
_UNSUPPORTED = {"contains": "array", "unevaluatedItems": "array", "unevaluatedProperties": "object"}

_Classes = list[tuple[Term, list[Node]]]
"""Sets of names, each with the schemas that hold for its values."""

_Pattern = tuple[Term, Term, Node]
"""The names that surely match a pattern, those that possibly do, and the schema of their values."""


class Translator:
    """A value's rule takes in the whitespace after it, so that two runs of it never meet."""

    def __init__(self, fuel: Fuel, lengths: Lengths) -> None:
        self._fuel = fuel
        self._cases, self._scalars = Cases(fuel), Scalars(fuel, lengths)
        self.steps = self._scalars.multiples.names
        self._keys = Strings(fuel, Lengths())
        self._space = Rule([], [_SPACE])
        self._comma = Rule([_COMMA, self._space])
        self._rules: dict[tuple[tuple[Node, ...], bool], Rule] = {}
        self._pending: list[tuple[Shape, bool, Rule]] = []

    def document(self, nodes: Sequence[Node]) -> Rule:
        """The rule for a body whose value satisfies all of `nodes`."""
        start = Rule([self._space, self._value(nodes)])
        while self._pending:
            self._define(*self._pending.pop())
        if self.steps:
            self._space.add(multiples.TAG).add(_SPACE, multiples.TAG)
        if not lark.prune(start):
            raise Refusal(f"no value satisfies the schema at {self._impossible_part(nodes).place}")
        return start

    def _define(self, shape: Shape, ordered: bool, rule: Rule) -> None:
        self._fuel.spend(20 + 10 * len(shape.nodes))
        for keyword, kind in _UNSUPPORTED.items():
            if kind in shape.types and (found := shape.having(keyword)):
                found[0].skip(keyword, "it is not supported")
        space = self._space
        for scalar in self._scalars.of(shape):
            rule.add(scalar, space)
        if "object" in shape.types:
            members = self._members(shape)
            inside = None if ordered else members.in_any_order(self._fuel)
            rule.add(_OPEN_OBJECT, space, inside or members.in_order(self._fuel), space)
        if "array" in shape.types:
            rule.add(_OPEN_ARRAY, space, self._items(shape), _CLOSE_ARRAY, space)

    def _impossible_part(self, nodes: Sequence[Node]) -> Node:
        """Follow required properties down to the innermost that can have no value."""
        for _ in range(MAX_DEPTH):
            shapes = self._cases.of(nodes)
            needed = (shape.declared(name) for shape in shapes for name in shape.required)
            if not (inner := next(filter(self._is_impossible, needed), None)):
                break
            nodes = inner
        return nodes[0]

    def _is_impossible(self, nodes: Sequence[Node]) -> bool:
        rules = (self._rules.get((shape.nodes, False)) for shape in self._cases.of(nodes))
        return all(rule is not None and not rule.productions for rule in rules)

    def _value(self, nodes: Sequence[Node]) -> Rule:
        """The rule for a value that satisfies all of `nodes`. `document` fills it in."""
        shapes = self._cases.of(nodes)
        self._fuel.spend(1 + len(shapes))
        objects = [shape for shape in shapes if "object" in shape.types]
        if sum(1 + len(shape.names) - len(shape.required) for shape in objects) > MAX_OPEN_KEYS:
            reason = f"more than {MAX_OPEN_KEYS} different keys could come next in the object"
            nodes[0].skip("properties", reason)
            types = sorted({kind for shape in shapes for kind in shape.types})
            return self._value([nodes[0].derive({"type": types})])
        # In any order, the required keys could come next as well.
        ordered = len(objects) > 1 and sum(len(shape.names) for shape in objects) > MAX_OPEN_KEYS
        rules = []
        for shape in shapes:
            if (shape.nodes, ordered) not in self._rules:
                self._rules[shape.nodes, ordered] = rule = Rule()
                self._pending.append((shape, ordered, rule))
            rules.append(self._rules[shape.nodes, ordered])
        return rules[0] if len(rules) == 1 else Rule(*([rule] for rule in rules))

    def _items(self, shape: Shape) -> Rule:
        least, most = shape.counts("Items")
        layouts = [_item_schemas(node) for node in shape.nodes]
        length = max((len(prefix) for prefix, _ in layouts), default=0)
        rest = [node for _, others in layouts for node in others]
        unique = [node for node in shape.having("uniqueItems") if node.keywords["uniqueItems"]]
        if most is not None and most <= max(length, 1):
            length = most

        items = None
        if unique and (most is None or most > 1):
            with unique[0].skippable("uniqueItems"):
                items = self._set([] if length else rest, least, most)
        if items is None:
            items = separated(
                self._value(rest), self._comma, least - length, most and most - length
            )
        self._fuel.spend(length * len(layouts))
        for index in reversed(range(length)):
            item = self._value(
                [n for prefix, others in layouts for n in prefix[index : index + 1] or others]
            )
            items = Rule([item, self._comma, items])
            if index + 1 >= least:
                items.add(item)
        return Rule([items]) if least else Rule([items], [])

    def _set(self, nodes: Sequence[Node], least: int, most: int | None) -> Rule:
        shapes = self._cases.of(nodes)
        if all(shape.is_finite or shape.types <= {"boolean", "null"} for shape in shapes):
            values = {
                k: term for shape in shapes for k, term in self._scalars.listed(shape).items()
            }
            return self._subset(list(values.values()), least, most)
        terms = [self._scalars.extensible(shape) for shape in shapes]
        if None in terms:
            raise Refusal(
                "the items must come from an `enum` of scalars, or be strings or integers with "
                "no maximum, pattern or format"
            )
        item = either(filter(None, terms))
        return separated(Rule([item, self._space], [item, sets.MARK]), self._comma, least, most)

    def _subset(self, values: list[Term], least: int, most: int | None) -> Rule:
        """Distinct values, in any order. The rules remember each one used as a bit."""
        if len(values) > RULE_BITS:
            raise Refusal(f"the items must come from at most {RULE_BITS} values")
        most = len(values) if most is None else min(most, len(values))
        if most < max(least, 1):
            return Rule()
        item, after = Rule(parameter=True), Rule(parameter=True)
        for bit, value in enumerate(values):
            template = f"{{}} {{}} {{}}::set_bit({bit}) %if bit_clear({bit})"
            item.add(value, self._space, after, template=template)
        after.add(self._comma, item, template=f"{{}} {{}}::_ %if bit_count_lt(_, {most})")
        after.add(template=f'"" %if bit_count_ge(_, {least})')
        return Rule().add(item, template="{}::0x0")

    def _members(self, shape: Shape) -> Members:
        least, most = shape.counts("Properties")
        keys = {name: self._keys.name(name) for name in shape.names}
        allowed = self._allowed_keys(shape)
        named = []
        for name, key in keys.items():
            self._fuel.spend(5 + len(shape.nodes))
            if allowed is not KEY:
                key = guidance.check_cost(key & allowed, self._fuel)
            member = self._member(key, self._property(shape, name, key))
            named.append((member, name in shape.required))
        other = self._other_member(shape, allowed - either(keys.values()))
        if other.productions and least > len(shape.required) + 1:
            reason = "where names are free, it can be at most one more than the required ones"
            shape.having("minProperties")[0].skip("minProperties", reason)
            least = 0
        if len(named) > RULE_BITS >= len(shape.required) >= least and most is None:
            # A rule cannot remember so many names, so the optional ones may repeat, as others do.
            other = Rule([other], *([member] for member, is_required in named if not is_required))
            named = [each for each in named if each[1]]
        return Members(named, other, least, most, self._comma)

    def _member(self, key: Term, nodes: Sequence[Node]) -> Rule:
        return Rule([key, self._space, _COLON, self._space, self._value(nodes)])

    def _allowed_keys(self, shape: Shape) -> Term:
        if not (nodes := shape.having("propertyNames")):
            return KEY
        shapes = self._cases.of(node.child("propertyNames") for node in nodes)
        return KEY & either(map(self._keys.of, shapes))

    def _patterns(self, node: Node) -> tuple[list[_Pattern], list[Node]]:
        """What `patternProperties` holds, and the schema for the names that nothing else covers."""
        patterns, sources = [], node.keywords.get("patternProperties", ())
        for source in sources:
            with node.skippable("patternProperties"):
                surely, possibly = (self._keys.matching(source, sure=s) for s in (True, False))
                patterns.append((surely, possibly, node.child("patternProperties", source)))
        has_rest = "additionalProperties" in node.keywords and len(patterns) == len(sources)
        return patterns, [node.child("additionalProperties")] if has_rest else []

    def _property(self, shape: Shape, name: str, key: Term) -> list[Node]:
        def is_in(names: Term) -> bool:
            return guidance.check_cost(key & names, self._fuel) is not NOTHING

        nodes = shape.declared(name)
        for node in shape.nodes:
            known = name in node.keywords.get("properties", ())
            patterns, rest = self._patterns(node)
            for surely, possibly, schema in patterns:
                if is_in(possibly):
                    nodes.append(schema)
                    known = known or is_in(surely)
            if not known:
                nodes += rest
        return nodes

    def _other_member(self, shape: Shape, keys: Term) -> Rule:
        """A member whose name is not declared, by the set of patterns that the name matches."""
        classes: _Classes = [(keys, [])]
        for node in shape.nodes:
            unmatched = classes
            matched: _Classes = []
            patterns, rest = self._patterns(node)
            for surely, possibly, schema in patterns:
                hits = [(key & surely, [*nodes, schema]) for key, nodes in matched + unmatched]
                matched = self._non_empty(hits + [(key - possibly, n) for key, n in matched])
                unmatched = [(key - possibly, nodes) for key, nodes in unmatched]
            unmatched = [(key, nodes + rest) for key, nodes in unmatched]
            classes = matched + [(key, nodes) for key, nodes in unmatched if self._cases.of(nodes)]
        if shape.having("patternProperties") or shape.having("propertyNames"):
            classes = self._non_empty(classes)
        return Rule(*([self._member(key, nodes)] for key, nodes in classes))

    def _non_empty(self, classes: _Classes) -> _Classes:
        return [each for each in classes if guidance.check_cost(each[0], self._fuel) is not NOTHING]


def _item_schemas(node: Node) -> tuple[list[Node], list[Node]]:
    """The schemas of an array's first items, and the schema of the rest if it has one."""
    old_style = isinstance(node.keywords.get("items"), list)
    if old_style and "prefixItems" in node.keywords:
        node.skip("items", "beside `prefixItems` it must be one schema")
        return node.children("prefixItems"), []
    first, rest = ("items", "additionalItems") if old_style else ("prefixItems", "items")
    return node.children(first), [node.child(rest)] if rest in node.keywords else []
