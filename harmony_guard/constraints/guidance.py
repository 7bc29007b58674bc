"""llguidance, set up for the Harmony vocabulary. Nothing else here imports it."""

import random
import re
import sys
import threading
from array import array
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from harmony_guard.constraints import lark
from harmony_guard.constraints.interface import Layer, Matcher
from harmony_guard.constraints.lengths import LONG
from harmony_guard.constraints.limits import LEXER_CACHE_BYTES, MAX_WHITESPACE, cpu_seconds
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.terms import NOTHING, Term
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import (
    FIRST_SPECIAL,
    LOGITS_WIDTH,
    Marker,
    encode_text,
    ordinary_tokens,
    token_bytes,
)

_ORDINARY = rows.frozen(rows.of(range(FIRST_SPECIAL)))
_MASK_STEPS = 60
"""The fuel that a mask costs."""

_TOKENS_PER_MASK, _TOKENS_PER_REPLAYED_MASK = 64, 512
"""Only computing a mask refills the lexer's fuel. With no fuel, it rejects all text."""

# llguidance's limits miss the cost of an ambiguous grammar, which grows with the text. So a
# matcher also has a budget of CPU time, which each token tops up.
_SECONDS_PER_TOKEN = 0.02
_MAX_SECONDS = 1.0

_LEXER_FUEL = 500_000
_GROWTH, _LEXER_STATES = 6, 100_000
_STATES_PER_COUNT, _LEAST_COUNT = 12, 32
"""A first lexer has room to count a string's characters up to `LONG`, with all their escapes."""
_COUNT = re.compile(r"(?<=T)\d+\{\d+,(\d+)")
_STATE_BYTES = 2000
"""The most that was measured, with all of ASCII told apart. A third of it is usual."""

_SCRATCH = rows.blank()
"""For the masks that are computed only for their side effect."""

_T = TypeVar("_T")
_lock, _tokenizer_lock = threading.Lock(), threading.Lock()


class _Vocabulary:
    """Special ids are blank, so no grammar can match one."""

    bos_token_id = None
    eos_token_id = Marker.RETURN.value

    def __init__(self) -> None:
        self.tokens = [*ordinary_tokens(), *[b""] * (LOGITS_WIDTH - FIRST_SPECIAL)]

    def __call__(self, text: str) -> list[int]:
        return encode_text(text)


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary()))


@cache
def _byte_tokens() -> dict[int, int]:
    return {text[0]: token for token, text in enumerate(ordinary_tokens()[:256])}


class _Lexer(NamedTuple):
    start: LLMatcher
    states: int
    """The most that it may build."""
    size: int


_lexers: LRUCache["Program", _Lexer] = LRUCache(LEXER_CACHE_BYTES, lambda lexer: lexer.size)


