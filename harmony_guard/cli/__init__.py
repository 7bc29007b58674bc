"""The `harmony-guard` command.

Each command is a module with `HELP`, `configure(parser)` and `run(args) -> int`. A module
imports torch, xgrammar or vLLM only inside `run`, so that `--help` stays quick.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from harmony_guard.cli.errors import CommandError
from harmony_guard.files import UnreadableFileError

_COMMANDS = ("ab", "check", "demo", "doctor", "gateway", "grammar", "standin")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for what the terminal's encoding lacks
    parser = _parser()
    args, unknown = parser.parse_known_args(argv)
    if "passthrough" in args:
        args.passthrough = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        return int(args.run(args))
    except (CommandError, UnreadableFileError) as error:
        print(f"harmony-guard {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Keep the flush at exit from raising again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="harmony-guard", description="Keep gpt-oss inside the Harmony format."
    )
    parser.add_argument("--version", action="version", version=metadata.version("harmony-guard"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name, help=module.HELP, description=module.HELP, allow_abbrev=False
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser
