"""Text that has stopped going anywhere: an exact cycle of tokens, or a wall of dots.

Honest text repeats too: a 30 by 30 grid of zeros is an exact cycle of 1,800 tokens. So a loop is
declared late, once a whole span of tokens holds nothing else. In 390 recorded turns of
gpt-oss, the longest exact cycle has 38 tokens.
"""

import math
import re
from array import array
from collections.abc import Iterable, Sequence

from harmony_guard.protocol.vocabulary import token_bytes

LEAST_SPAN = 1920
MAX_PERIOD = 640
STRIDE = 64
"""A loop is declared only at lengths that this divides."""

_TAIL = 16
_DOTS = re.compile(r"[\s.…⋯·。\u2024\u2025\u200b-\u200d\ufeff]*")


def span_for(room: int | None) -> int:
    """A turn with much room can afford to wait, and may well hold a large grid."""
    return max(LEAST_SPAN, (room or 0) // 8)


class LoopWatch:
    """Follows the tokens of one body. Append to `tokens`, and `review` at `next_review`."""

    def __init__(self) -> None:
        self.tokens = array("I")
        self.span = 0
        self.next_review = math.inf
        self.found_at: int | None = None

    def start(self, span: int) -> None:
        if not self.span:
            self.span = self.next_review = span

    def review(self) -> None:
        """Look for a loop, and find how long none can be declared."""
        length, tail = len(self.tokens), self.tokens[-_TAIL:]
        recent = self.tokens[-_TAIL - MAX_PERIOD : -1].tobytes()
        # A tail that is new can only stand in the first period of a loop.
        is_new = tail.tobytes() not in recent and not _is_dots(tail)
        soonest = length + self.span - MAX_PERIOD - _TAIL if is_new else length + 1
        self.next_review = max(self.next_review, -(-soonest // STRIDE) * STRIDE)
        is_due = not is_new and self.found_at is None and length % STRIDE == 0
        if is_due and is_loop(self.tokens, self.span):
            self.found_at = length

    def pop(self, count: int) -> None:
        del self.tokens[-count:]
        length = len(self.tokens)
        if self.span:
            self.next_review = max(self.span, length - length % STRIDE + STRIDE)
        if self.found_at is not None and length < self.found_at:
            self.found_at = None


def is_loop(tokens: Sequence[int], span: int) -> bool:
    """Whether the last `span` of these ordinary tokens are one loop."""
    if len(tokens) < span:
        return False
    window = array("I", tokens[-span:])
    data = window.tobytes()
    period = data.find(data[: -MAX_PERIOD * window.itemsize], 1)
    is_cycle = period > 0 and data[period:] == data[:-period]
    return is_cycle or (_is_dots(window[:_TAIL]) and _is_dots(window))


def first_loop(tokens: Sequence[int]) -> int | None:
    """The length at which a body first ends in a loop of the least span."""
    watch = LoopWatch()
    watch.start(LEAST_SPAN)
    while watch.found_at is None and watch.next_review <= len(tokens):
        watch.tokens.extend(tokens[len(watch.tokens) : int(watch.next_review)])
        watch.review()
    return watch.found_at


def _is_dots(tokens: Iterable[int]) -> bool:
    text = b"".join(map(token_bytes, tokens)).decode(errors="ignore")
    return _DOTS.fullmatch(text) is not None
