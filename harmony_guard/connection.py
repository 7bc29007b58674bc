"""How the commands reach a user's server: its address, its key, and whether through a proxy."""

import ipaddress
import os
import re

import httpx

KEY_VARIABLE = "OPENAI_API_KEY"


def read_key() -> str:
    """The key, or an empty string. Raises ValueError, with a message that does not quote it."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):  # httpx's own error would quote it
        raise ValueError(f"{KEY_VARIABLE} holds a character that no HTTP header can carry")
    return key


def root_of(address: str) -> httpx.URL:
    """The server's root, from an address that may end in `/v1` or an endpoint.

    Raises:
        ValueError: it is no HTTP address. The message does not quote it, as it may hold a secret.
    """
    try:
        url = httpx.URL(address if "://" in address else f"http://{address}")
        valid = url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16
    except (httpx.InvalidURL, ValueError):
        valid = False
    if not valid:
        raise ValueError("the server's URL must be an address such as http://localhost:8000")
    path = re.sub(r"(/v1(/chat/completions|/responses|/models)?)?/*$", "", url.path, count=1)
    return url.copy_with(path=path)


def may_use_proxy(url: httpx.URL) -> bool:
    """A proxy cannot reach this machine's servers."""
    try:
        return not ipaddress.ip_address(url.host).is_loopback
    except ValueError:
        return url.host != "localhost"
