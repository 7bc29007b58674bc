"""llguidance, set up for the Harmony vocabulary. Nothing else here imports it."""

import threading
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from harmony_guard.decoding import rows
from harmony_guard.decoding.constraints import lark
from harmony_guard.decoding.constraints.refusal import Budget, Refusal
from harmony_guard.decoding.constraints.terms import NOTHING, Term
from harmony_guard.protocol.vocabulary import (
    FIRST_SPECIAL,
    LOGITS_WIDTH,
    Marker,
    encode_text,
    ordinary_tokens,
)

# These cap the work of each step, which runs on the scheduler's thread, and a matcher's memory.
_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    step_max_items=500_000,
    step_lexer_fuel=500_000,
    max_lexer_states=100_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
_ORDINARY = rows.frozen(rows.of(range(FIRST_SPECIAL)))
_TRIAL_STEPS = 500
"""What it costs, beyond writing a term, to compile it and compute a mask."""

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
def _tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary()))


class Program:
    """A compiled grammar, left at its start. Matchers are copies, so it never grows."""

    def __init__(self, start: lark.Symbol, budget: Budget) -> None:
        source = lark.write(start, budget)
        with _tokenizer_lock:
            tokenizer = _tokenizer()
        self._start = LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        if self._start.is_error():
            raise Refusal(_failure(self._start))
        self.size = 60_000 + 100 * len(source)

    def matcher(self) -> "_Matcher":
        return _Matcher(self._start.deep_copy())

    def can_start(self) -> bool:
        """Whether it matches any text that is not empty. Refuses if the first step is too dear."""
        engine, row = self._start.deep_copy(), rows.blank()
        engine.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
        if engine.is_error() and not engine.get_error().startswith("NoExtension"):
            raise Refusal(_failure(engine))
        return bool((row & _ORDINARY).any())


def settle(term: Term, budget: Budget) -> Term:
    """`term`, or `NOTHING` if it turns out to match no text that is not empty."""
    if term is NOTHING:
        return term
    budget.spend(_TRIAL_STEPS)
    return term if Program(term, budget).can_start() else NOTHING


def _failure(engine: LLMatcher) -> str:
    return f"it is too complex to match: {engine.get_error().splitlines()[0][:200]}"


class _Matcher:
    def __init__(self, engine: LLMatcher) -> None:
        self._engine = engine
        self._stale_mask = False

    def fill(self, row: rows.Row) -> None:
        if row.shape != (rows.WORDS,) or not row.flags.carray:
            raise ValueError(f"a row must be {rows.WORDS} contiguous, writable words")
        self._engine.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
        self._stale_mask = False
        if self._engine.is_error():
            raise RuntimeError(_failure(self._engine))
        row &= _ORDINARY

    def accept(self, token: int) -> bool:
        if not 0 <= token < FIRST_SPECIAL:
            return False
        # llguidance keeps its last mask through a rollback, and would serve it again at the
        # same depth of a different text. Computing one here replaces it.
        if self._stale_mask:
            self._engine.compute_bitmask()
            self._stale_mask = False
        return self._engine.try_consume_tokens([token]) == 1

    def rollback(self, count: int) -> None:
        if count:
            self._engine.rollback(count)
            self._stale_mask = True

    @property
    def complete(self) -> bool:
        return self._engine.is_accepting()
