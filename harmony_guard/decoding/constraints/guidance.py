"""llguidance, set up for the Harmony vocabulary."""

from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from harmony_guard.decoding.constraints.interface import Refusal
from harmony_guard.decoding.rows import Row
from harmony_guard.protocol.vocabulary import (
    FIRST_SPECIAL,
    LOGITS_WIDTH,
    Marker,
    encode_text,
    ordinary_tokens,
)

_LIMITS = LLParserLimits(verbose_errors=False)


class _Vocabulary:
    bos_token_id = None
    eos_token_id = Marker.RETURN.value

    def __init__(self) -> None:
        self.tokens = [*ordinary_tokens(), *[b""] * (LOGITS_WIDTH - FIRST_SPECIAL)]

    def __call__(self, text: str) -> list[int]:
        return encode_text(text)


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary()))


class Lark:
    def __init__(self, source: str) -> None:
        self._start = LLMatcher(_tokenizer(), source, log_level=0, limits=_LIMITS)
        if self._start.is_error():
            raise Refusal(self._start.get_error())
        self.size = 100_000

    def matcher(self) -> "_Matcher":
        return _Matcher(self._start.deep_copy())


class _Matcher:
    def __init__(self, engine: LLMatcher) -> None:
        self._engine = engine

    def fill(self, row: Row) -> None:
        self._engine.unsafe_compute_mask_ptr(row.ctypes.data, row.nbytes)
        if self._engine.is_error():
            raise RuntimeError(self._engine.get_error())

    def accept(self, token: int) -> bool:
        return 0 <= token < FIRST_SPECIAL and self._engine.try_consume_tokens([token]) == 1

    def rollback(self, count: int) -> None:
        self._engine.rollback(count)

    @property
    def complete(self) -> bool:
        return self._engine.is_accepting()
