"""Run the gateway, or any ASGI app, on a loopback port in a thread of the tests' process."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace

import uvicorn

from harmony_guard.gateway.app import create_app
from harmony_guard.gateway.startup import connect
from harmony_guard.gateway.upstream import Upstream
from harmony_guard.serving.settings import GuardSettings, Mode
from tests.servers import Client, http_client


@contextmanager
def hosted(app, bound=None):
    """Yields its URL. The socket listens at once, so a request waits for the app to start."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with bound or socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def client(url):
    with http_client(url) as http:
        yield Client(SimpleNamespace(url=url, pid=None, log=None), http)


@contextmanager
def gateway(upstream, mode=Mode.GUARD, key="", timeout=300, engine=None, capture=None, origins=()):
    """A client of a new gateway in front of the URL `upstream`."""
    found = asyncio.run(connect(Upstream(upstream, 300), engine, mode))
    found.adapter.upstream.timeout = timeout  # A short one must not cut the start-up checks.
    connected = Future()
    connected.set_result(found)
    app = create_app(found.adapter.upstream, connected, GuardSettings(mode), key, capture, origins)
    with hosted(app) as url, client(url) as talker:
        yield talker