class Program:
    """A grammar's text. Its matchers share a lexer, which is a hundred times as large.

    A lexer builds its states as they are needed, and cannot tell how many it has. So the cache
    counts all that it may build. Once it is past that limit, its matchers move to a larger one.
    """

    def __init__(self, start: lark.Symbol, fuel: Fuel, margin: int = 1) -> None:
        self._source, self.limits, self._margin = lark.write(start, fuel), fuel.limits, margin
        # Encoding also raises on a lone surrogate, which llguidance would report obscurely.
        self.size = max(len(self._source.encode()), sys.getsizeof(self._source))
        self.layers: list[Layer] = []
        """Around each matcher, from the inside out."""

    def lexer(self) -> _Lexer:
        with _lock:
            known = _lexers.get(self)
        if known:
            return known
        counts = set(map(int, _COUNT.findall(self._source))) - {MAX_WHITESPACE}
        count = min(max([_LEAST_COUNT, *counts]), LONG)
        return self.renew(_STATES_PER_COUNT * count + self.size // 16)

    def renew(self, states: int, text_bytes: int = 0) -> _Lexer:
        states = min(states, _LEXER_STATES)
        states += self.limits.states_per_byte * text_bytes
        lexer = _Lexer(self._start(states), states, 100 * self.size + _STATE_BYTES * states)
        with _lock:
            _lexers.pop(self, None)
            if lexer.size <= _lexers.maxsize / 4:  # A larger one stays with its matcher.
                _lexers[self] = lexer
        return lexer

    def _start(self, states: int) -> LLMatcher:
        lexer_fuel = _LEXER_FUEL * self.limits.token_factor
        limits = LLParserLimits(
            max_items_in_row=20_000,
            step_max_items=200_000,
            initial_lexer_fuel=2 * lexer_fuel,
            step_lexer_fuel=lexer_fuel // self._margin,
            max_lexer_states=states,
            precompute_large_lexemes=False,
            verbose_errors=False,
        )
        with _tokenizer_lock:
            tokenizer = _tokenizer()
        return LLMatcher(tokenizer, self._source, log_level=0, limits=limits)

    def matcher(self) -> Matcher:
        matcher: Matcher = _Matcher(self)
        for layer in self.layers:
            matcher = layer(matcher)
        return matcher

    def matches(self, text: str, fuel: Fuel) -> bool:
        fuel.spend(10 + len(text))
        matcher = self.matcher()
        return all(map(matcher.accept, encode_text(text))) and matcher.complete

    def dry_run(self, steps: int) -> bool:
        """Decode a few tokens, to refuse now what would cost too much later.

        Returns whether it matches any text that is not empty.
        """
        engine, row, choices = self._start(_LEXER_STATES), rows.blank(), random.Random(0)
        for step in range(steps):
            engine.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
            if engine.is_error() and not engine.get_error().startswith("NoExtension"):
                raise Refusal(_failure(engine))
            row &= _ORDINARY
            if not len(words := np.flatnonzero(row)):
                return step > 0
            word = int(choices.choice(words))
            engine.consume_token(32 * word + int(row.view(np.uint32)[word]).bit_length() - 1)
        return True


def check_cost(term: Term, fuel: Fuel, steps: int = 1, margin: int = 1) -> Term:
    """`term`, or `NOTHING` if a dry run finds that it matches no text that is not empty.

    Args:
        margin: refuse it unless a step could cost this many times as much.
    """
    if term is NOTHING:
        return term
    fuel.spend(_MASK_STEPS * (1 + steps))
    return term if Program(term, fuel, margin).dry_run(steps) else NOTHING


def _failure(engine: LLMatcher) -> str:
    return f"it is too complex to match: {engine.get_error().splitlines()[0][:200]}"


class _Matcher:
    def __init__(self, program: Program) -> None:
        self._program, self._lexer = program, program.lexer()
        self._engine = self._lexer.start.deep_copy()
        self._tokens, self._starts = array("I"), array("I")
        self._mask_due_in = _TOKENS_PER_MASK
        self._seconds_left = _MAX_SECONDS

    def fill(self, row: rows.Bitmask) -> None:
        if row.shape != (rows.WORDS,) or not row.flags.carray:
            raise ValueError(f"a row must be {rows.WORDS} contiguous, writable words")
        self._run(self._mask, row)
        row &= _ORDINARY

    def accept(self, token: int) -> bool:
        return 0 <= token < FIRST_SPECIAL and self._accept([token])

    def accept_text(self, text: bytes) -> bool:
        return self.would_take(text) and self._accept([_byte_tokens()[byte] for byte in text])

    def would_take(self, text: bytes) -> bool:
        return self._run(self._validate, [_byte_tokens()[byte] for byte in text])

    def rollback(self, count: int) -> None:
        if count:
            self._engine.rollback(len(self._tokens) - self._starts[-count])
            del self._tokens[self._starts[-count] :], self._starts[-count:]
            # llguidance keeps its last mask through a rollback, and would serve it again at the
            # same depth of a different text. A new one replaces it.
            self._mask_due_in = 0

    @property
    def complete(self) -> bool:
        return self._engine.is_accepting()

    def _accept(self, tokens: list[int]) -> bool:
        if accepted := self._run(self._consume, tokens):
            self._starts.append(len(self._tokens))
            self._tokens.extend(tokens)
            self._seconds_left = min(self._seconds_left + _SECONDS_PER_TOKEN, _MAX_SECONDS)
        return accepted

    def _run(self, step: Callable[[_T], bool], argument: _T) -> bool:
        """Take one step. If the lexer is exhausted, retry with a newer one."""
        started, is_last = cpu_seconds(), False
        answer = step(argument)
        while self._engine.is_error():
            if is_last or self._seconds_left < 0 or "lexer error" not in self._engine.get_error():
                self._seconds_left = -1
                raise RuntimeError(_failure(self._engine))
            spent, self._lexer = self._lexer, self._program.lexer()
            if self._lexer is spent or self._lexer.states < spent.states:
                size = sum(map(len, map(token_bytes, self._tokens)))
                self._lexer = self._program.renew(_GROWTH * spent.states, size)
                is_last = _GROWTH * spent.states >= _LEXER_STATES
            self._replay()
            answer = step(argument)
        self._seconds_left -= (cpu_seconds() - started) / self._program.limits.token_factor
        if self._seconds_left < 0:
            raise RuntimeError("it is too complex to match: each token takes too long")
        return answer

    def _replay(self) -> None:
        """The text alone needs far fewer lexer states than its masks did."""
        self._engine = self._lexer.start.deep_copy()
        for index in range(0, len(self._tokens), _TOKENS_PER_REPLAYED_MASK):
            tokens = self._tokens[index : index + _TOKENS_PER_REPLAYED_MASK].tolist()
            is_taken = self._engine.try_consume_tokens(tokens) == len(tokens)
            self._mask(_SCRATCH)
            if not is_taken and not self._engine.is_error():
                raise RuntimeError("the text so far could not be replayed")

    def _mask(self, row: rows.Bitmask) -> bool:
        self._engine.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
        self._mask_due_in = _TOKENS_PER_MASK
        return True

    def _consume(self, tokens: list[int]) -> bool:
        if not self._mask_due_in:
            self._mask(_SCRATCH)
        self._mask_due_in -= 1
        return self._confirmed(self._engine.try_consume_tokens(tokens) == len(tokens))

    def _validate(self, tokens: list[int]) -> bool:
        return self._confirmed(self._engine.validate_tokens(tokens) == len(tokens))

    def _confirmed(self, answer: bool) -> bool:
        """An exhausted lexer rejects anything new, and only a mask reveals the error."""
        if not answer:
            self._mask(_SCRATCH)
        return answer
