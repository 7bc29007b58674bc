"""The HTTP client by which the commands reach a user's server."""

import asyncio
import ipaddress
import json
import os
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx

from harmony_guard.errors import CommandError

KEY_VARIABLE = "OPENAI_API_KEY"
TRIAL = "X-Harmony-Guard-Trial"
"""The header by which a server knows not to count or capture the commands' requests."""
_MAX_QUOTED = 500


class UnusableServerError(CommandError):
    """The message holds no secret."""


class NoReplyError(UnusableServerError):
    """The request or its reply was lost on the way, so another try may succeed."""


class Connection:
    """A connection to the server at `address`, which may end in `/v1` or an endpoint."""

    def __init__(self, address: str, timeout: float, key_variable: str = KEY_VARIABLE) -> None:
        self._root, self.timeout = _root_of(address), timeout
        self._key_variable, self._key = key_variable, os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # httpx's error would quote it
            raise UnusableServerError(f"{key_variable} holds a character that no header can carry")
        self.url = str(self._root.copy_with(userinfo=b"", query=None, fragment=None))
        """With no secret in it."""

    def open(self, verify: ssl.SSLContext | bool = True) -> httpx.AsyncClient:
        root = self._root
        return httpx.AsyncClient(
            base_url=self.url,
            verify=verify,
            params=root.params,
            auth=(root.username, root.password) if root.userinfo else None,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=httpx.Timeout(None, connect=10),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=not _is_local(root),  # A proxy cannot reach this machine's servers.
        )

    @asynccontextmanager
    async def stream(
        self, http: httpx.AsyncClient, path: str, body: Any = None
    ) -> AsyncIterator[httpx.Response]:
        """POST `body`, or GET if there is none. The time-out covers reading the reply."""
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        request = http.stream(
            method, path, content=content, headers={"Content-Type": "application/json", TRIAL: "1"}
        )
        try:
            async with asyncio.timeout(self.timeout), request as response:
                if (status := response.status_code) in (401, 403):
                    raise UnusableServerError(
                        f"{self.url} answered HTTP {status}; put its key in {self._key_variable}"
                    )
                yield response
        except TimeoutError as error:
            raise NoReplyError(f"no whole reply in {self.timeout:g} s") from error
        except (httpx.RequestError, UnicodeError) as error:
            raise NoReplyError(self.redact(str(error) or type(error).__name__)) from None

    def send(self, path: str, body: Any = None) -> httpx.Response:
        """One request and its whole reply, whatever the status."""

        async def send() -> httpx.Response:
            async with self.open() as http, self.stream(http, path, body) as response:
                await response.aread()
                return response

        try:
            return asyncio.run(send())
        except NoReplyError as error:
            raise UnusableServerError(
                f"no answer from the server at {self.url} ({error}). "
                "Check the URL, and that it has finished starting"
            ) from None

    def json(self, response: httpx.Response) -> dict[str, Any]:
        """The body of a response that must have succeeded."""
        problem = f"HTTP {response.status_code}: {self.error_message(response)}"
        if response.is_success:
            with suppress(ValueError):
                if isinstance(body := response.json(), dict):
                    return body
            problem = "no JSON object; is this an OpenAI-compatible server?"
        raise UnusableServerError(f"{response.url.path} gave {problem}")

    def models(self) -> dict[str, str]:
        """The checkpoint behind each served name, if told. vLLM lists the base model first."""
        cards = self.json(self.send("/v1/models"))
        with suppress(LookupError, TypeError, AttributeError):
            if served := {str(card["id"]): str(card.get("root") or "") for card in cards["data"]}:
                return served
        raise UnusableServerError(f"{self.url}/v1/models lists no model")

    def engine_behind_gateway(self) -> str | None:
        """Its name, if the server is harmony-guard's gateway."""
        with suppress(UnusableServerError, LookupError):
            return self.redact(str(self.json(self.send("/health"))["upstream"]))
        return None

    def error_message(self, response: httpx.Response) -> str:
        with suppress(ValueError, LookupError, TypeError):
            return self.redact(str(response.json()["error"]["message"]))
        return self.redact(response.text)

    def redact(self, text: str) -> str:
        """Without secrets, and short enough to show and store."""
        return self.mask_secrets(text)[:_MAX_QUOTED]

    def mask_secrets(self, text: str) -> str:
        """A server or a proxy may echo the key or the password."""
        for secret in filter(None, (self._key, self._root.password)):
            text = text.replace(secret, "***")
        return text


def _root_of(address: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(address if "://" in address else f"http://{address}")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            endpoint = r"(/v1(/chat/completions|/responses|/messages|/models)?)?/*$"
            return url.copy_with(path=re.sub(endpoint, "", url.path, count=1))
    # The address is not quoted, as it may hold a secret.
    raise UnusableServerError("the server's URL must be an address such as http://localhost:8000")


def _is_local(url: httpx.URL) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(url.host).is_loopback
    return url.host == "localhost"
