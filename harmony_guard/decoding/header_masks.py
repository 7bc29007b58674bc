"""Which tokens may follow a piece of a header.

Compiling costs xgrammar about 0.1 ms for each function name, and every request may bring new
ones. So its grammar has one stand-in token where a function's `.NAME` goes, and is shared by all
sets of functions. The tokens that spell a name are looked up among the names. This is exact
because no token reaches across either end of `.NAME`, which a test checks.
"""

import re
from bisect import bisect_left
from functools import lru_cache
from itertools import takewhile

import xgrammar as xgr

from harmony_guard.decoding.compiler import compiler
from harmony_guard.decoding.ebnf import header_grammar
from harmony_guard.decoding.header_lengths import to_bytes
from harmony_guard.protocol import forms, rows
from harmony_guard.protocol.spec import Recipients
from harmony_guard.protocol.vocabulary import Marker, token_ids

SYMBOLS = {marker.value: to_bytes(marker.symbol) for marker in Marker}
_MARKERS = {symbol: token for token, symbol in SYMBOLS.items()}
_ANY_MARKER = b"".join(_MARKERS)
_MARKER_OR_TEXT = re.compile(b"[%s]|[^%s]+" % (_ANY_MARKER, _ANY_MARKER))

_NAME = Marker.END
"""Stands for a function's `.NAME`. No header holds this marker itself."""
_AROUND_NAME = re.compile(
    b"(.*%s)([.][^ %s]*)(.*)" % (to_bytes(forms.TO + forms.FUNCTIONS), _ANY_MARKER), re.DOTALL
)


class HeaderMasks:
    def __init__(self, may_answer: bool, recipients: Recipients) -> None:
        functions = [name for name in recipients.names if name.startswith(forms.FUNCTION_PREFIX)]
        others = [name for name in recipients.names if not name.startswith(forms.FUNCTION_PREFIX)]
        if recipients.is_open:
            functions, others = [], list(recipients.names)
        elif forms.FUNCTIONS in recipients.namespaces:
            functions = []
        elif functions:
            others.append(forms.FUNCTIONS + _NAME.symbol)
        self._names = sorted(name.removeprefix(forms.FUNCTIONS).encode() for name in functions)
        self._shape = may_answer, recipients._replace(names=tuple(others))
        _grammar(*self._shape)  # Now, and not in the middle of a turn.

    def after(self, written: bytes) -> rows.Bitmask:
        parts = _AROUND_NAME.fullmatch(written) if self._names else None
        if parts is None:
            row = _ask(self._shape, written)
            if rows.allows(row, _NAME):
                return rows.frozen(row & ~rows.only(_NAME) | self._spelling(b""))
            return row
        before, name, rest = parts.groups()
        if rest:
            return _ask(self._shape, before + SYMBOLS[_NAME] + rest)
        row = self._spelling(name)
        if self._names[bisect_left(self._names, name)] == name:
            row |= _ask(self._shape, before + SYMBOLS[_NAME])
        return rows.frozen(row)

    def admits(self, written: bytes) -> bool:
        """Whether some header starts so. This builds no mask."""
        parts = _AROUND_NAME.fullmatch(written) if self._names else None
        if parts is None:
            return _admits(self._shape, written)
        before, name, rest = parts.groups()
        nearest = self._names[min(bisect_left(self._names, name), len(self._names) - 1)]
        is_known = nearest == name if rest else nearest.startswith(name)
        return is_known and _admits(self._shape, before + SYMBOLS[_NAME] + rest)

    def _spelling(self, start: bytes) -> rows.Bitmask:
        """The tokens that go on from `start` within some name."""
        later = self._names[bisect_left(self._names, start) :]
        pieces = {
            name[len(start) : end]
            for name in takewhile(lambda name: name.startswith(start), later)
            for end in range(len(start) + 1, len(name) + 1)
        }
        return rows.of(map(token_ids().__getitem__, token_ids().keys() & pieces))


@lru_cache(maxsize=256)
def _grammar(may_answer: bool, recipients: Recipients) -> xgr.CompiledGrammar:
    return compiler().compile_grammar(header_grammar(may_answer, recipients))


def _match(shape: tuple[bool, Recipients], written: bytes) -> xgr.GrammarMatcher | None:
    matcher = xgr.GrammarMatcher(_grammar(*shape))
    fits = all(
        matcher.accept_token(_MARKERS[piece]) if piece in _MARKERS else matcher.accept_string(piece)
        for piece in _MARKER_OR_TEXT.findall(written)
    )
    return matcher if fits else None


@lru_cache(maxsize=4096)
def _admits(shape: tuple[bool, Recipients], written: bytes) -> bool:
    return _match(shape, written) is not None


@lru_cache(maxsize=1024)  # 25 kB a row
def _ask(shape: tuple[bool, Recipients], written: bytes) -> rows.Bitmask:
    matcher, row = _match(shape, written), rows.blank()
    assert matcher is not None, "a mask is asked for only after what the grammar admits"
    matcher.fill_next_token_bitmask(row)
    return rows.frozen(row)
