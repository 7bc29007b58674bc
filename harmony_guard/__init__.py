"""Keep gpt-oss inside the Harmony format."""

from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec

__all__ = ["SpecError", "TurnSpec"]
