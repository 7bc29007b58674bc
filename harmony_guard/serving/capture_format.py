"""The capture files: their names, and a turn as one line of them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from harmony_guard.protocol.spec import TurnSpec

FORMAT = 1
PREFIX, SUFFIX = "capture-", ".jsonl"

_SECRET = re.compile(
    r"header|authoriz|secret|password|credential|cookie|salt|kv_transfer|(?:key|token|url)$", re.I
)
_CONTENT = {"messages", "input", "prompt", "parameters", "input_schema", "schema", "json"}
"""Fields that the model reads or must match. A tool's parameter may well be called `key`."""


class Captured(NamedTuple):
    """Its fields are the stored format: add to them, with a default, and never change one."""

    time: str
    request_id: str
    route: str
    choice: int
    request: dict[str, Any]
    token_ids: list[int]
    report: dict[str, Any]
    spec: dict[str, Any] | None = None
    """The arguments of the `TurnSpec` that the server parsed the turn with."""
    open_message_ids: list[int] | None = None
    """The unfinished message at the end of a raw prompt, which `token_ids` continue."""

    def to_line(self) -> bytes:
        fields = {name: value for name, value in self._asdict().items() if value is not None}
        return json.dumps({"format": FORMAT, **fields}, separators=(",", ":")).encode() + b"\n"


def files_in(folder: Path) -> list[Path]:
    """The capture files, in the order in which they were begun."""
    return sorted(folder.glob(f"{PREFIX}*{SUFFIX}"))


def as_captured(value: Any) -> Captured | None:
    """None if a JSON value is no capture record. Raises ValueError for one that cannot be read."""
    match value:
        case {"format": int(version), "request_id": _} if version > FORMAT:
            raise ValueError(
                f"this capture has format {version}, and this release reads up to {FORMAT}; "
                "upgrade harmony-guard"
            )
        case {
            "format": 1,
            "time": _,
            "request_id": str(),
            "route": str(),
            "choice": int(),
            "request": dict(),
            "token_ids": list(),
            "report": dict(),
        }:
            captured = Captured(**{name: value[name] for name in value.keys() & Captured._fields})
            if _is_whole(captured):
                return captured
    if isinstance(value, dict) and value.keys() >= {"format", "request_id", "report"}:
        raise ValueError("this capture record is damaged: a field is missing or has changed")
    return None


def without_secrets(value: Any) -> Any:
    """A request's body can hold keys too, such as the headers of an MCP tool."""
    if isinstance(value, list):
        return list(map(without_secrets, value))
    if not isinstance(value, Mapping):
        return value
    return {
        key: item if key in _CONTENT else without_secrets(item)
        for key, item in value.items()
        if not _SECRET.search(key)
    }


def _is_whole(captured: Captured) -> bool:
    report, spec = captured.report, captured.spec
    match report.get("faults"), report.get("interventions", []), captured.open_message_ids, spec:
        case list(), [*interventions], list() | None, dict() | None:
            return (spec or {}).keys() <= TurnSpec().to_dict().keys() and all(
                isinstance(each, dict)
                and isinstance(each.get("kind"), str)
                and isinstance(each.get("position"), int)
                for each in interventions
            )
    return False
