"""What a `StreamParser` emits.

Each delivered message is one `Opened`, any number of `Delta`s, and one `Closed`. Messages never
overlap, and none is taken back. A `Fault` may come at any point.
"""

from typing import NamedTuple

from harmony_guard.parsing.turn import Message, Part
from harmony_guard.protocol.faults import Fault
from harmony_guard.protocol.forms import Channel


class Opened(NamedTuple):
    """A message begins. Its header is given as repaired."""

    part: Part
    channel: Channel
    recipient: str | None = None
    content_type: str | None = None


class Delta(NamedTuple):
    """What one token adds to the open message. The text is empty while a character is partial.

    If a body closes inside a character, its last token gets a second delta, with U+FFFD.
    """

    text: str
    position: int
    """The token's index in the turn. Buffered text is emitted later than its token."""


class Closed(NamedTuple):
    """The open message is over. It was cut if it is not `complete`."""

    message: Message


Event = Opened | Delta | Closed | Fault
