"""Keep gpt-oss inside the Harmony format."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from harmony_guard.parsing import Message, StreamParser, ToolCall, Turn, parse, parse_with_retry
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.faults import Fault, FaultClass, FaultError, FaultKind
from harmony_guard.protocol.spec import TurnSpec

if TYPE_CHECKING:
    from harmony_guard.decoding.guard import Guard
    from harmony_guard.serving.rendering import Rendered, render

_LAZY = {"Guard": "decoding.guard", "Rendered": "serving.rendering", "render": "serving.rendering"}
"""Those who only parse should not wait for these. The guard's xgrammar imports torch."""

__all__ = [
    "Fault",
    "FaultClass",
    "FaultError",
    "FaultKind",
    "Guard",
    "Message",
    "Rendered",
    "SpecError",
    "StreamParser",
    "ToolCall",
    "Turn",
    "TurnSpec",
    "parse",
    "parse_with_retry",
    "render",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
