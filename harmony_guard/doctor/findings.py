"""What a check says."""

from enum import StrEnum
from typing import NamedTuple


class Status(StrEnum):
    OK = "ok"
    WARNING = "warning"
    """Worth knowing, but it may be intended."""
    PROBLEM = "PROBLEM"
    UNKNOWN = "unknown"


class Finding(NamedTuple):
    """Its text may quote a file or a server."""

    status: Status
    check: str
    message: str
    fix: str = ""
