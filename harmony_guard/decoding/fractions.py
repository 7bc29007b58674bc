"""A fraction that is valid only if an exponent follows, as `7.5` is for an integer.

The mask must allow it, since `7.5e6` is valid. But a model that meant 7.5 would then be forced on
to 75. So where the host has a gate, the model may end the numeral. The guard then stops the
generation with the wrong stop token, as a signal, and the turn goes on from before the point:

    sampled   {"n":7.5} <|return|>        next prompt   {"n":7\\n        client   {"n":7

With no gate, the numeral passes as written, and fails the client's validation.
"""

from collections.abc import Sequence

from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker, encode_text, token_bytes

POINT, EXPONENT, LINE_BREAK = (encode_text(each)[0] for each in ".e\n")
SIGNALS = {Marker.CALL: Marker.RETURN, Marker.RETURN: Marker.CALL}
"""By the stop token that would be right."""


def fraction_length(tokens: Sequence[int]) -> int:
    """How many of the last tokens are a point and digits. A token of digits holds nothing else."""
    for count, token in enumerate(reversed(tokens)):
        if not token_bytes(token).isdigit():
            return count + 1 if count and token == POINT else 0
    return 0


class FractionHold:
    """Delays each fraction in a body, and the token after it, until no signal can follow."""

    def __init__(self, stop: Marker) -> None:
        self._signal = SIGNALS[stop]
        self.held: list[int] = []
        self.is_signalled = False

    def feed(self, token: int) -> list[int]:
        held = self.held
        held.append(token)
        self.is_signalled = token == self._signal and fraction_length(held[:-2]) > 0
        if self.is_signalled:
            return []
        count = fraction_length(held)
        if not count and token < FIRST_SPECIAL:
            count = ended + 1 if (ended := fraction_length(held[:-1])) else token == POINT
        passed, self.held = held[: len(held) - count], held[len(held) - count :]
        return passed
