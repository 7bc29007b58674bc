"""Keeping finished requests as JSON Lines, and reading them back for `check` and `ab`.

The request's own path only hands a record to one thread. What that thread cannot keep up with,
or cannot write, is dropped and counted.
"""

import json
import math
import os
import random
import re
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from threading import Semaphore
from typing import Any, NamedTuple, Self

from filelock import FileLock
from prometheus_client import Counter

from harmony_guard.protocol.errors import SpecError
from harmony_guard.serving import log
from harmony_guard.serving.settings import NAME

FORMAT = 1
DROPS = Counter(f"{NAME}_capture_drops", "Requests that capture could not write.", ["reason"])

_VARIABLE = "HARMONY_GUARD_CAPTURE"
_DEFAULT_MB = 1000
_FILES_IN_LIMIT = 16
_MAX_WAITING = 256
_LOCK_SECONDS = 5
_PREFIX, _SUFFIX = "capture-", ".jsonl"

_SECRET = re.compile(
    r"header|authoriz|secret|password|credential|cookie|salt|kv_transfer|(?:key|token|url)$", re.I
)
_CONTENT = {"messages", "input", "parameters", "input_schema", "schema", "json"}
"""Fields that the model reads or must match. A tool's parameter may well be called `key`."""


class Capture:
    """Writes to a folder that other processes may share, and keeps it under `max_bytes`."""

    def __init__(self, folder: Path, max_bytes: int, sample: float = 0.0) -> None:
        self._folder, self._max_bytes, self._sample = folder, max_bytes, sample
        self._file: Path | None = None
        self._dice = random.Random()  # A host seeds the global one.
        self._room = Semaphore(_MAX_WAITING)
        self._thread = ThreadPoolExecutor(1, "harmony-guard-capture")
        for reason in ("backlog", "too_large", "error"):
            DROPS.labels(reason)

    @classmethod
    def from_environment(cls) -> Self | None:
        """None if capture is off. A bad value raises SpecError, which should stop the server."""
        if not (name := os.environ.get(_VARIABLE)):
            return None
        sample = _number("SAMPLE", 0, "a share from 0 to 1, such as 0.01", 0, 1)
        megabytes = _number("MB", _DEFAULT_MB, "a number of megabytes, from 1 up", 1, 10**9)
        folder = Path(name).expanduser().absolute()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SpecError(f"{_VARIABLE} is {name!r}, which is no folder: {error}") from None
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            raise SpecError(f"{_VARIABLE} is {name!r}, where this user cannot write")
        return cls(folder, int(megabytes * 10**6), sample)

    def record(
        self,
        request_id: str,
        route: str,
        body: bytes | Mapping[str, Any],
        turns: Sequence[Sequence[int]],
        report: Mapping[str, Any],
    ) -> None:
        """Call once for each finished request. It neither waits nor raises.

        Args:
            body: as the client sent it. Like the other arguments, it must not change afterwards.
            turns: the token ids of each choice, or of each pass of a tool loop.
        """
        is_notable = report.get("faults") or report.get("interventions")
        if not is_notable and self._dice.random() >= self._sample:
            return
        if not self._room.acquire(blocking=False):
            _drop("backlog", "the disk cannot keep up")
            return
        try:
            self._thread.submit(self._write, request_id, route, body, turns, report)
        except RuntimeError:
            self._room.release()
            _drop("error", "the writer has stopped")

    def close(self) -> None:
        """Wait for what is not written yet. A normal exit does so too."""
        self._thread.shutdown()

    def _write(self, request_id: str, route: str, body: Any, turns: Any, report: Any) -> None:
        try:
            record = {
                "format": FORMAT,
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
                "request_id": request_id,
                "route": route.partition("?")[0],
                "request": _without_secrets(json.loads(body) if isinstance(body, bytes) else body),
                "turns": [list(map(int, turn)) for turn in turns],
                "report": report,
            }
            line = json.dumps(record, separators=(",", ":")).encode() + b"\n"
            if len(line) > self._max_bytes:
                _drop("too_large", f"it is larger than {_VARIABLE}_MB")
                return
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self._folder / ".lock", _LOCK_SECONDS, mode=0o600):
                _append(self._make_room(len(line)), line)
        except Exception as error:  # Its message may quote the request.
            _drop("error", getattr(error, "strerror", None) or type(error).__name__)
        finally:
            self._room.release()

    def _make_room(self, size: int) -> Path:
        """Delete the oldest files until `size` more bytes fit. Returns the file to add them to."""
        stats = {path: path.stat() for path in files_in(self._folder)}
        excess = size + sum(stat.st_size for stat in stats.values()) - self._max_bytes
        for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns):
            if excess > 0:
                excess -= stats.pop(path).st_size
                path.unlink()
        used = stats[self._file].st_size if self._file in stats else math.inf
        if self._file is None or (used and used + size > self._max_bytes / _FILES_IN_LIMIT):
            stamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
            handle, name = tempfile.mkstemp(_SUFFIX, f"{_PREFIX}{stamp}-", self._folder)
            os.close(handle)
            self._file = self._folder / Path(name).name
        return self._file


class Captured(NamedTuple):
    """One line of a capture file."""

    request_id: str
    route: str
    request: dict[str, Any]
    turns: list[list[Any]]
    report: dict[str, Any]


def files_in(folder: Path) -> list[Path]:
    """The capture files, in the order in which they were begun."""
    return sorted(folder.glob(f"{_PREFIX}*{_SUFFIX}"))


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
            "request_id": str(request_id),
            "route": str(route),
            "request": dict(request),
            "turns": list(turns),
            "report": dict(report),
        } if all(isinstance(turn, list) for turn in turns) and _is_report(report):
            return Captured(request_id, route, request, turns, report)
        case {"format": _, "route": _}:
            raise ValueError("this capture record is damaged: a field is missing or has changed")
    return None


def _is_report(report: dict[str, Any]) -> bool:
    match report.get("faults", []), report.get("interventions", []):
        case [*faults], [*interventions]:
            return all(isinstance(kind, str) for kind in faults) and all(
                isinstance(each, dict)
                and isinstance(each.get("kind"), str)
                and type(each.get("position")) is type(each.get("choice", 0)) is int
                for each in interventions
            )
    return False


def _number(suffix: str, default: float, wanted: str, least: float, most: float) -> float:
    text = os.environ.get(f"{_VARIABLE}_{suffix}")
    try:
        number = float(text or default)
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        raise SpecError(f"{_VARIABLE}_{suffix} is {text!r}; use {wanted}")
    return number


def _without_secrets(value: Any) -> Any:
    """A body can hold keys too, such as the headers of an MCP tool."""
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    if not isinstance(value, Mapping):
        return value
    return {
        key: item if key in _CONTENT else _without_secrets(item)
        for key, item in value.items()
        if not _SECRET.search(str(key))
    }


def _append(path: Path, line: bytes) -> None:
    """All of the line or none of it, so that a full disk leaves the file readable."""
    size = path.stat().st_size
    try:
        with path.open("r+b") as file:
            file.seek(size)
            file.write(line)
    except OSError:
        os.truncate(path, size)
        raise


def _drop(reason: str, cause: str) -> None:
    DROPS.labels(reason).inc()
    log.warn("capture", f"a request was not captured: {cause}")
