"""Saving turns that had a fault or an intervention, for `check` and `ab` to read.

The request's own path only hands a turn to one thread. What that thread cannot keep up with,
or cannot write, is dropped and counted.
"""

import copy
import json
import math
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from threading import Semaphore
from typing import Any, Self

from filelock import FileLock

from harmony_guard.protocol.errors import SpecError
from harmony_guard.serving import log, metrics
from harmony_guard.serving.capture_format import PREFIX, SUFFIX, Captured, files_in, without_secrets
from harmony_guard.serving.plan import Plan
from harmony_guard.serving.reader import TurnReader
from harmony_guard.serving.report import Recorder, Report

_VARIABLE = "HARMONY_GUARD_CAPTURE"
_DEFAULT_MB = 1000
_FILES_IN_LIMIT = 16
_MAX_WAITING = 256
_LOCK_SECONDS = 10


class Capture:
    """Writes to a folder that other processes may share, and keeps it under `max_bytes`."""

    def __init__(self, folder: Path, max_bytes: int, sample: float = 0.0) -> None:
        self._folder, self._max_bytes, self._sample = folder, max_bytes, sample
        self._file: Path | None = None
        self._dice = random.Random()  # A host seeds the global one.
        self._room = Semaphore(_MAX_WAITING)
        self._thread = ThreadPoolExecutor(1, "harmony-guard-capture")
        self._deadline = math.inf
        """Once it is closed, all the turns that are left share one wait for the lock."""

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

    def recorder(self, route: str, body: bytes, waits: bool = False) -> Recorder:
        """For the turns of one request. It never raises. `route` has no query.

        An offline job `waits` for the disk, where a server drops the turn.
        """

        def record(report: Report, choice: int, reader: TurnReader, request_id: str) -> None:
            is_notable = reader.turn.faults or reader.interventions or reader.failure
            if metrics.IS_TRIAL.get() or not (is_notable or self._dice.random() < self._sample):
                return
            if not self._room.acquire(blocking=waits):
                _drop("backlog", "the disk cannot keep up")
                return
            try:
                now, own = datetime.now(UTC).isoformat(timespec="seconds"), _own(report, reader)
                turn = Captured(now, request_id, route, choice, {}, reader.tokens, own)
                self._thread.submit(self._write, turn, body, reader.plan)
            except Exception as error:
                self._room.release()
                _drop("error", type(error).__name__)

        return record

    def close(self) -> None:
        """Wait for what is not written yet. A normal exit does so too."""
        self._deadline = time.monotonic() + _LOCK_SECONDS
        self._thread.shutdown()

    def _write(self, turn: Captured, body: bytes, plan: Plan) -> None:
        try:
            line = turn._replace(
                request=_request(body, turn.choice),
                spec=plan.spec.to_full_dict() if plan.spec else None,
                open_message_ids=None if plan.prefill.is_fresh else plan.prefill.written,
            ).to_line()
            if len(line) > self._max_bytes:
                _drop("too_large", f"it is larger than {_VARIABLE}_MB")
                return
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            patience = max(0, min(_LOCK_SECONDS, self._deadline - time.monotonic()))
            with FileLock(self._folder / ".lock", patience, mode=0o600):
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
            prefix = f"{PREFIX}{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}-"
            handle, name = tempfile.mkstemp(SUFFIX, prefix, self._folder)
            os.close(handle)
            self._file = self._folder / Path(name).name
        return self._file


def _own(report: Report, reader: TurnReader) -> dict[str, Any]:
    """The request's report, without what its earlier turns added."""
    own = copy.copy(report)
    own.faults = {0: [fault.kind for fault in reader.turn.faults]}
    own.interventions = {0: list(reader.interventions)}
    own.reasoning_cut &= reader.reasoning_cut
    return own.to_json()


def _request(body: bytes, choice: int) -> dict[str, Any]:
    """Of a batch of prompts, it keeps the one that this choice belongs to."""
    match request := _load(body):
        case {"prompt": [str() | list(), *_] as prompts}:
            return request | {"prompt": prompts[choice // int(request.get("n") or 1)]}
    return request


@lru_cache(maxsize=8)  # A batch may have thousands of turns.
def _load(body: bytes) -> dict[str, Any]:
    return dict(without_secrets(json.loads(body)))


def _number(suffix: str, default: float, wanted: str, least: float, most: float) -> float:
    text = os.environ.get(f"{_VARIABLE}_{suffix}")
    try:
        number = float(text or default)
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        raise SpecError(f"{_VARIABLE}_{suffix} is {text!r}; use {wanted}")
    return number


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
    metrics.CAPTURE_DROPS.labels(reason).inc()
    log.warn("capture", f"a turn was not captured: {cause}")
