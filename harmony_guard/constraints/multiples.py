"""`multipleOf`, which is checked outside the grammar: a lexer would need a state per remainder.

llguidance's own refuses `-3000`, `1e6` and `1000.0` as multiples of 1000, and any step near 2^31.

Where a multiple can stand, the grammar accepts a *probe* that names its step. When a number
begins, the matcher tries the probes, and holds the number back for as long as it can become a
multiple. When it ends, the grammar is given a *tag* that names the steps which divide it, and
then the number. A multiple needs a tag with its step. Any other number skips the tag.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from harmony_guard.constraints.interface import Layer, TextMatcher
from harmony_guard.constraints.lark import Rule
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.steps import Step
from harmony_guard.constraints.terms import literal, regex
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import encode_text, ordinary_tokens

# No JSON text holds these.
_PROBE, _OPEN_TAG, _CLOSE_TAG = b"\x02", b"\x03", b"\x04"
_NAMES = regex(r"[^\x04]*")
TAG = literal(_OPEN_TAG.decode()) + _NAMES + literal(_CLOSE_TAG.decode())
_NUMERAL = regex("[-0-9][-+0-9.eE]*")
_IN_NUMBER = b"0123456789.eE+-"
_QUOTE, _BACKSLASH = b'"\\'


class Multiples:
    """The steps of one schema."""

    def __init__(self, fuel: Fuel) -> None:
        self._fuel = fuel
        self.names: dict[Step, bytes] = {}

    def rule(self, step: Step) -> Rule:
        limit = self._fuel.limits.steps
        if not step.can_start(b"") and not step.can_start(b"-"):
            return Rule()
        if step not in self.names and len(self.names) == limit:
            raise Refusal(f"the schema has over {limit} steps that differ in size or bounds")
        name = self.names.setdefault(step, chr(0x10000 + len(self.names)).encode())
        tag = TAG & (_NAMES + literal(name.decode()) + regex(".*"))
        rule = Rule([tag, _NUMERAL], [literal((_PROBE + name).decode())])
        # A token can hold more than the sign, so the grammar's own mask must allow it.
        return rule.add(literal("-" + _PROBE.decode())) if step.can_start(b"-") else rule


class _Tokens(NamedTuple):
    unmarked: rows.Bitmask
    ending: rows.Bitmask
    """Those that cannot continue a number."""
    digits: list[npt.NDArray[np.int64]]
    """By length and value. A token that holds a digit is just one to three digits."""
    signs: dict[bytes, int]
    """What else a numeral may hold, after its first digit."""
    probe: int


@cache
def _tokens() -> _Tokens:
    digits = [[encode_text(f"{value:0{n}}")[0] for value in range(10**n)] for n in range(4)]
    return _Tokens(
        rows.where(lambda text: _PROBE not in text and _OPEN_TAG not in text),
        rows.where(lambda text: text[0] not in _IN_NUMBER),
        list(map(np.array, digits)),
        {sign.encode(): encode_text(sign)[0] for sign in ".eE+-"},
        *encode_text(_PROBE.decode()),
    )


def multiples_layer(names: dict[Step, bytes]) -> Layer:
    return partial(_MultipleMatcher, names=names, tokens=_tokens())


class _State(NamedTuple):
    held: bytes = b""
    steps: tuple[Step, ...] = ()
    """Those of which `held` can still become a multiple."""
    fed: int = 0
    """How many times the grammar has advanced."""
    in_string: bool = False
    """No probe is tried there: one that fails costs a mask, which a `pattern` makes slow."""
    in_escape: bool = False


class _MultipleMatcher:
    def __init__(self, grammar: TextMatcher, names: dict[Step, bytes], tokens: _Tokens) -> None:
        self._grammar, self._names, self._tokens = grammar, names, tokens
        self._states = [_State()]

    def fill(self, row: rows.Bitmask) -> None:
        held, steps, *_ = self._states[-1]
        if not held:
            self._grammar.fill(row)
            steps = self._steps_after(b"") if rows.allows(row, self._tokens.probe) else ()
        else:
            row[:] = self._mask_after(held)
            if tag := self._tag():
                row |= self._mask_after(tag + held) & self._tokens.ending
        if steps:
            row |= self._digits(held, steps)
        row &= self._tokens.unmarked

    def accept(self, token: int) -> bool:
        is_text = rows.allows(self._tokens.unmarked, token)
        return is_text and self._advance(ordinary_tokens()[token], token)

    def accept_text(self, text: bytes) -> bool:
        return self._advance(text, None)

    def would_take(self, text: bytes) -> bool:
        tag = b"" if text[0] in _IN_NUMBER else self._tag()
        return self._grammar.would_take(tag + self._states[-1].held + text)

    def rollback(self, count: int) -> None:
        self._grammar.rollback(self._states[-1].fed - self._states[-1 - count].fed)
        del self._states[len(self._states) - count :]

    @property
    def complete(self) -> bool:
        if not (held := self._states[-1].held):
            return self._grammar.complete
        if not self._grammar.accept_text(self._tag() + held):
            return False
        is_complete = self._grammar.complete
        self._grammar.rollback(1)
        return is_complete

    def _advance(self, piece: bytes, token: int | None) -> bool:
        held, steps, fed, in_string, in_escape = self._states[-1]
        for byte in piece:
            in_string ^= byte == _QUOTE and not in_escape
            in_escape = byte == _BACKSLASH and not in_escape
        if held and piece[0] in _IN_NUMBER:
            text, held = b"", held + piece
        else:
            start = 0 if piece.isdigit() else len(piece.removesuffix(b"-"))
            text, held = self._tag() + held + piece[:start], piece[start:]
            steps = self._steps_after(text) if held and not in_string else ()
        if not (steps := tuple(step for step in steps if step.can_start(held))):
            text, held = text + held, b""
        if text == piece and token is not None:
            accepted = self._grammar.accept(token)
        else:
            accepted = not text or self._grammar.accept_text(text)
        if accepted:
            self._states.append(_State(held, steps, fed + bool(text), in_string, in_escape))
        return accepted

    def _steps_after(self, text: bytes) -> tuple[Step, ...]:
        probe, takes = text + _PROBE, self._grammar.would_take
        names = self._names if takes(probe) else {}
        return tuple(step for step, name in names.items() if takes(probe + name))

    def _tag(self) -> bytes:
        held, steps, *_ = self._states[-1]
        names = b"".join(self._names[step] for step in steps if step.matches(held))
        return names and _OPEN_TAG + names + _CLOSE_TAG

    def _mask_after(self, text: bytes) -> rows.Bitmask:
        row = rows.blank()
        if self._grammar.accept_text(text):
            self._grammar.fill(row)
            self._grammar.rollback(1)
        return row

    def _digits(self, held: bytes, steps: tuple[Step, ...]) -> rows.Bitmask:
        """The tokens that lead on to a multiple."""
        allowed = np.zeros(32 * rows.WORDS, np.bool_)
        for step in steps:
            for sign, token in self._tokens.signs.items() if held else ():
                allowed[token] |= step.can_start(held + sign)
            for length, values in step.next_digits(held):
                allowed[self._tokens.digits[length][values]] = True
        return rows.pack(allowed)
