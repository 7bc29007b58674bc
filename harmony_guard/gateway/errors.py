"""A request's failure, as its client is told of it."""

from typing import Any

from harmony_guard.serving import log, metrics


class GatewayError(Exception):
    """The message names the cause, and holds no secret."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def to_json(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": f"harmony-guard: {self}", "type": kind, "code": self.status}}


def explain(error: Exception) -> GatewayError:
    """Log a failure that is not the client's. One of our own is counted, and not quoted."""
    if not isinstance(error, GatewayError):
        metrics.ERRORS.labels("request").inc()
        log.warn_of_error("request", error)
        return GatewayError(500, "the gateway failed; its log says where")
    if error.status >= 500:  # An engine's message may quote the output.
        log.warn("upstream", f"a request got a {error.status}: {str(error).partition(':')[0]}")
    return error
