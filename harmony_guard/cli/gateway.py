"""`harmony-guard gateway`: the guard in front of an engine that has no plugin."""

import argparse
import gc
import ipaddress
import logging
import os
import re
import socket

from harmony_guard.errors import CommandError

HELP = "Serve guarded chat, Responses and Messages in front of llama.cpp, SGLang or vLLM."


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--upstream", required=True, metavar="URL", help="the engine's address")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8800, help="default: %(default)s")
    add("--no-key", action="store_true", help="serve beyond loopback with no key")
    add(
        "--allow-origin",
        action="append",
        default=[],
        type=_origin,
        metavar="ORIGIN",
        help="let web pages of this origin, or of any for '*', use the gateway; may be repeated",
    )
    add("--engine", choices=("llama.cpp", "sglang", "vllm"), help="default: ask the upstream")
    add(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="how long a turn may wait for a slot or a silent upstream (default: %(default)s)",
    )
    parser.epilog = (
        "The key that clients must send is read from HARMONY_GUARD_API_KEY, and the upstream's "
        "from HARMONY_GUARD_UPSTREAM_KEY. HARMONY_GUARD_MODE and the other settings apply."
    )


def run(args: argparse.Namespace) -> int:
    if not args.timeout > 0:
        raise CommandError("--timeout must be above 0")
    import asyncio

    import uvicorn

    from harmony_guard.decoding.guard import warm_up
    from harmony_guard.gateway.admission import KEY_VARIABLE
    from harmony_guard.gateway.app import create_app
    from harmony_guard.gateway.startup import Engine, connect, describe
    from harmony_guard.gateway.upstream import Upstream
    from harmony_guard.protocol.errors import SpecError
    from harmony_guard.protocol.vocabulary import linear_encoding
    from harmony_guard.serving import log, metrics
    from harmony_guard.serving.capture_writer import Capture
    from harmony_guard.serving.settings import GuardSettings, Mode

    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key or args.no_key or _is_loopback(args.host)):
        raise CommandError(
            f"with --host {args.host!r}, anyone who can reach the gateway could use its upstream. "
            f"Set {KEY_VARIABLE}, or pass --no-key"
        )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.logger.setLevel(logging.INFO)  # Ours alone: httpx would log the upstream's whole URL.
    try:
        settings = GuardSettings.from_environment(Mode.GUARD)
        capture = Capture.from_environment()
        upstream = Upstream(args.upstream, args.timeout)
    except SpecError as error:
        raise CommandError(str(error)) from None
    warm_up()
    linear_encoding()
    metrics.start_at_zero()
    gc.freeze()  # Or each full collection would scan all of torch, and hold up every stream.

    async def start() -> Engine:
        engine = await connect(upstream, args.engine, settings.mode)
        for line in describe(engine.adapter, settings):
            log.logger.info("harmony-guard: %s", line)
        return engine

    async def serve(listener: socket.socket) -> None:
        connecting = asyncio.create_task(start())
        app = create_app(upstream, connecting, settings, key, capture, args.allow_origin)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))

        def stop_if_unfit(task: "asyncio.Task[Engine]") -> None:
            server.should_exit |= not task.cancelled() and task.exception() is not None

        connecting.add_done_callback(stop_if_unfit)
        await server.serve([listener])
        if connecting.done():
            connecting.result()

    with _listen(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        log.logger.info("harmony-guard: listening at http://%s:%d/v1", address, port)
        with asyncio.Runner(loop_factory=uvicorn.Config("").get_loop_factory()) as runner:
            runner.run(serve(listener))
    return 0


def _origin(given: str) -> str:
    """As a browser sends it."""
    origin = given.lower().removesuffix("/")
    if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^\s/*,]+", origin):
        raise argparse.ArgumentTypeError(f"{given!r} is no origin, such as http://localhost:3000")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise CommandError(f"cannot listen on {host}: {error}") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise CommandError(f"cannot listen on {host}, port {port}: {error}") from None
