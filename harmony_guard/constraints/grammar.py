"""An EBNF or Lark grammar as rules over terms, with its language unchanged.

llguidance reads both syntaxes, but its lexer is greedy, so `NAME "s"` matches no text there. Stock
vLLM takes `as` for it, and so must we: see `lexemes`.
"""

from collections.abc import Callable
from functools import cache

from harmony_guard.constraints import characters, lark, lexemes, syntax
from harmony_guard.constraints.lark import Rule, Symbol, repeated
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.syntax import Character, Choice, Expression, Repeat
from harmony_guard.constraints.terms import Term, concat, either


def translate(source: str, fuel: Fuel) -> Rule:
    root = syntax.read(source, fuel)
    is_whole = _terminals(root, Fuel(source))
    rules: dict[Expression, Rule] = {}

    @cache
    def term(expression: Expression) -> Term:
        parts = list(map(term, expression.parts))
        if isinstance(expression, Character):
            return characters.as_text(expression.ranges)
        if isinstance(expression, Repeat):
            return parts[0].repeat(expression.least, expression.most)
        return either(parts) if isinstance(expression, Choice) else concat(parts)

    def symbol(expression: Expression) -> Symbol:
        if is_whole(expression):
            return term(expression)
        if expression not in rules:
            rule = rules[expression] = Rule()
            parts = list(map(symbol, expression.parts))
            if isinstance(expression, Repeat):
                rule.add(repeated(parts[0], expression.least, expression.most))
            elif isinstance(expression, Choice):
                for part in parts:
                    rule.add(part)
            else:
                rule.add(*parts)
        return rules[expression]

    start = Rule([symbol(root)])
    if not lark.prune(start):
        raise Refusal("no text satisfies the grammar")
    return start


def _terminals(root: Expression, fuel: Fuel) -> Callable[[Expression], bool]:
    if root.regular:
        return lambda _: True
    try:
        split = lexemes.to_split(root, fuel)
    except Refusal:
        # Single characters never conflict. They are only slower.
        return lambda expression: isinstance(expression, Character)
    return lambda expression: expression.regular and expression not in split
