"""Regular expressions as terms.

JSON Schema specifies ECMAScript's dialect, and Python's validators use `re`. They differ on
`\\d`, `\\w`, `\\s`, `.` and `$`. So a pattern has two readings: the texts that *surely* match, in
both dialects, and those that *possibly* do. Each negation swaps one for the other.
"""

import re
import sys
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from re import _parser  # type: ignore[attr-defined]
from string import ascii_letters, digits
from typing import Any

from harmony_guard.constraints import characters
from harmony_guard.constraints.characters import ALL, QUOTE, Ranges, complement, of, union
from harmony_guard.constraints.limits import MAX_COUNT, MAX_DEPTH, MAX_GRAMMAR_BYTES
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.terms import EMPTY, EVERYTHING, NOTHING, Term, concat, either

_Item = tuple[Any, Any]
"""An operator and its argument, as `re` parses them."""

_ECMASCRIPT_SPACE = " \t\n\r\f\v\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_SURELY = {"DIGIT": digits, "WORD": ascii_letters + digits + "_", "SPACE": _ECMASCRIPT_SPACE}
_POSSIBLY: dict[str, Callable[[str], bool]] = {
    "DIGIT": str.isdecimal,
    # Unicode's letters lie in some 700 ranges, which would make every step slow.
    "WORD": lambda character: character.isalnum() or character == "_" or not character.isascii(),
    "SPACE": lambda character: character.isspace() or character == "\ufeff",
}
_RESPELLABLE = re.compile(r"\\.|(?P<group>\(\?<\w+>)|\[\^?+(?P<members>(?:\\.|[^\]])+)?\]?")
_SPELLINGS = {"[^]": r"[\s\S]", "[]": "(?!)", r"\z": r"\Z"}
_STARTS = [(_parser.AT, _parser.AT_BEGINNING), (_parser.AT, _parser.AT_BEGINNING_STRING)]
_ENDS = [(_parser.AT, _parser.AT_END), (_parser.AT, _parser.AT_END_STRING)]
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_UNSUPPORTED = {
    "ASSERT": "a lookbehind, or a lookahead inside a repeat",
    "ASSERT_NOT": "a lookbehind, or a lookahead inside a repeat",
    "AT": "a word boundary, or an anchor inside a repeat",
    "GROUPREF": "a backreference",
    "SUBPATTERN": "a flag on a group",
}


def full_match(pattern: str, fuel: Fuel) -> Term:
    """Plain texts that surely match from end to end."""
    reader = _PatternReader(Pattern(pattern, fuel), characters.as_text, fuel, EMPTY)
    return reader.sequence(reader.items, EMPTY, sure=True, at_start=True)


class Pattern:
    """A regex, parsed."""

    def __init__(self, pattern: str, fuel: Fuel) -> None:
        if len(pattern) > MAX_GRAMMAR_BYTES:
            raise Refusal(f"it is longer than the limit of {MAX_GRAMMAR_BYTES} characters")
        if re.search(r"\[\^?\[:", pattern):
            raise Refusal("a POSIX class such as [[:alpha:]] is not supported")
        fuel.spend(len(pattern))
        try:
            parsed = _parse(pattern)
        except (re.error, OverflowError, ValueError) as error:
            raise Refusal(f"it is not a regex that Python can read: {error}") from None
        if parsed.state.flags & (re.MULTILINE | re.ASCII):
            raise Refusal("the flags (?m) and (?a) are not supported")
        if _depth(parsed) > MAX_DEPTH:
            raise Refusal(f"its groups are nested past the depth limit of {MAX_DEPTH}")
        if parsed.getwidth()[0] > MAX_COUNT:
            raise Refusal(f"its shortest match is longer than {MAX_COUNT} characters")
        self.items: list[_Item] = list(parsed)
        self.state, self._fuel = parsed.state, fuel

    @property
    def reach(self) -> int:
        """The longest match that takes each endless loop only once more than it must.

        No begun match needs more characters to end, and one that can take more can take any number.
        """
        return _reach(self.items)

    def shorten(self) -> None:
        """Cut the repeats at either end to their least. A search finds the same strings."""
        match self.items:
            case [(_parser.SUBPATTERN, (_, 0, 0, items))]:
                self.items = list(items)
        for end in 0, -1:
            while self.items and self.items[end][0].name in _REPEATS:
                operator, (least, _, body) = item = self.items[end]
                if _asserts(item):
                    break
                if least:
                    self.items[end] = operator, (least, least, body)
                    break
                del self.items[end]

    def take_length(self, threshold: int) -> tuple[int, int | None]:
        """Where a count of `threshold` or more only bounds the length, take it out and return it.

        `^#.{1,500}$` becomes `^#.*$`, and has from 2 to 501 characters.
        """
        items = self.items
        widths = [_parser.SubPattern(self.state, [item]).getwidth() for item in items]
        loose = [index for index, (least, most) in enumerate(widths) if least != most]
        if len(loose) == 1 and items[0] in _STARTS and items[-1] in _ENDS:
            operator, argument = items[loose[0]]
            if operator.name in _REPEATS and len(set(argument[2].getwidth())) == 1:
                least, most = (sum(each) for each in zip(*widths, strict=True))
                endless = argument[1] is _parser.MAXREPEAT
                if (least if endless else most) >= threshold:
                    items[loose[0]] = operator, (0, _parser.MAXREPEAT, argument[2])
                    return least, None if endless else most
        return 0, None

    def search(
        self, spell: Callable[[Ranges], Term], *, sure: bool = True, whole: bool = True
    ) -> Term:
        """JSON strings that hold a match anywhere.

        Args:
            whole: if false, any bytes may follow the match, so another term must end the string.
        """
        reader = _PatternReader(self, spell, self._fuel, QUOTE, whole)
        skipped = reader.before_run(sure) or spell(ALL)
        from_start = reader.sequence(self.items, reader.anything, sure, at_start=True)
        if not reader.anchored:
            return QUOTE + skipped.repeat() + from_start
        later = reader.sequence(self.items, reader.anything, sure, at_start=False)
        return QUOTE + (from_start | (skipped.repeat(1) + later))


