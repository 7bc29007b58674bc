"""HTTP to the engine. Every failure on the way becomes a `GatewayError`."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from http.cookiejar import DefaultCookiePolicy
from typing import Any, Self

import httpx
import orjson

from harmony_guard.connection import Connection
from harmony_guard.gateway.errors import GatewayError

KEY_VARIABLE = "HARMONY_GUARD_UPSTREAM_KEY"

_HEADERS = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
_CLIENTS_TO_KNOW = (400, 404, 413, 422, 429)
"""The statuses by which an engine refuses what a client asked for."""


class Upstream(Connection):
    """Use it in `async with`. `timeout` is the longest that the engine may stay silent."""

    def __init__(self, address: str, timeout: float) -> None:
        super().__init__(address, timeout, KEY_VARIABLE)

    async def __aenter__(self) -> Self:
        self._http = self.open()
        self._http.timeout = httpx.Timeout(self._timeout, connect=min(self._timeout, 10))
        self._http.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=()))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    @asynccontextmanager
    async def relay(self, path: str, body: bytes | None = None) -> AsyncIterator[httpx.Response]:
        """POST `body`, or GET if there is none. Leaving early cancels the engine's work."""
        method = "GET" if body is None else "POST"
        request = self._http.build_request(method, path, content=body, headers=_HEADERS)
        try:
            async with aclosing(await self._send(request)) as response:
                if (status := response.status_code) in (401, 403):
                    raise failure(f"answered HTTP {status}; put its key in {KEY_VARIABLE}")
                if 300 <= status < 400:
                    raise failure("answered with a redirect, and the gateway follows none")
                yield response
        except httpx.TimeoutException:
            raise GatewayError(504, "the upstream did not answer in time") from None
        except httpx.ConnectError as error:
            raise failure(f"cannot be reached: {self.redact(str(error))}") from None
        except httpx.RequestError as error:
            raise failure(f"broke off: {self.redact(str(error) or type(error).__name__)}") from None

    @asynccontextmanager
    async def ask(self, path: str, body: Any = None) -> AsyncIterator[httpx.Response]:
        """A response that must succeed. An error in reading its JSON is the engine's fault."""
        async with self.relay(path, None if body is None else orjson.dumps(body)) as response:
            if not response.is_success:
                await response.aread()
                raise refused(response.status_code, self.error_message(response))
            with expecting_shape(path):
                yield response

    @asynccontextmanager
    async def fetch(self, path: str, body: Any = None) -> AsyncIterator[Any]:
        """The same, read whole."""
        async with self.ask(path, body) as response:
            yield orjson.loads(await response.aread())

    async def _send(self, request: httpx.Request) -> httpx.Response:
        try:
            return await self._http.send(request, stream=True)
        except (httpx.RemoteProtocolError, httpx.ReadError):
            # An engine may close an idle connection just as it is used again.
            return await self._http.send(request, stream=True)


@contextmanager
def expecting_shape(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise failure(f"sent a reply on {path} that is not in its API's shape") from None


def failure(what: str) -> GatewayError:
    return GatewayError(502, f"the upstream {what}")


def refused(status: Any, message: str) -> GatewayError:
    """An error that the engine has reported."""
    what = f"the upstream gave the error {status!s:.8}: {message}"
    return GatewayError(status if status in _CLIENTS_TO_KNOW else 502, what)
