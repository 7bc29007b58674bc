"""The `harmony-guard` command.

Each command is a module with `HELP`, `configure(parser)` and `run(args) -> int`. A module
imports torch, xgrammar or vLLM only inside `run`, so that `--help` stays quick. Status 1 is
a command's verdict, so every error gives 2, even a crash.
"""

import argparse
import errno
import io
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module, metadata

from harmony_guard.errors import CommandError
from harmony_guard.files import printable

_COMMANDS = ("ab", "check", "demo", "doctor", "gateway", "grammar", "prompt", "standin")
_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)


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
        try:
            return int(args.run(args))
        finally:
            print(end="", flush=True)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader left, as `head` does.
        _discard_output()
        return 141
    except Exception as error:
        try:
            _report(f"harmony-guard {args.command}", error)
        except OSError:
            _discard_output()
        return 2


def _report(command: str, error: Exception) -> None:
    if isinstance(error, CommandError):
        print(f"{command}:", "\n".join(map(printable, error.args)), file=sys.stderr)
    elif isinstance(error, OSError) and error.errno in _WRITE_ERRORS:
        print(f"{command}: cannot write the output: {error.strerror}", file=sys.stderr)
        _discard_output()
    else:
        traceback.print_exception(error)


def _discard_output() -> None:
    """Keep the flush at exit from raising again."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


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
