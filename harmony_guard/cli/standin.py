"""`harmony-guard standin`: the real vLLM on the CPU, serving a tiny model."""

import argparse
import os

from harmony_guard.cli.errors import CommandError, require_vllm

HELP = "Serve a tiny stand-in for gpt-oss with vLLM, on the CPU."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [vllm serve flags]"
    parser.epilog = (
        "Every other flag goes to `vllm serve`. "
        "For the guard, add: --structured-outputs-config.backend harmony_guard"
    )
    parser.set_defaults(passthrough=[])


def run(args: argparse.Namespace) -> int:
    require_vllm()
    from harmony_guard.standin import environment
    from harmony_guard.standin.server import command

    env = environment()
    try:
        arguments = command(args.passthrough, env)
    except OSError as error:
        raise CommandError(
            f"cannot save the stand-in: {error}. Set HARMONY_GUARD_CACHE to a writable folder."
        ) from None
    os.execve(arguments[0], arguments, env)
