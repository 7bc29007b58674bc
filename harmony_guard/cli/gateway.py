"""`harmony-guard gateway`: the guard in front of an engine that has no plugin."""

import argparse
import gc
import ipaddress
import logging
import os
import socket

from harmony_guard.cli.errors import CommandError

HELP = "Serve guarded chat, Responses and Messages in front of llama.cpp, SGLang or vLLM."


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--upstream", required=True, metavar="URL", help="the engine's address")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8800, help="default: %(default)s")
    add("--engine", choices=("llama.cpp", "sglang", "vllm"), help="default: ask the upstream")
    add(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="how long the upstream may stay silent (default: %(default)s)",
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
    from harmony_guard.gateway.startup import connect
    from harmony_guard.gateway.upstream import Upstream
    from harmony_guard.protocol.errors import SpecError
    from harmony_guard.protocol.vocabulary import linear_encoding
    from harmony_guard.serving import log, metrics
    from harmony_guard.serving.capture import Capture
    from harmony_guard.serving.settings import GuardSettings, Mode

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.logger.setLevel(logging.INFO)  # Ours alone: httpx would log the upstream's whole URL.
    try:
        settings = GuardSettings.from_environment(Mode.GUARD)
        capture = Capture.from_environment()
        upstream = Upstream(args.upstream, args.timeout)
        engine = asyncio.run(connect(upstream, args.engine, settings.mode))
    except SpecError as error:
        raise CommandError(str(error)) from None
    warm_up()
    linear_encoding()
    metrics.start_at_zero()

    key = os.environ.get(KEY_VARIABLE, "").strip()
    with _listen(args.host, args.port) as listener:
        host, port = listener.getsockname()[:2]
        if not key and not ipaddress.ip_address(host).is_loopback:
            log.logger.warning(
                "harmony-guard: anyone who can reach it may use it; set %s", KEY_VARIABLE
            )
        log.logger.info(
            "harmony-guard: serving %s from %s at http://%s:%d/v1, in mode %s (%s)",
            *(engine.adapter.model, engine.adapter.name),
            *(f"[{host}]" if ":" in host else host, port, settings.mode),
            settings.describe(),
        )
        app = create_app(engine, settings, key, capture)
        gc.freeze()  # Or each full collection would scan all of torch, and hold up every stream.
        uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).run([listener])
    return 0


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise CommandError(f"cannot listen on {host}, port {port}: {error}") from None
