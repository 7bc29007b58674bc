"""What a host has decided for one turn, beside the `TurnSpec` that its client asked for."""

from enum import StrEnum
from typing import NamedTuple


class Unoffered(StrEnum):
    """What becomes of a call to a tool that is not on offer."""

    RETRY = "retry"
    DELIVER = "deliver"
    STEER = "steer"


class Policy(NamedTuple):
    """With the spec and the prompt, all that a guard or a parser needs. It is plain JSON."""

    unoffered: Unoffered | None = None
    """None if no host deals with such calls."""
    is_lenient: bool = False
    """A schema is masked as far as it can be, and not refused."""
    earlier_messages: int = 0
    """How many the turn had before this generation."""

    @property
    def opens_recipient(self) -> bool:
        return self.unoffered in (Unoffered.RETRY, Unoffered.DELIVER)


NO_POLICY = Policy()
