"""xgrammar, set up for the Harmony vocabulary."""

from functools import cache

import xgrammar as xgr

from harmony_guard.protocol.vocabulary import (
    FIRST_SPECIAL,
    LOGITS_WIDTH,
    Marker,
    ordinary_tokens,
)


@cache
def compiler() -> xgr.GrammarCompiler:
    """A compiler on whose vocabulary no special token can pass for text.

    A marker's entry starts with 0xFF, which UTF-8 never holds, so only `Token(id)` matches it.
    The other special ids are blank, so nothing does. A complete grammar allows both stop
    tokens, `<|return|>` and `<|call|>`. Callers cache what they compile.
    """
    vocabulary = [*ordinary_tokens(), *[b""] * (LOGITS_WIDTH - FIRST_SPECIAL)]
    for marker in Marker:
        vocabulary[marker] = b"\xff" + marker.text.encode()
    info = xgr.TokenizerInfo(
        vocabulary, xgr.VocabType.RAW, stop_token_ids=[Marker.RETURN.value, Marker.CALL.value]
    )
    return xgr.GrammarCompiler(info, max_threads=1, cache_enabled=False)
