"""Work on a thread cannot be interrupted, so its long loops ask whether it is still wanted."""

from collections.abc import Callable
from contextvars import Context, ContextVar
from threading import Event
from typing import TypeVar

_T = TypeVar("_T")
_UNWANTED: ContextVar[Event | None] = ContextVar("unwanted", default=None)


class Cancelled(BaseException):
    """As with asyncio's, no handler of errors is to take it for a failure."""


def run_until(unwanted: Event, work: Callable[[], _T]) -> _T:
    context = Context()
    context.run(_UNWANTED.set, unwanted)
    return context.run(work)


def check() -> None:
    if (unwanted := _UNWANTED.get()) and unwanted.is_set():
        raise Cancelled
