"""How a command reports that it cannot do its job."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from importlib.util import find_spec

from harmony_guard.files import UnreadableFileError

_Command = Callable[[argparse.Namespace], int]


class CommandError(Exception):
    """Printed as one message, with exit status 2 and no traceback."""


def fails_with_2(run: _Command) -> _Command:
    """For a command whose status 1 is a verdict. Python would also give 1 for any exception."""

    @wraps(run)
    def guarded(args: argparse.Namespace) -> int:
        try:
            try:
                return run(args)
            finally:
                sys.stdout.flush()
        except (CommandError, UnreadableFileError, BrokenPipeError):
            raise
        except OSError as error:
            with suppress(OSError):
                cause = f"cannot write the output: {error.strerror or error}"
                print(f"harmony-guard {args.command}: {cause}", file=sys.stderr, flush=True)
            for stream in (sys.stdout, sys.stderr):  # Keep the flush at exit from raising again.
                with suppress(OSError):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        except Exception:
            traceback.print_exc()
        return 2

    return guarded


def require_vllm() -> None:
    if find_spec("vllm") is None:
        raise CommandError(
            "this command needs vLLM, which is not installed. "
            "In a clone of harmony-guard, run: uv pip install '.[vllm]'"
        )
