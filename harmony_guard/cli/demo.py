"""`harmony-guard demo`: the A/B comparison on a real vLLM, with no GPU and no download."""

import argparse
import signal
import sys
from pathlib import Path

from harmony_guard.ab.plan import DEFAULT_ARMS, Run, Settings
from harmony_guard.ab.workload import Case, ask, tool_exchange
from harmony_guard.cli.ab import count
from harmony_guard.cli.standin import require_vllm
from harmony_guard.errors import CommandError
from harmony_guard.standin import MODEL_NAME, topics

HELP = "Start vLLM on the stand-in model, compare it with and without the guard, and stop it."

_WORKLOAD = "the stand-in's questions"
_TEMPERATURES = [0.7, 1.0, 1.3]
_MAX_TOKENS = 96
_CONCURRENCY = 16


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--requests", metavar="N", type=count, default=300, help="for each arm (default: 300)"
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        default="ab-results/demo",
        help="an earlier demo's results there are replaced (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    require_vllm()
    from harmony_guard.ab import session
    from harmony_guard.ab.server import RemoteModel
    from harmony_guard.connection import Connection
    from harmony_guard.standin.server import ServerError, serve

    # The server has a session of its own, so no signal reaches it unless this process unwinds.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        session.discard(args.out, _WORKLOAD)
        print("Starting vLLM on the stand-in. This takes about a minute.", file=sys.stderr)
        with serve("--structured-outputs-config.backend", "harmony_guard") as server:
            client = Connection(server.url, timeout=300)
            settings = Settings(
                MODEL_NAME, client.url, concurrency=_CONCURRENCY, temperature=_TEMPERATURES
            )
            plan = Run(settings, DEFAULT_ARMS, args.requests, _WORKLOAD, workload(), stand_in=True)
            results = session.compare(plan, RemoteModel(client, settings), args.out, samples=1)
    except (ServerError, OSError) as error:
        raise CommandError(*str(error).splitlines()) from None
    if failure := results.gate(0):
        print(f"FAILED: {failure}")
    return 1 if failure else 0


def workload() -> list[Case]:
    """What the stand-in has learnt, so that "right" means something for it."""
    cases = []
    for question in topics.FUNCTION_QUESTIONS:
        request = ask(question.text, tools=list(topics.TOOLS), max_tokens=_MAX_TOKENS)
        expect = {"tool": question.tool, "arguments": question.arguments}
        cases.append(Case(request, "tool call", expect))
        exchange = tool_exchange("c1", str(question.tool), question.arguments, str(question.result))
        request = request | {"messages": request["messages"] + exchange}
        cases.append(Case(request, "tool result", {"tool": None}))
    groups = {"plain answer": topics.PLAIN_QUESTIONS, "JSON answer": topics.JSON_QUESTIONS}
    return cases + [
        Case(ask(question.text, max_tokens=_MAX_TOKENS), group, {"tool": None})
        for group, questions in groups.items()
        for question in questions
    ]
