"""Warnings that cannot flood a log, and that hold no generated text."""

import logging
import math
import reprlib
import time
import traceback
from collections import Counter

from harmony_guard.serving.settings import NAME

logger = logging.getLogger(NAME)
"""A host may replace it by one that has its own handlers."""

_INTERVAL_SECONDS = 60
_last_logged: dict[str, float] = {}
_skipped: Counter[str] = Counter()


def warn(topic: str, message: str, request_id: str | None = None) -> None:
    """Log at most one warning a minute on each topic. Topics must come from a small set."""
    now = time.monotonic()
    if now - _last_logged.get(topic, -math.inf) < _INTERVAL_SECONDS:
        _skipped[topic] += 1
        return
    _last_logged[topic] = now
    skipped = _skipped.pop(topic, 0)
    more = f" ({skipped} more like it since the last warning)" if skipped else ""
    about = f"request {request_id[:200]!r}: " if request_id else ""  # A client can choose it.
    logger.warning("harmony-guard: %s%s%s", about, message, more)


def warn_of_error(hook: str, error: Exception, request_id: str | None = None) -> None:
    """The error's own message is left out, since a grammar engine may quote the output in it."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    warn(
        hook,
        f"{type(error).__name__} in the {hook} hook. Only one request is hit.\n{frames}",
        request_id,
    )


def warn_of_lost_mask(request_id: str, reason: str, error: Exception | None = None) -> None:
    if error is None:
        warn(reason, f"it goes on without the mask: {reason}", request_id)
    else:
        warn_of_error("mask", error, request_id)


def warn_of_gaps(unenforced: tuple[str, ...]) -> None:
    warn("unenforced", f"not enforced in full: {reprlib.repr(unenforced)}")
