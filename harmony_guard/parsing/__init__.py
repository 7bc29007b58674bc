"""The tolerant parser: it loses nothing, leaks nothing, and reports every repair."""

from harmony_guard.parsing.events import Closed, Delta, Event, Opened
from harmony_guard.parsing.parser import StreamParser, parse
from harmony_guard.parsing.retry import Attempts, parse_with_retry
from harmony_guard.parsing.turn import Message, Part, ToolCall, Turn
from harmony_guard.protocol.forms import Channel, Kind

__all__ = [
    "Attempts",
    "Channel",
    "Closed",
    "Delta",
    "Event",
    "Kind",
    "Message",
    "Opened",
    "Part",
    "StreamParser",
    "ToolCall",
    "Turn",
    "parse",
    "parse_with_retry",
]
