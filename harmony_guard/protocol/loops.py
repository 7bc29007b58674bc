"""Text that has stopped going anywhere: an exact cycle of tokens, or a wall of dots.

Honest text repeats too: a 30 by 30 grid of zeros is an exact cycle of 1,800 tokens. So a loop is
declared late, once its last `SPAN` tokens hold nothing else. In 390 recorded turns of
gpt-oss, the longest exact cycle has 38 tokens.
"""

import re
from array import array
from collections.abc import Iterable, Sequence

from harmony_guard.protocol.vocabulary import token_bytes

SPAN = 1920
MAX_PERIOD = 640
STRIDE = 64
"""A loop is declared only at lengths that this divides, so at most 1,984 tokens after its start."""

_TAIL = 16
_DOTS = re.compile(r"[\s.…⋯·。\u2024\u2025\u200b-\u200d\ufeff]*")


class LoopWatch:
    """Follows the tokens of one body. Append to `tokens`, and `review` at `next_review`."""

    def __init__(self) -> None:
        self.tokens = array("I")
        self.next_review = SPAN
        self.found_at: int | None = None

    def review(self) -> None:
        """Look for a loop, and find how long none can be declared."""
        length, tail = len(self.tokens), self.tokens[-_TAIL:]
        recent = self.tokens[-_TAIL - MAX_PERIOD : -1].tobytes()
        # A tail that is new can only stand in the first period of a loop.
        is_new = tail.tobytes() not in recent and not _is_dots(tail)
        soonest = length + SPAN - MAX_PERIOD - _TAIL if is_new else length + 1
        self.next_review = max(self.next_review, -(-soonest // STRIDE) * STRIDE)
        if not is_new and self.found_at is None and length % STRIDE == 0 and is_loop(self.tokens):
            self.found_at = length

    def pop(self, count: int) -> None:
        del self.tokens[-count:]
        length = len(self.tokens)
        self.next_review = max(SPAN, length - length % STRIDE + STRIDE)
        if self.found_at is not None and length < self.found_at:
            self.found_at = None


def is_loop(tokens: Sequence[int]) -> bool:
    """Whether the last `SPAN` of these ordinary tokens are one loop."""
    if len(tokens) < SPAN:
        return False
    window = array("I", tokens[-SPAN:])
    data = window.tobytes()
    period = data.find(data[: -MAX_PERIOD * window.itemsize], 1)
    is_cycle = period > 0 and data[period:] == data[:-period]
    return is_cycle or (_is_dots(window[:_TAIL]) and _is_dots(window))


def first_loop(tokens: Sequence[int]) -> int | None:
    """The length at which a loop would first be declared in a body."""
    watch = LoopWatch()
    while watch.found_at is None and watch.next_review <= len(tokens):
        watch.tokens.extend(tokens[len(watch.tokens) : watch.next_review])
        watch.review()
    return watch.found_at


def _is_dots(tokens: Iterable[int]) -> bool:
    text = b"".join(map(token_bytes, tokens)).decode(errors="ignore")
    return _DOTS.fullmatch(text) is not None
