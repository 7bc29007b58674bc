"""A request's failure, as its client is told of it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from harmony_guard.apis.reply import Failure
from harmony_guard.protocol.errors import SpecError
from harmony_guard.serving import log, metrics

_LATE = "no slot came free, or the upstream did not answer in time"


class GatewayError(Exception):
    """The message names the cause, and holds no secret."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class UpstreamDownError(GatewayError):
    """It cannot be reached, or says that it is not ready."""


@asynccontextmanager
async def waiting_for_slot(seconds: float) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(seconds) as clock:
            yield clock
    except TimeoutError:
        raise GatewayError(504, _LATE) from None


def explain(error: Exception) -> Failure:
    """Log a failure that is not the client's. One of our own is counted, and not quoted."""
    if isinstance(error, SpecError):
        return Failure.of(error)
    if not isinstance(error, GatewayError):
        metrics.ERRORS.labels("request").inc()
        log.warn_of_error("request", error)
        error = GatewayError(500, "the gateway failed; its log says where")
    elif error.status >= 500:  # An engine's message may quote the output.
        cause = str(error).partition(":")[0]
        log.warn(str(error.status), f"a request got a {error.status}: {cause}")
    return Failure(error.status, f"harmony-guard: {error}")
