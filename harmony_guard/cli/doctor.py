"""`harmony-guard doctor`."""

import argparse
from collections.abc import Iterator

from harmony_guard.doctor.findings import Finding, Status
from harmony_guard.errors import CommandError
from harmony_guard.files import printable

HELP = "Check that an install, a checkpoint or a server is set up for Harmony."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="?",
        metavar="MODEL_OR_URL",
        help="a model folder, a hub name or a server's URL (default: only this install)",
    )
    parser.add_argument("--model", help="on a server, the model to ask (default: its first)")
    parser.epilog = (
        "A server's key is read from OPENAI_API_KEY. "
        "Exit status: 0 if all is fine, 1 for problems, 2 if something could not be checked."
    )


def run(args: argparse.Namespace) -> int:
    seen = set()
    for finding in _findings(args.target, args.model):
        seen.add(finding.status)
        print(f"{finding.status:8} {finding.check}: {printable(finding.message)}", flush=True)
        if finding.fix:
            print(f"{'':8} fix: {finding.fix}", flush=True)
    return 1 if Status.PROBLEM in seen else 2 if Status.UNKNOWN in seen else 0


def _findings(target: str | None, model: str | None) -> Iterator[Finding]:
    if target is not None and target.lower().startswith(("http://", "https://")):
        from harmony_guard.doctor.server import check_server

        # This machine's packages say nothing about the server's.
        yield from check_server(target, model)
        return
    if model is not None:
        raise CommandError("--model is for a server; give its URL, with http:// or https://")
    if target == "":
        raise CommandError("the target is empty; give a model folder, a hub name or a URL")
    from harmony_guard.doctor.install import check_install

    yield from check_install()
    if target is not None:
        from harmony_guard.doctor.checkpoint import check_checkpoint

        yield from check_checkpoint(target)
