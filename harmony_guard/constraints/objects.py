"""The members of a JSON object, from its opening brace to its closing one."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from harmony_guard.constraints.lark import Rule, Symbol, separated
from harmony_guard.constraints.limits import MAX_COUNTED_MEMBERS, RULE_BITS
from harmony_guard.constraints.refusal import Fuel
from harmony_guard.constraints.terms import literal

_CLOSE = literal("}")

_ALWAYS = "ge(_, 0)"
"""llguidance refuses a rule that, once pruned, ignores its parameter."""

_Runs = dict[int, Symbol | None]
"""Runs of members, by how many they hold. The run of none has no symbol."""


class Members(NamedTuple):
    named: Sequence[tuple[Rule, bool]]
    """In the schema's order, each with whether it is required."""
    other: Rule
    """A member of any other name. Such names may repeat, so they count once towards `least`."""
    least: int
    most: int | None
    comma: Rule

    def in_any_order(self, fuel: Fuel) -> Rule | None:
        """Each named member at most once. None if a rule's parameter is too small for that.

        The parameter has a bit for each name, the required ones first, and then a count of the
        members that are not required.
        """
        comma, other = self.comma, self.other
        required = [member for member, needed in self.named if needed]
        optional = [member for member, needed in self.named if not needed]
        fewest = max(self.least - len(required), 0)
        room = None if self.most is None else self.most - len(required)
        if room is not None and room < fewest:
            return Rule()
        if not other.productions and room and room >= len(optional):
            room = None
        max_counted = room and min(room, MAX_COUNTED_MEMBERS)
        bits, width = len(self.named), max(fewest, max_counted or 0).bit_length()
        if not bits or bits + width > RULE_BITS:
            return None
        fuel.spend(5 * bits)
        count = f"[{bits}:{bits + width}]"
        has_room = [f"lt({count}, {max_counted})"] if max_counted else []

        # The brace is inside the recursion, so that its rules are completed only once.
        first, rest = Rule(), Rule(parameter=True)
        if not required and not fewest:
            first.add(_CLOSE)
        is_whole = f"is_ones([0:{len(required)}])" if required else _ALWAYS
        may_close = [is_whole, f"ge({count}, {fewest})"] if fewest else [is_whole]
        needs = [self.in_order(fuel)] if fewest else required
        rest.add(_CLOSE, template="{}" + _when(*may_close), needs=needs)

        # Unless they are counted, other members come in a loop, which costs less than recursion.
        after = rest
        if other.productions and room is None:
            others = separated(other, comma)
            bump = f"incr({count})" if width else "_"
            after = _forwarding(rest, "_")
            after.add(comma, others, rest, template=f"{{}} {{}} {{}}::{bump}")
            first.add(others, rest, template=f"{{}} {{}}::{bool(width) << bits:#x}")
        counted = _forwarding(after, f"incr({count})")
        if other.productions and room and max_counted:
            first.add(other, counted, template="{} {}::0x0")
            rest.add(comma, other, counted, template="{} {} {}::_" + _when(*has_room))
            provided = _when(is_whole, f"ge({count}, {max_counted})")
            surplus = separated(other, comma, 1, room - max_counted)
            rest.add(comma, surplus, _CLOSE, template="{} {} {}" + provided, needs=needs)

        # Optional ones first. In the other order, counting them makes the optimiser panic.
        for bit, member in [*enumerate(required if room == 0 else required + optional)][::-1]:
            is_counted = width and bit >= len(required)
            then, conditions = (counted, has_room) if is_counted else (after, [])
            first.add(member, then, template=f"{{}} {{}}::{1 << bit:#x}")
            provided = _when(f"bit_clear({bit})", *conditions)
            rest.add(comma, member, then, template=f"{{}} {{}} {{}}::set_bit({bit}){provided}")
        return first

    def in_order(self, fuel: Fuel) -> Rule:
        """The named members in the schema's order, then any others."""
        named, other, least, most, comma = self
        singles: list[_Runs] = [{1: m} if needed else {0: None, 1: m} for m, needed in named]
        rule = Rule()
        enough = max(least, 1) if most is None else most + 1
        for count, run in self._runs(singles, enough, fuel).items():
            if most is not None and count > most:
                continue
            if count >= least:
                rule.add(*[run] if run else [], _CLOSE)
            if count + 1 >= least:
                others = separated(other, comma, 1, most and most - count)
                rule.add(*[run, comma] if run else [], others, _CLOSE)
        return rule

    def _runs(self, members: Sequence[_Runs], enough: int, fuel: Fuel) -> _Runs:
        """Join members by halves, which keeps the rules shallow. Counts stop at `enough`."""
        if len(members) <= 1:
            return members[0] if members else {0: None}
        half = len(members) // 2
        left, right = (self._runs(each, enough, fuel) for each in (members[:half], members[half:]))
        fuel.spend(len(left) * len(right))
        runs: dict[int, Rule] = {}
        for (a, first), (b, second) in product(left.items(), right.items()):
            parts = [first, self.comma, second] if first and second else [first or second]
            if a + b:
                runs.setdefault(min(a + b, enough), Rule()).add(*filter(None, parts))
        return {0: None, **runs} if 0 in left and 0 in right else {**runs}


def _forwarding(target: Rule, argument: str) -> Rule:
    """In two productions: llguidance mishandles the arguments of a rule that has only one."""
    rule = Rule(parameter=True)
    for condition in "bit_set(0)", "bit_clear(0)":
        rule.add(target, template=f"{{}}::{argument}" + _when(condition))
    return rule


def _when(condition: str, second: str | None = None) -> str:
    return f" %if and({condition}, {second})" if second else f" %if {condition}"
