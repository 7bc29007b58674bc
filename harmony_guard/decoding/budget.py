"""When reasoning must end, so that the turn still reaches its answer.

    0                      deadline                          max_tokens
    | reasoning, preambles | closing | header | reserve ...... |

Positions count generated tokens. The budget only closes reasoning and preambles, and shortens
headers. It never closes an answer or a call: one that is cut stays visibly cut. Nor does it close
`commentary` where that may be the answer. Wherever it is on, reasoning that has fallen into a
loop is closed too.
"""

import math
from collections.abc import Sequence

from harmony_guard.decoding.header_lengths import header_lengths
from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.faults import BUDGET, FaultKind
from harmony_guard.protocol.forms import TO, Channel
from harmony_guard.protocol.loops import STRIDE, is_loop, span_for
from harmony_guard.protocol.policy import NO_POLICY, Policy
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker

_CHARACTER = 4
"""The most tokens that one character can take."""
_REASONING_HEADER = 3


def default_reserve(max_tokens: int) -> int:
    """An eighth of the room, or more of a small one. docs/benchmarks.md gives the trade."""
    small = max(_CHARACTER, min(max_tokens // 4, 32))
    return max(small, min(max_tokens // 8, 1024))


class Budget:
    def __init__(self, spec: TurnSpec, policy: Policy = NO_POLICY) -> None:
        self._spares = policy.answers_on_commentary(spec) and policy.shows_preambles(spec)
        self._thinking = math.inf if spec.thinking_budget is None else spec.thinking_budget
        self._deadline = self.last_header_end = math.inf
        """`last_header_end` leaves the answer or the call at least one whole character."""
        self.loop_span: int | None = None
        if spec.max_tokens is None or spec.answer_reserve == 0:
            return
        self.loop_span = span_for(spec.max_tokens)
        reserve = spec.answer_reserve or default_reserve(spec.max_tokens)
        header = header_lengths(spec.may_answer, spec.may_call).shortest_last
        # Closing takes the rest of an open character and <|end|>: a character's worth at most.
        self._deadline = spec.max_tokens - reserve - header - _CHARACTER
        self.last_header_end = spec.max_tokens - min(reserve, _CHARACTER)

    def reasoning_end(self, start: int, spent: float) -> float:
        """Where reasoning that starts at `start` must close, after `spent` earlier tokens."""
        return min(self._deadline, start + self._thinking - spent)

    def reasoning_header_end(self, spent: float) -> float:
        """Where a reasoning header must be finished, if the message is to hold any text."""
        return self._deadline - 1 if spent < self._thinking else -math.inf

    def fits_reasoning(self, start: int, spent: float) -> bool:
        """Whether reasoning can still open, if its `<|channel|>` stands at `start`."""
        return start + _REASONING_HEADER <= self.reasoning_header_end(spent)

    def spares_commentary(self, opened: int, spent: float) -> bool:
        """Whether it leaves alone such a message, whose header starts at `opened`.

        Not once the deadline or a loop has closed reasoning: the reserve is then for the call.
        """
        return self._spares and max(opened, 0) <= self._deadline and spent < math.inf

    def first_cut(
        self, tokens: Sequence[int], written: Sequence[int] = ()
    ) -> tuple[str, int] | None:
        """Why and where the budget closed or skipped reasoning, if it did, in a guarded turn.

        `written` is what the prompt held of the turn's first message.
        """
        start = spent = opened = 0
        header = ""
        if Marker.MESSAGE in written:
            start = written.index(Marker.MESSAGE) + 1 - len(written)
            if _is_last(header := spell(written[: len(written) + start])):
                return None
        elif not self.fits_reasoning(0, 0):
            return BUDGET, 0
        for position, token in enumerate(tokens):
            if token < FIRST_SPECIAL:
                continue
            if token == Marker.MESSAGE:
                start = position + 1
                header = spell([*(() if opened else written), *tokens[opened:position]])
                if _is_last(header):
                    return None
            elif token == Marker.END:
                is_spared = Channel.COMMENTARY in header and self.spares_commentary(opened, spent)
                if position >= self.reasoning_end(start, spent) and not is_spared:
                    return BUDGET, position
                text = [*(written[start:] if start < 0 else ()), *tokens[max(0, start) : position]]
                span = self.loop_span
                if span and is_loop(text[: len(text) - len(text) % STRIDE], span):
                    return FaultKind.LOOP, position
                opened, spent = position + 1, spent if is_spared else spent + position - start
        return None


def _is_last(header: str) -> bool:
    """Whether it is that of an answer or a call, after which no reasoning comes."""
    return TO in header or Channel.FINAL in header
