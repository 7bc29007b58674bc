"""HTTP to the engine. Every failure on the way becomes a `GatewayError`."""

import json
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from http.cookiejar import DefaultCookiePolicy
from typing import Any, Self

import httpx

from harmony_guard.apis.body import dump
from harmony_guard.connection import Connection
from harmony_guard.gateway.errors import GatewayError, UpstreamDownError

KEY_VARIABLE = "HARMONY_GUARD_UPSTREAM_KEY"

_HEADERS = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
_MAX_IDLE = 128
_CLIENTS_TO_KNOW = {*range(400, 500), 503, 504} - {401, 403, 407}
"""The statuses by which an engine refuses what a client asked for, or says to come back."""


class Upstream(Connection):
    """Use it in `async with`. `timeout` is the longest that the engine may stay silent."""

    def __init__(self, address: str, timeout: float) -> None:
        super().__init__(address, timeout, KEY_VARIABLE)
        self._tls = httpx.create_ssl_context()
        self._idle: list[httpx.AsyncClient] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    @asynccontextmanager
    async def relay(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[httpx.Response]:
        """POST `body`, or GET if there is none. Leaving early cancels the engine's work."""
        try:
            async with (
                self._lend() as http,
                aclosing(await _send(http, path, body, headers or {})) as response,
            ):
                if (status := response.status_code) in (401, 403):
                    raise failure(f"answered HTTP {status}; put its key in {KEY_VARIABLE}")
                if 300 <= status < 400:
                    raise failure("answered with a redirect, and the gateway follows none")
                yield response
        except httpx.TimeoutException:
            raise UpstreamDownError(504, "the upstream did not answer in time") from None
        except httpx.RequestError as error:
            what = "cannot be reached" if isinstance(error, httpx.ConnectError) else "broke off"
            cause = self.redact(str(error) or type(error).__name__)
            raise UpstreamDownError(502, f"the upstream {what}: {cause}") from None

    @asynccontextmanager
    async def ask(self, path: str, body: Any = None) -> AsyncIterator[httpx.Response]:
        """A response that must succeed. An error in reading its JSON is the engine's fault."""
        async with self.relay(path, None if body is None else dump(body)) as response:
            if not response.is_success:
                await response.aread()
                raise self.refusal(response.status_code, self.error_message(response))
            with expecting_shape(path):
                yield response

    @asynccontextmanager
    async def fetch(self, path: str, body: Any = None) -> AsyncIterator[Any]:
        """The same, read whole."""
        async with self.ask(path, body) as response:
            yield json.loads(await response.aread())

    def refusal(self, status: Any, message: Any) -> GatewayError:
        """An error that the engine has reported, in a reply's status or inside a stream."""
        what = f"the upstream gave the error {status!s:.8}: {self.redact(str(message))}"
        is_kept = isinstance(status, int) and status in _CLIENTS_TO_KNOW
        kind = UpstreamDownError if status in (502, 503, 504) else GatewayError
        return kind(status if is_kept else 502, what)

    @asynccontextmanager
    async def _lend(self) -> AsyncIterator[httpx.AsyncClient]:
        """A client for one request at a time, which is closed if that ends early.

        A shared pool would keep for ever a connection that is cancelled while it is being
        released, and would scan all its connections for each request.
        """
        if self._idle:
            http = self._idle.pop()
        else:
            http = self.open(self._tls)
            http.timeout = httpx.Timeout(self.timeout, connect=min(self.timeout, 10))
            http.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=()))
        is_kept = False
        try:
            yield http
            if is_kept := len(self._idle) < _MAX_IDLE:
                self._idle.append(http)
        finally:
            if not is_kept:
                with suppress(Exception):
                    await http.aclose()


async def _send(
    http: httpx.AsyncClient, path: str, body: bytes | None, headers: Mapping[str, str]
) -> httpx.Response:
    method = "GET" if body is None else "POST"
    request = http.build_request(method, path, content=body, headers={**_HEADERS, **headers})
    with _on_the_wire():
        try:
            response = await http.send(request, stream=True)
        except (httpx.RemoteProtocolError, httpx.ReadError):
            # An engine may close an idle connection just as it is used again.
            response = await http.send(request, stream=True)
    assert isinstance(response.stream, httpx.AsyncByteStream)
    response.stream = _Body(response.stream)
    return response


class _Body(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _on_the_wire():
            async for chunk in self._stream:
                yield chunk

    async def aclose(self) -> None:
        with suppress(Exception):  # Whatever was wanted of it has come, or has failed already.
            await self._stream.aclose()


@contextmanager
def _on_the_wire() -> Iterator[None]:
    """When a peer dies, the layers under httpx raise errors that it does not translate."""
    try:
        yield
    except httpx.RequestError:
        raise
    except Exception as error:
        raise httpx.ReadError(type(error).__name__) from error


@contextmanager
def expecting_shape(path: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError):
        raise failure(f"sent a reply on {path} that is not in its API's shape") from None


def failure(what: str) -> GatewayError:
    return GatewayError(502, f"the upstream {what}")
