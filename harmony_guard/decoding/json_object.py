"""The phase for any JSON object: the arguments of every tool that is not strict.

What may follow a piece of JSON depends on little of it: the open brackets, and the lexeme in
hand. So the state here is a *skeleton*, a short text that xgrammar cannot tell from what was
written. After `{"a": 1, "b": ["x", "yes` it is `{"":[0,"x`. Skeletons recur in every call of
every turn, so their masks are asked of xgrammar once.
"""

import re
from array import array
from functools import cache, lru_cache

import xgrammar as xgr

from harmony_guard.decoding import utf8
from harmony_guard.decoding.compiler import compiler
from harmony_guard.decoding.ebnf import JSON_RULES
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker, ordinary_tokens, token_bytes

MAX_NESTING = 192
"""From this depth on, no token with a bracket is allowed. A skeleton costs its depth, and JSON
readers have limits of their own."""

_IN_STRING = b'"x'
_LEXEME = re.compile(
    rb"""(?P<closed>"(?:[^"\\]|\\.)*")
       | "(?P<open>(?:[^"\\]|\\u[0-9a-fA-F]{4}|\\[^u])*)(?P<escape>.*)
       | (?P<digits>[0-9]+)
       | (?P<space>\s+)
       | .""",
    re.VERBOSE | re.DOTALL,
)
_NESTING = re.compile(rb"[{\[]")
_NOT_PLAIN = re.compile(rb'["\\\x00-\x1f]')
_DIGITS_AS_ONE = bytes.maketrans(b"23456789", b"11111111")
_BEFORE_VALUE = {b"{": b'{"":', b"[": b"["}
_AFTER_COMMA = {b"{": b'{"":0,', b"[": b"[0,"}


class JsonObjectPhase:
    def __init__(self, closer: Marker) -> None:
        self.closer = closer
        self.tokens = array("I")
        self._plain = _plain_tokens()
        self._skeletons = [b""]

    @property
    def is_whole(self) -> bool:
        return self._skeletons[-1].rstrip() == b"{}"

    def row(self) -> rows.Bitmask:
        return _row(self._skeletons[-1], self.closer)

    def push(self, token: int) -> bool:
        if token >= FIRST_SPECIAL:
            return False
        skeleton: bytes | None = self._skeletons[-1]
        if not (self._plain[token] and self._skeletons[-1].endswith(_IN_STRING)):
            skeleton = _advance(self._skeletons[-1], _outline(token))
        if skeleton is not None:
            self._skeletons.append(skeleton)
            self.tokens.append(token)
        return skeleton is not None

    def pop(self, count: int) -> None:
        del self._skeletons[-count:], self.tokens[-count:]


def prepare() -> None:
    """Compile the grammar now, so that the first call of the first turn does not wait for it."""
    _grammar()
    _plain_tokens()


@cache
def _outline(token: int) -> bytes:
    """A token's bytes with every digit but 0 as 1, so that all numbers share their steps."""
    return token_bytes(token).translate(_DIGITS_AS_ONE)


@lru_cache(maxsize=1 << 14)
def _advance(skeleton: bytes, data: bytes) -> bytes | None:
    """The skeleton after these bytes, or None if they cannot come next."""
    written = skeleton + data
    if utf8.advance(b"", written) is None or (_is_deepest(skeleton) and _NESTING.search(data)):
        return None
    if not xgr.GrammarMatcher(_grammar()).accept_string(written):
        return None
    levels = [b""]  # What stands at the top level, then in each open object or array.
    for lexeme in _LEXEME.finditer(written):
        levels[-1] = levels[-1].rstrip()  # Whitespace counts only while its run is growing.
        text, bracket = lexeme[0], levels[-1][:1]
        if text in (b"{", b"["):
            levels[-1] = _BEFORE_VALUE.get(bracket, b"")
            levels.append(text)
        elif text in (b"}", b"]"):
            levels.pop()
            levels[-1] += b"{}"
        elif text == b",":
            levels[-1] = _AFTER_COMMA[bracket]
        else:
            levels[-1] += _shorten(lexeme)
    return b"".join(levels)


def _is_deepest(skeleton: bytes) -> bool:
    return skeleton.count(b"{") + skeleton.count(b"[") >= MAX_NESTING


def _shorten(lexeme: re.Match[bytes]) -> bytes:
    match lexeme.lastgroup:
        case "closed":
            return b'""'
        case "escape":
            unfinished = lexeme["escape"][:2].ljust(len(lexeme["escape"]), b"0")
            return _IN_STRING + (unfinished or utf8.advance(b"", lexeme["open"]) or b"")
        case "digits":
            return b"0" if lexeme[0].startswith(b"0") else b"1"
        case "space":
            return b" " * len(lexeme[0])
    return lexeme[0]


@lru_cache(maxsize=1024)  # 25 kB a row
def _row(skeleton: bytes, closer: Marker) -> rows.Bitmask:
    matcher = xgr.GrammarMatcher(_grammar())
    matcher.accept_string(skeleton)
    row = rows.blank()
    matcher.fill_next_token_bitmask(row)
    # xgrammar lets encoded surrogates into strings, and this also removes its stop tokens.
    pending = utf8.advance(b"", skeleton) or b""
    row &= utf8.tables().valid[utf8.STATES.index(pending)]
    if _is_deepest(skeleton):
        row &= ~_nesting_tokens()
    if matcher.is_completed():
        row |= rows.only(closer)
    return rows.frozen(row)


@cache
def _grammar() -> xgr.CompiledGrammar:
    return compiler().compile_grammar(JSON_RULES, root_rule_name="json_body")


@cache
def _plain_tokens() -> bytes:
    """For each token, whether it is whole characters that leave a string open."""
    following = utf8.tables().following[utf8.BOUNDARY]
    return bytes(
        following[token] == utf8.BOUNDARY and not _NOT_PLAIN.search(data)
        for token, data in enumerate(ordinary_tokens())
    )


@cache
def _nesting_tokens() -> rows.Bitmask:
    return rows.where(_NESTING.search)
