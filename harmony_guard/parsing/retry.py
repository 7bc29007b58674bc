"""A second try, for clients of a server that they do not control."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, SupportsIndex

from harmony_guard.parsing.parser import parse
from harmony_guard.parsing.turn import Turn
from harmony_guard.protocol.spec import TurnSpec

_Output = str | Iterable[SupportsIndex]

CONSERVATIVE_SAMPLING = {"temperature": 0.3, "top_p": 0.9}
"""Format errors are unlikely tokens, so the tail is cut. Greedy decoding would invite loops."""


class Attempts(NamedTuple):
    turn: Turn
    """The last turn generated. See `Turn.usable`: the second try can fail too."""
    discarded: Turn | None = None
    """The first turn, if there was a second."""


def parse_with_retry(
    generate: Callable[..., tuple[_Output, str | None]], spec: TurnSpec | None = None
) -> Attempts:
    """Generate a turn and parse it. If it is not usable, try once more with less randomness.

    Args:
        generate: returns token ids or text, and the finish reason. It is called with no
            arguments, and on the second try with the keywords `temperature` and `top_p`.
        spec: what the model is offered.
    """

    def attempt(**sampling: float) -> Turn:
        match generate(**sampling):
            case (output, str() | None as finish_reason):
                return parse(output, spec, finish_reason=finish_reason)
        raise TypeError("generate must return a pair: token ids or text, and the finish reason")

    first = attempt()
    return Attempts(first) if first.usable else Attempts(attempt(**CONSERVATIVE_SAMPLING), first)
