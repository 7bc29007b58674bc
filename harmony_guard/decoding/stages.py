"""What a guard keeps of each header and each body that its turn has had."""

from typing import NamedTuple, Protocol

from harmony_guard.protocol import rows
from harmony_guard.protocol.vocabulary import Marker


class Phase(Protocol):
    @property
    def closer(self) -> Marker: ...
    @property
    def is_whole(self) -> bool: ...
    def row(self) -> rows.Bitmask: ...
    def push(self, token: int) -> bool: ...
    def pop(self, count: int) -> None: ...


class StopPhase(NamedTuple):
    """The last phase. While it `is_whole`, the stop token is still to come."""

    closer: Marker
    is_whole: bool

    def row(self) -> rows.Bitmask:
        return rows.only(self.closer)

    def push(self, token: int) -> bool:
        return False

    def pop(self, count: int) -> None:
        raise AssertionError("this phase holds no token of its own")


class Stage(NamedTuple):
    """A phase, and where the turn stood when it began."""

    phase: Phase
    start: int
    messages: int = 0
    """Those of reasoning, and preambles, which count as reasoning throughout."""
    spent: float = 0
    """Tokens of text in those messages. Infinite after a loop, which ends all reasoning."""
    is_mended: bool = False
    """The guard has stepped in, so a call is held to its schema, strict or not."""
    is_reasoning: bool = False
    is_spared: bool = False
    """A preamble that may be the answer, so the budget neither closes nor counts it."""
    is_withheld: bool = False
    recipient: str | None = None
    other_closer: Marker | None = None
    """It may close this body too, once that has any text."""
    stop: Marker | None = None
    """In a header after a call or an answer: what ends the turn, unless this is a call."""

    def then(self, phase: Phase, start: int) -> "Stage":
        return Stage(phase, start, self.messages, self.spent, self.is_mended)
