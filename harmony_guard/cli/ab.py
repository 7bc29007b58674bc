"""`harmony-guard ab`: how often the format breaks, with and without the guard."""

import argparse
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from harmony_guard.ab.plan import BUILT_IN, DEFAULT_ARMS, Arm, Run, Settings
from harmony_guard.errors import CommandError
from harmony_guard.files import printable
from harmony_guard.standin import MODEL_NAME

if TYPE_CHECKING:
    from harmony_guard.ab.results import Results

HELP = "Compare how often a model breaks the format with and without the guard."

_BUILTIN_REQUESTS = 200
_T = TypeVar("_T")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to measure").add_argument
    add("--base-url", metavar="URL", help="a vLLM server or a gateway, with or without /v1")
    add(
        "--model",
        metavar="PATH",
        help="a checkpoint to run through transformers; with --base-url, the served model's name",
    )
    add("--rebuild", metavar="DIR", type=Path, help="send nothing: report on a stored run")

    add = parser.add_argument_group("what to send").add_argument
    add(
        "--arms",
        metavar="LIST",
        type=_list_of(_arm),
        help=f"(default: {','.join(DEFAULT_ARMS)}; also {Arm.STOCK_PROMPT})",
    )
    add(
        "--requests",
        metavar="N",
        type=count,
        help=f"for each arm (default: {_BUILTIN_REQUESTS}, or a workload file once at each value)",
    )
    add(
        "--workload",
        metavar="FILE",
        help="chat, Responses or Anthropic requests as JSON Lines or a JSON array, a batch file, "
        "a capture file or folder, or one prompt a line",
    )
    add("--skip-bad-lines", action="store_true", help="count a workload's bad lines, and go on")
    add("--temperature", metavar="LIST", **_sweep(_temperature))
    add("--max-tokens", metavar="LIST", **_sweep(count))
    add("--sampling-policy", action="store_true", help="let the guard change sampling values")
    add("--seed", metavar="N", type=int, default=0, help="(default: 0)")

    add = parser.add_argument_group("how to run").add_argument
    add("--api", choices=("chat", "responses", "messages"), default="chat", help="(default: chat)")
    add(
        "--stream", action=argparse.BooleanOptionalAction, help="(default: on, if streams have ids)"
    )
    add("--concurrency", metavar="N", type=count, default=8, help="(default: 8)")
    add("--timeout", metavar="SECONDS", type=_seconds, default=600, help="a request (default: 600)")
    add(
        "--out",
        metavar="DIR",
        type=Path,
        default="ab-results",
        help="the same command resumes a run that is stored here (default: %(default)s)",
    )
    add(
        "--fail-above",
        metavar="RATE",
        type=_rate,
        help="exit with 1 if more of the most guarded arm's requests are malformed or ungraded",
    )
    parser.epilog = "A server's key is read from OPENAI_API_KEY."


def run(args: argparse.Namespace) -> int:
    if bool(args.rebuild) == bool(args.base_url or args.model):
        raise CommandError("give one of --base-url URL, --model PATH and --rebuild DIR")
    from harmony_guard.ab import session

    results = session.rebuild(args.rebuild) if args.rebuild else _compare(args)
    if args.fail_above is not None and (failure := results.gate(args.fail_above)):
        print(f"FAILED: {failure}")
        return 1
    if not all(figures.graded for figures in results.arms.values()):
        raise CommandError("an arm has no turn that could be graded")
    return 0


def _compare(args: argparse.Namespace) -> "Results":
    from harmony_guard.ab import session
    from harmony_guard.ab.builtin import builtin_workload
    from harmony_guard.ab.runner import ModelUnderTest
    from harmony_guard.ab.server import RemoteModel, find_model
    from harmony_guard.ab.workload import read_workload
    from harmony_guard.connection import Connection

    skipped: list[str] = []
    if args.workload:
        cases = read_workload(args.workload, skipped if args.skip_bad_lines else None)
    else:
        cases = builtin_workload()
    for problem in skipped:
        print(f"skipped {problem}", file=sys.stderr)
    names = ("temperature", "max_tokens", "sampling_policy", "seed")
    shared = {name: getattr(args, name) for name in names}
    target: ModelUnderTest
    if args.base_url:
        client = Connection(args.base_url, args.timeout)
        model, checkpoint = find_model(client, args.model)
        # Only a recent vLLM has strict tools, and only vLLM has token ids in its chat streams.
        engine = client.engine_behind_gateway()
        arms = [arm for arm in DEFAULT_ARMS if not engine or arm is not Arm.STRICT_TOOLS]
        stream = engine in (None, "vllm") if args.stream is None else args.stream
        settings = Settings(model, client.url, args.api, stream, args.concurrency, **shared)
        target = RemoteModel(client, settings)
    else:
        from harmony_guard.ab.local import LocalModel

        model = checkpoint = args.model
        settings = Settings(model, stream=False, concurrency=1, **shared)
        target, arms = LocalModel(settings), [Arm.OFF, Arm.REPAIR, Arm.GUARD]

    default_requests = len(cases) * len(settings.sweep) if args.workload else _BUILTIN_REQUESTS
    plan = Run(
        settings,
        arms=[arm for arm in Arm if arm in (args.arms or arms)],
        requests=args.requests or default_requests,
        workload=Path(args.workload).name if args.workload else BUILT_IN,
        cases=cases,
        skipped_lines=len(skipped),
        stand_in=model == MODEL_NAME or Path(checkpoint).name.startswith("standin-"),
    )
    return session.compare(plan, target, args.out)


def _checked(
    read: Callable[[str], _T], wanted: str, fits: Callable[[_T], bool] = lambda _: True
) -> Callable[[str], _T]:
    """An argument's type. Its error says what is `wanted`."""

    def check(text: str) -> _T:
        with suppress(ValueError):
            if fits(value := read(text)):
                return value
        raise argparse.ArgumentTypeError(f"'{printable(text)}' is not {wanted}")

    return check


def _share(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


count = _checked(int, "a whole number from 1 up", lambda number: number >= 1)
_arm = _checked(Arm, f"one of {', '.join(Arm)}")
_temperature = _checked(float, "a temperature, from 0 up", lambda value: 0 <= value < math.inf)
_seconds = _checked(float, "a number of seconds", lambda value: 0 < value < math.inf)
_rate = _checked(_share, "a rate such as 0.01 or 1%", lambda value: 0 <= value <= 1)


def _list_of(read: Callable[[str], _T]) -> Callable[[str], list[_T]]:
    return lambda text: list(dict.fromkeys(read(item.strip()) for item in text.split(",")))


def _sweep(read: Callable[[str], float]) -> dict[str, Any]:
    return {"type": _list_of(read), "default": [], "help": "values to sweep, with commas between"}
