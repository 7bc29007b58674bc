"""HTTP to the server under test: the address, the key, time-outs and retries."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

import httpx

from harmony_guard.ab.errors import RunError
from harmony_guard.ab.outcome import Outcome
from harmony_guard.ab.wire import Reply
from harmony_guard.connection import KEY_VARIABLE, may_use_proxy, read_key, root_of
from harmony_guard.files import printable

BACKOFF_SECONDS = (0.5, 2.0, 6.0)
"""The wait before each retry."""

_TRY_AGAIN = (408, 429, 502, 503, 504)
_NOT_ALLOWED = (401, 403)
_MAX_ERROR_LENGTH = 500


class _UndeliveredError(Exception):
    pass


class Client:
    def __init__(self, base_url: str, timeout: float) -> None:
        """`base_url` may end in `/v1` or not."""
        try:
            url, api_key = root_of(base_url), read_key()
        except ValueError as error:
            raise RunError(str(error)) from None
        self.url = str(url.copy_with(userinfo=b"", query=None, fragment=None))
        """With no secret in it."""
        self._given, self._key, self._timeout = url, api_key, timeout

    def connect(self) -> httpx.AsyncClient:
        url = self._given
        return httpx.AsyncClient(
            base_url=self.url,
            params=url.params,
            auth=(url.username, url.password) if url.userinfo else None,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=None,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=may_use_proxy(url),
        )

    def get(self, path: str) -> Any:
        """Raises RunError unless the server answers with JSON."""

        async def fetch() -> Any:
            async with self.connect() as http, asyncio.timeout(self._timeout):
                response = await http.get(path)
            if not response.is_success:
                raise _UndeliveredError(f"HTTP {response.status_code}: {self._refusal(response)}")
            return response.json()

        try:
            return asyncio.run(fetch())
        except (httpx.RequestError, TimeoutError, ValueError, _UndeliveredError) as error:
            cause = printable(self._describe(error))
            raise RunError(f"cannot get {self.url}{path}: {cause}. Check --base-url") from None

    async def generate(self, http: httpx.AsyncClient, path: str, body: dict[str, Any]) -> Reply:
        """Send a request until a whole reply comes, be it an error, or the retries run out."""
        always_cut = True
        for retries, wait in enumerate((0, *BACKOFF_SECONDS)):
            await asyncio.sleep(wait)
            reply = Reply()
            try:
                async with asyncio.timeout(self._timeout):
                    await self._attempt(http, path, body, reply)
            except (httpx.RequestError, TimeoutError, _UndeliveredError) as error:
                always_cut &= reply.started and not isinstance(error, TimeoutError)
                reply = Reply(Outcome(error=self._describe(error)), always_cut=always_cut)
            reply.outcome.retries = retries
            if not reply.outcome.undelivered:
                break
        return reply

    async def _attempt(
        self, http: httpx.AsyncClient, path: str, body: dict[str, Any], reply: Reply
    ) -> None:
        content = json.dumps(body)
        headers, start = {"Content-Type": "application/json"}, time.perf_counter()
        async with http.stream("POST", path, content=content, headers=headers) as response:
            if not response.is_success:
                await response.aread()
                if response.status_code in _TRY_AGAIN:
                    raise _UndeliveredError(f"HTTP {response.status_code}")
                reply.outcome = Outcome(error=self._refusal(response), status=response.status_code)
                return
            if "text/event-stream" in response.headers.get("Content-Type", ""):
                await _read_events(response, reply, start)
            else:
                _feed(reply, await response.aread())
        if not reply.finished:
            raise _UndeliveredError("the reply stopped before its end")
        if (error := reply.outcome.error) is not None:
            reply.outcome = Outcome(error=self._redact(error), status=response.status_code)
        reply.outcome.seconds = round(time.perf_counter() - start, 5)

    def _refusal(self, response: httpx.Response) -> str:
        if response.status_code in _NOT_ALLOWED:
            raise RunError(
                f"{self.url} answered HTTP {response.status_code}; put its key in {KEY_VARIABLE}"
            )
        with suppress(ValueError, LookupError, TypeError):
            return self._redact(str(response.json()["error"]["message"]))
        return self._redact(response.text)

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"no whole reply in {self._timeout:g} s"
        return self._redact(str(error) or type(error).__name__)

    def _redact(self, text: str) -> str:
        """A server or a proxy may quote a secret back, and errors are stored."""
        for secret in filter(None, (self._key, self._given.password)):
            text = text.replace(secret, "***")
        return text[:_MAX_ERROR_LENGTH]


async def _read_events(response: httpx.Response, reply: Reply, start: float) -> None:
    # httpx's own line reader also splits at U+2028 and its kin, which a model may write.
    pending = b""
    async for chunk in response.aiter_bytes():
        *lines, pending = (pending + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                _feed(reply, data)
        if reply.started and reply.outcome.first_token_seconds is None:
            reply.outcome.first_token_seconds = round(time.perf_counter() - start, 5)


def _feed(reply: Reply, data: bytes) -> None:
    try:
        reply.feed(json.loads(data))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _UndeliveredError("the reply is not JSON in the API's shape") from None
