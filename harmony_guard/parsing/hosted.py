"""The parser as the package's own hosts use it."""

from harmony_guard.parsing.bodies import Allowance
from harmony_guard.parsing.events import Delta
from harmony_guard.parsing.parser import StreamParser
from harmony_guard.protocol.policy import Policy
from harmony_guard.protocol.spec import TurnSpec


class HostedParser(StreamParser):
    def __init__(self, spec: TurnSpec | None, policy: Policy, allowance: Allowance) -> None:
        self._start(spec, policy, allowance)

    def feed_text(self, text: str) -> None:
        """Take a long stretch of the open body at once, as if the last token had held it."""
        self._add(Delta(text, self._position - 1))

    def hide_preambles(self) -> None:
        """From here on they count as reasoning."""
        self._out.hides_preambles = True
