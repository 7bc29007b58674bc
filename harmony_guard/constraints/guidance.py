"""llguidance, set up for the Harmony vocabulary. Nothing else here imports it."""

import random
import threading
from functools import cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from harmony_guard.constraints import lark
from harmony_guard.constraints.limits import cpu_seconds
from harmony_guard.constraints.refusal import Fuel, Refusal
from harmony_guard.constraints.terms import NOTHING, Term
from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import (
    FIRST_SPECIAL,
    LOGITS_WIDTH,
    Marker,
    encode_text,
    ordinary_tokens,
)

_ORDINARY = rows.frozen(rows.of(range(FIRST_SPECIAL)))
_MASK_STEPS = 60
"""The fuel that a mask costs."""

_TOKENS_PER_MASK = 64
"""Only a mask renews the lexer's own allowance of work. Without any, it would reject all text."""

# Its counts miss the cost of an ambiguous grammar, which grows with the text. So a matcher also
# has an allowance of CPU time: each token adds a little to it, up to the full amount.
_SECONDS_PER_TOKEN = 0.02
_FULL_ALLOWANCE = 1.0

_tokenizer_lock = threading.Lock()


class _Vocabulary:
    """Special ids are blank, so no grammar can match one."""

    bos_token_id = None
    eos_token_id = Marker.RETURN.value

    def __init__(self) -> None:
        self.tokens = [*ordinary_tokens(), *[b""] * (LOGITS_WIDTH - FIRST_SPECIAL)]

    def __call__(self, text: str) -> list[int]:
        return encode_text(text)


@cache
def _limits(margin: int) -> LLParserLimits:
    """These cap each step's work, which runs on the scheduler's thread, and a matcher's memory."""
    return LLParserLimits(
        max_items_in_row=20_000,
        step_max_items=200_000,
        step_lexer_fuel=500_000 // margin,
        max_lexer_states=100_000,
        precompute_large_lexemes=False,
        verbose_errors=False,
    )


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary()))


@cache
def _byte_tokens() -> dict[int, int]:
    return {text[0]: token for token, text in enumerate(ordinary_tokens()[:256])}


class Program:
    """A compiled grammar, left at its start. Matchers are copies, so it never grows."""

    def __init__(self, start: lark.Symbol, fuel: Fuel, margin: int = 1) -> None:
        source = lark.write(start, fuel)
        # Encoding also raises on a lone surrogate, which llguidance would report obscurely.
        self.size = 60_000 + 100 * len(source.encode())
        with _tokenizer_lock:
            tokenizer = _tokenizer()
        self._start = LLMatcher(tokenizer, source, log_level=0, limits=_limits(margin))
        if self._start.is_error():
            raise Refusal(_failure(self._start))

    def matcher(self) -> "_Matcher":
        return _Matcher(self._start.deep_copy())

    def matches(self, text: str, fuel: Fuel) -> bool:
        fuel.spend(10 + len(text))
        matcher = self.matcher()
        return all(map(matcher.accept, encode_text(text))) and matcher.complete

    def rehearse(self, steps: int) -> bool:
        """Take a few steps, so as to refuse now what would be too dear while decoding.

        Returns whether it matches any text that is not empty.
        """
        engine, row, choices = self._start.deep_copy(), rows.blank(), random.Random(0)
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


def settle(term: Term, fuel: Fuel, steps: int = 1, margin: int = 1) -> Term:
    """`term`, or `NOTHING` if a rehearsal finds that it matches no text that is not empty.

    Args:
        margin: refuse it unless a step could cost this many times as much.
    """
    if term is NOTHING:
        return term
    fuel.spend(_MASK_STEPS * (1 + steps))
    return term if Program(term, fuel, margin).rehearse(steps) else NOTHING


def _failure(engine: LLMatcher) -> str:
    return f"it is too complex to match: {engine.get_error().splitlines()[0][:200]}"


class _Matcher:
    def __init__(self, engine: LLMatcher) -> None:
        self._engine = engine
        self._mask_due_in = _TOKENS_PER_MASK
        self._allowance = _FULL_ALLOWANCE

    def fill(self, row: rows.Bitmask) -> None:
        if row.shape != (rows.WORDS,) or not row.flags.carray:
            raise ValueError(f"a row must be {rows.WORDS} contiguous, writable words")
        started = cpu_seconds()
        self._engine.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
        self._mask_due_in = _TOKENS_PER_MASK
        self._charge(started)
        row &= _ORDINARY

    def accept(self, token: int) -> bool:
        return 0 <= token < FIRST_SPECIAL and self._consume([token])

    def accept_text(self, text: bytes) -> bool:
        """Advance by a token for each byte, or not at all."""
        return self.would_take(text) and self._consume([_byte_tokens()[byte] for byte in text])

    def _consume(self, tokens: list[int]) -> bool:
        started = cpu_seconds()
        if not self._mask_due_in:
            self._engine.compute_bitmask()
            self._mask_due_in = _TOKENS_PER_MASK
        self._mask_due_in -= 1
        accepted = self._engine.try_consume_tokens(tokens) == len(tokens)
        self._allowance += _SECONDS_PER_TOKEN if accepted else 0
        self._charge(started)
        return accepted

    def _charge(self, started: float) -> None:
        self._allowance = min(self._allowance, _FULL_ALLOWANCE) - (cpu_seconds() - started)
        if self._engine.is_error():
            raise RuntimeError(_failure(self._engine))
        if self._allowance < 0:
            raise RuntimeError("it is too complex to match: each token takes too long")

    def would_take(self, text: bytes) -> bool:
        return self._engine.validate_tokens([_byte_tokens()[byte] for byte in text]) == len(text)

    def rollback(self, count: int) -> None:
        if count:
            self._engine.rollback(count)
            # llguidance keeps its last mask through a rollback, and would serve it again at the
            # same depth of a different text. A new one replaces it.
            self._mask_due_in = 0

    @property
    def complete(self) -> bool:
        return self._engine.is_accepting()