class _PatternReader:
    def __init__(
        self,
        pattern: Pattern,
        spell: Callable[[Ranges], Term],
        fuel: Fuel,
        end: Term,
        whole: bool = True,
    ) -> None:
        self.items = pattern.items
        self.anything = spell(ALL).repeat() + end if whole else EVERYTHING
        self.anchored = False
        self._flags, self._spell, self._fuel, self._end = pattern.state.flags, spell, fuel, end

    def sequence(self, items: Sequence[_Item], rest: Term, sure: bool, at_start: bool) -> Term:
        """`items`, then `rest` to the end of the text. An assertion narrows all that follows it."""
        consuming = (index for index, item in enumerate(items) if _consumes(item))
        first = next(consuming, len(items))
        run: list[Term] = []
        for index in reversed(range(len(items))):
            if _asserts(items[index]):
                if index > first and _anchors(items[index]):
                    raise Refusal("^ is supported only at the start")
                rest = self._assertion(items[index], concat([*run[::-1], rest]), sure, at_start)
                run = []
            else:
                run.append(self._plain(items[index], sure))
        return concat([*run[::-1], rest])

    def before_run(self, sure: bool) -> Term | None:
        """If the pattern is a count of one class, a run that is too short and what breaks it.

        A search that skips only these follows one count at a time, not one from each character.
        """
        if len(self.items) != 1 or self.items[0][0].name not in _REPEATS:
            return None
        least, _, body = self.items[0][1]
        if least < 2 or len(body) != 1 or (ranges := self._class(body[0], sure)) is None:
            return None
        return self._spell(ranges).repeat(0, least - 1) + self._spell(complement(ranges))

    def _assertion(self, item: _Item, rest: Term, sure: bool, at_start: bool) -> Term:
        self._fuel.spend(10)
        match item[0].name, item[1]:
            case "AT", _parser.AT_BEGINNING | _parser.AT_BEGINNING_STRING:
                self.anchored = True
                return rest if at_start else NOTHING
            case "AT", _parser.AT_END | _parser.AT_END_STRING:
                end = self._end if sure else self._spell(of("\n")).repeat(0, 1) + self._end
                return end if rest is self.anything else end & rest
            case "ASSERT", (1, items):
                return rest & self.sequence(items, self.anything, sure, at_start)
            case "ASSERT_NOT", (1, items):
                return rest - self.sequence(items, self.anything, not sure, at_start)
            case "SUBPATTERN", (_, 0, 0, items):
                return self.sequence(items, rest, sure, at_start)
            case "BRANCH", (_, branches):
                return either(self.sequence(each, rest, sure, at_start) for each in branches)
            case "MAX_REPEAT" | "MIN_REPEAT", (0, 1, items):
                return rest | self.sequence(items, rest, sure, at_start)
        return self._plain(item, sure) + rest

    def _plain(self, item: _Item, sure: bool) -> Term:
        def row(items: Sequence[_Item]) -> Term:
            return concat(self._plain(each, sure) for each in items)

        if (ranges := self._class(item, sure)) is not None:
            return self._spell(ranges)
        match item[0].name, item[1]:
            case "SUBPATTERN", (_, 0, 0, items):
                return row(items)
            case "BRANCH", (_, branches):
                return either(map(row, branches))
            case "MAX_REPEAT" | "MIN_REPEAT", (least, most, items):
                return row(items).repeat(least, None if most is _parser.MAXREPEAT else most)
            case "FAILURE", _:
                return NOTHING
        feature = _UNSUPPORTED.get(item[0].name, "an atomic, possessive or conditional group")
        raise Refusal(f"{feature} is not supported")

    def _class(self, item: _Item, sure: bool) -> Ranges | None:
        """The characters that `item` matches, if it matches a single one."""
        match item[0].name, item[1]:
            case "LITERAL", _:
                return self._members([item], sure)
            case "NOT_LITERAL", point:
                return complement(self._members([(_parser.LITERAL, point)], not sure))
            case "IN", [(_parser.NEGATE, _), *members]:
                return complement(self._members(members, not sure))
            case "IN", members:
                return self._members(members, sure)
            case "ANY", _:
                line_ends = "\n\r\u2028\u2029" if sure else "\n"
                return ALL if self._flags & re.DOTALL else complement(of(line_ends))
        return None

    def _members(self, members: Sequence[_Item], sure: bool) -> Ranges:
        names = {argument.name for operator, argument in members if operator is _parser.CATEGORY}
        if any(name.replace("_", "_NOT_", 1) in names for name in names):
            return ALL
        ranges: list[tuple[int, int]] = []
        for operator, argument in members:
            if operator is _parser.CATEGORY:
                ranges += _category(argument.name.removeprefix("CATEGORY_"), sure)
            else:
                ranges.append(argument if operator is _parser.RANGE else (argument, argument))
            self._fuel.spend(2)
        self._fuel.spend(len(ranges))
        return _fold(union(ranges), sure) if self._flags & re.IGNORECASE else union(ranges)


