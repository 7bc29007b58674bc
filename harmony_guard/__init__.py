"""Keep gpt-oss inside the Harmony format."""

from typing import TYPE_CHECKING, Any

from harmony_guard.parsing import Message, StreamParser, ToolCall, Turn, parse, parse_with_retry
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.faults import Fault, FaultClass, FaultError, FaultKind
from harmony_guard.protocol.spec import TurnSpec

if TYPE_CHECKING:
    from harmony_guard.decoding.guard import Guard

__all__ = [
    "Fault",
    "FaultClass",
    "FaultError",
    "FaultKind",
    "Guard",
    "Message",
    "SpecError",
    "StreamParser",
    "ToolCall",
    "Turn",
    "TurnSpec",
    "parse",
    "parse_with_retry",
]


def __getattr__(name: str) -> Any:
    # The guard needs xgrammar, which imports torch. Those who only parse should not wait for it.
    if name == "Guard":
        from harmony_guard.decoding.guard import Guard

        return Guard
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
