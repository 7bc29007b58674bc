"""Work on a thread cannot be interrupted, so its long loops ask whether it is still wanted."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from threading import Event
from typing import TypeVar

_T = TypeVar("_T")
_UNWANTED: ContextVar[Event | None] = ContextVar("unwanted", default=None)


class Cancelled(BaseException):
    """As with asyncio's, no handler of errors is to take it for a failure."""


def until(unwanted: Event, work: Callable[[], _T]) -> Callable[[], _T]:
    """The work for another thread, with the caller's context variables."""
    context = copy_context()
    context.run(_UNWANTED.set, unwanted)
    return partial(context.run, work)


def check() -> None:
    if (unwanted := _UNWANTED.get()) and unwanted.is_set():
        raise Cancelled