def _parse(pattern: str) -> Any:
    """Python's reading, if it has one. Else the pattern may be in zod's or Pydantic's spelling."""
    try:
        return _parser.parse(pattern)
    except re.error:
        return _parser.parse(_RESPELLABLE.sub(_respell, pattern))


def _respell(match: re.Match[str]) -> str:
    if match["group"]:
        return "(?:"
    if match["members"]:
        # A dash after a category starts no range.
        return re.sub(r"(\\[dswDSW])-|\\.", lambda m: m[1] + r"\-" if m[1] else m[0], match[0])
    return _SPELLINGS.get(match[0], match[0])


@cache
def _category(name: str, sure: bool) -> Ranges:
    if name.startswith("NOT_"):
        return complement(_category(name.removeprefix("NOT_"), not sure))
    if sure:
        return of(_SURELY[name])
    ranges, start = [], 0
    for member, run in groupby(map(chr, range(sys.maxunicode + 1)), _POSSIBLY[name]):
        end = start + sum(1 for _ in run)
        if member:
            ranges.append((start, end - 1))
        start = end
    return union(ranges)


def _fold(ranges: Ranges, sure: bool) -> Ranges:
    """Add the other case. It is sure only in ASCII, which a few other letters fold into."""
    folded = list(characters.in_either_case(ranges))
    if not sure:
        folded += of("\u0130\u0131\u017f\u212a")
        if ranges and ranges[-1][1] > 0x7F:
            folded += [(0x80, sys.maxunicode), *of("IKSiks")]
    return union(folded)


def _groups(item: _Item) -> list[Any]:
    operator, argument = item
    if operator is _parser.BRANCH:
        return list(argument[1])
    last = argument[-1] if isinstance(argument, tuple) else None
    return [last] if isinstance(last, _parser.SubPattern) else []


def _contains(item: _Item, test: Callable[[_Item], bool]) -> bool:
    return test(item) or any(_contains(each, test) for group in _groups(item) for each in group)


def _asserts(item: _Item) -> bool:
    return _contains(item, lambda each: not _consumes(each))


def _anchors(item: _Item) -> bool:
    return _contains(item, _STARTS.__contains__)


def _consumes(item: _Item) -> bool:
    return item[0] not in (_parser.AT, _parser.ASSERT, _parser.ASSERT_NOT)


def _reach(items: Sequence[_Item]) -> int:
    total = 0
    for item in items:
        reach = max(map(_reach, _groups(item)), default=int(_consumes(item)))
        if item[0].name in _REPEATS:
            least, most, _ = item[1]
            reach *= least + 1 if most is _parser.MAXREPEAT else most
        total += reach
    return total


def _depth(items: Sequence[_Item]) -> int:
    return max((1 + _depth(group) for item in items for group in _groups(item)), default=0)
