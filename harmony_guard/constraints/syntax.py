"""A user's grammar as expressions. xgrammar reads it, so the syntax is stock vLLM's."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import xgrammar as xgr

from harmony_guard.constraints import characters
from harmony_guard.constraints.limits import MAX_COUNT
from harmony_guard.constraints.refusal import Fuel, Refusal


class _Type(IntEnum):
    """The kinds of expression in xgrammar's serialised grammar that describe plain text."""

    BYTES, CLASS, CLASS_STAR, EMPTY, RULE, SEQUENCE, CHOICE = range(7)
    REPEAT = 8
    REGEX = 12


_NO_ATTRIBUTES = [-1, -1, False]
_SOURCE_LINE = re.compile(r"\[[\d:]+\] \S+:\d+: ")


@dataclass(eq=False, repr=False)
class Expression:
    parts: list["Expression"]
    regular: bool
    """False if it recurses, other than at a rule's very start or end."""


class Series(Expression):
    pass


class Choice(Expression):
    pass


@dataclass(eq=False, repr=False)
class Repeat(Expression):
    least: int = 0
    most: int | None = None


@dataclass(eq=False, repr=False)
class Character(Expression):
    ranges: characters.Ranges


def read(source: str, fuel: Fuel) -> Expression:
    source.encode()  # xgrammar would report a lone surrogate obscurely.
    is_ebnf = re.search(r"^[ \t]*[\w.-]+\s*::=", source, re.MULTILINE)
    if "\0" in source:
        raise Refusal(r"the grammar holds a NUL; write it as \x00")
    if not is_ebnf and "%json" in source:
        raise Refusal("`%json` in a grammar is not supported; use a `json_schema` format")
    try:
        grammar = xgr.Grammar.from_ebnf(source) if is_ebnf else xgr.Grammar.from_lark(source)
        return _GrammarReader(grammar, fuel).root()
    except RecursionError:
        raise
    except RuntimeError as error:
        reason = _SOURCE_LINE.sub("", str(error)).strip().partition("\n")[0][:300]
        raise Refusal(f"the grammar cannot be read: {reason}") from None


class _GrammarReader:
    def __init__(self, grammar: xgr.Grammar, fuel: Fuel, *, any_case: bool = False) -> None:
        serialised = grammar.serialize_json()
        fuel.spend(len(serialised) // 20)
        self._grammar = json.loads(serialised)
        self._fuel, self._any_case = fuel, any_case
        self._rules: dict[int, Expression] = {}

    def root(self) -> Expression:
        return self._rule(self._grammar["root_rule_id"])

    def _rule(self, index: int) -> Expression:
        if index not in self._rules:
            name, body, _, _, max_tokens, max_chars, _, lazy, _ = self._grammar["rules"][index]
            if [max_tokens, max_chars, lazy] != _NO_ATTRIBUTES:
                raise Refusal(f"the attributes of the rule `{name}` are not supported")
            rule = self._rules[index] = Choice([], regular=False)
            rule.parts = [_as_loops(rule, self._expression(body, name).parts)]
            rule.regular = rule.parts[0].regular
        return self._rules[index]

    def _expression(self, index: int, rule: str) -> Expression:
        start, table = (
            self._grammar["grammar_expr_indptr"][index],
            self._grammar["grammar_expr_data"],
        )
        kind, data = table[start], table[start + 2 : start + 2 + table[start + 1]]
        match kind:
            case _Type.BYTES:
                return _series(self._character(characters.of(each)) for each in _text(data))
            case _Type.CLASS | _Type.CLASS_STAR:
                ranges = characters.union(zip(data[1::2], data[2::2], strict=True))
                one = self._character(ranges, negated=bool(data[0]))
                return one if kind == _Type.CLASS else _repeat(one)
            case _Type.EMPTY:
                return _series([])
            case _Type.RULE:
                return self._rule(data[0])
            case _Type.SEQUENCE:
                return _series([self._expression(each, rule) for each in data])
            case _Type.CHOICE:
                return _choice([self._expression(each, rule) for each in data])
            case _Type.REPEAT:
                if data[1] > MAX_COUNT:
                    raise Refusal(f"the rule `{rule}` repeats more than {MAX_COUNT} times")
                return _repeat(self._rule(data[0]), data[1], None if data[2] < 0 else data[2])
            case _Type.REGEX if not data[0]:
                pattern = _text(data[1:])
                grammar = xgr.Grammar.from_regex(pattern.removeprefix("(?i)"))
                any_case = pattern.startswith("(?i)")
                return _GrammarReader(grammar, self._fuel, any_case=any_case).root()
        raise Refusal(f"the rule `{rule}` names tokens or uses a macro; a body is plain text")

    def _character(self, ranges: characters.Ranges, *, negated: bool = False) -> Character:
        ranges = characters.in_either_case(ranges) if self._any_case else ranges
        return Character([], True, characters.complement(ranges) if negated else ranges)


def _text(data: list[int]) -> str:
    return bytes(byte & 0xFF for byte in data).decode()


def _as_loops(rule: Expression, options: list[Expression]) -> Expression:
    """`x ::= a x | x b | c` is `a* c b*`, which a terminal can hold."""
    before, after, bases = [], [], []
    for option in options:
        parts = option.parts if isinstance(option, Series) else [option]
        if parts and parts[0] is rule:
            after.append(_series(parts[1:]))
        elif parts and parts[-1] is rule:
            before.append(_series(parts[:-1]))
        else:
            bases.append(option)
    first, last = ([_repeat(_choice(loop))] if loop else [] for loop in (before, after))
    return _series([*first, _choice(bases), *last])


def _series(parts: Iterable[Expression]) -> Expression:
    parts = list(parts)
    return parts[0] if len(parts) == 1 else Series(parts, all(part.regular for part in parts))


def _choice(parts: list[Expression]) -> Expression:
    return Choice(parts, all(part.regular for part in parts))


def _repeat(part: Expression, least: int = 0, most: int | None = None) -> Expression:
    return Repeat([part], part.regular, least, most)
