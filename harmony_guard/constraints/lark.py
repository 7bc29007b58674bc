"""Context-free rules over terms, written out in llguidance's dialect of Lark."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.terms import NOTHING, Term, quantifier

# llguidance recurses once for each name that it meets, and about 2,000 overflow its stack.
_MAX_CHAIN = 1100

# Otherwise, where the text is forced, llguidance allows only one way to tokenise it.
_OPTIONS = '%llguidance {"no_forcing": true}'


class Production(NamedTuple):
    parts: Sequence["Symbol"]
    template: str | None = None
    """Lark syntax with a `{}` for each part. None puts the parts in a row."""
    needs: Sequence["Symbol"] = ()
    """It is not written, but the production is of no use unless each of these can be finished."""

    @property
    def mentions(self) -> Sequence["Symbol"]:
        return [*self.parts, *self.needs] if self.needs else self.parts


class Rule:
    """A choice of productions. They may be added later, which is how rules recurse."""

    __slots__ = ("parameter", "productions")

    def __init__(self, *sequences: Sequence["Symbol"], parameter: bool = False) -> None:
        self.productions = [Production(parts) for parts in sequences]
        self.parameter = parameter

    def add(
        self, *parts: "Symbol", template: str | None = None, needs: Sequence["Symbol"] = ()
    ) -> "Rule":
        self.productions.append(Production(parts, template, needs))
        return self


Symbol = Rule | Term


def repeated(symbol: Symbol, least: int = 0, most: int | None = None) -> Rule:
    rule = Rule() if least else Rule([])
    if most is None or most >= max(least, 1):
        rule.add(symbol, template="{}" + quantifier(max(least, 1), most))
    return rule


def separated(item: Symbol, comma: Symbol, least: int = 1, most: int | None = None) -> Rule:
    """At least one item, and from `least` to `most`."""
    more = repeated(Rule([comma, item]), max(least - 1, 0), most and most - 1)
    return Rule() if most == 0 else Rule([item, more])


def symbols(start: Symbol) -> dict[Symbol, None]:
    """`start`, and the rules and terms that its rules name."""
    found = {start: None}
    for symbol in (queue := [start]):
        for production in symbol.productions if isinstance(symbol, Rule) else ():
            for part in production.mentions:
                if part not in found:
                    found[part] = None
                    queue.append(part)
    return found


def prune(start: Rule) -> bool:
    """Drop each production that can never be finished. Return whether `start` still has one.

    An Earley parser would enter such a production, and leave the model with no way out.
    """
    rules = [symbol for symbol in symbols(start) if isinstance(symbol, Rule)]
    users: defaultdict[Symbol, list[tuple[Rule, set[Symbol]]]] = defaultdict(list)
    ready = []
    for rule in rules:
        for production in rule.productions:
            needs = {p for p in production.mentions if isinstance(p, Rule) or p is NOTHING}
            if not needs:
                ready.append(rule)
            for part in needs:
                users[part].append((rule, needs))

    finite = set()
    while ready:
        if (rule := ready.pop()) not in finite:
            finite.add(rule)
            for user, needs in users[rule]:
                needs.remove(rule)
                if not needs:
                    ready.append(user)

    dead = users.keys() - finite
    for rule in rules:
        rule.productions = [each for each in rule.productions if dead.isdisjoint(each.mentions)]
    return start in finite


def write(start: Symbol, fuel: Fuel) -> str:
    """The grammar's text. Equal terms are written once."""
    names: dict[Symbol, str] = {}
    terminals: dict[str, str] = {}
    lines = [_OPTIONS]
    path: list[tuple[Symbol, Iterator[Symbol]]] = []

    def enter(symbol: Symbol) -> None:
        if len(path) == _MAX_CHAIN:
            raise Refusal(f"its parts refer to one another in a chain of over {_MAX_CHAIN}")
        if isinstance(symbol, Rule):
            names[symbol] = f"r{len(names)}"
            path.append((symbol, (part for each in symbol.productions for part in each.parts)))
        else:
            path.append((symbol, iter(symbol.parts)))

    def render(parts: Sequence[Symbol], template: str | None) -> str:
        if template is None:
            return " ".join(names[part] for part in parts) or '""'
        return template.format(*(names[part] for part in parts)) if parts else template

    enter(start)
    while path:
        symbol, parts = path[-1]
        if unnamed := next((part for part in parts if part not in names), None):
            enter(unnamed)
            continue
        path.pop()
        if isinstance(symbol, Rule):
            body = " | ".join(render(each.parts, each.template) for each in symbol.productions)
            lines.append(f"{names[symbol]}{'::_ ' if symbol.parameter else ''}: {body}")
        else:
            body = render(symbol.parts, symbol.template)
            names[symbol] = terminals.setdefault(body, f"T{len(terminals)}")
        fuel.spend(2 + len(body) // 8)
    lines += (f"{name}: {body}" for body, name in terminals.items())
    return "\n".join([*lines, f"start: {names[start]}"])
