"""`harmony-guard standin`: a real engine on the CPU, serving a tiny model."""

import argparse
import os
import shutil
from importlib.util import find_spec

from harmony_guard.errors import CommandError

HELP = "Serve a tiny stand-in for gpt-oss with vLLM or llama.cpp, on the CPU."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--engine {vllm,llama.cpp}] [the engine's flags]"
    parser.add_argument(
        "--engine", choices=("vllm", "llama.cpp"), default="vllm", help="default: %(default)s"
    )
    parser.epilog = (
        "Every other flag goes to `vllm serve` or `llama-server`. "
        "For the guard in vLLM, add: --structured-outputs-config.backend harmony_guard"
    )
    parser.set_defaults(passthrough=[])


def run(args: argparse.Namespace) -> int:
    from harmony_guard.standin import environment
    from harmony_guard.standin.server import command, llama_command

    env = environment()
    try:
        if args.engine == "vllm":
            require_vllm()
            arguments = command(args.passthrough, env)
        else:
            program = _llama_server()
            arguments = [program, *llama_command(args.passthrough)[1:]]
    except OSError as error:
        raise CommandError(
            f"cannot save the stand-in: {error}. Set HARMONY_GUARD_CACHE to a writable folder."
        ) from None
    os.execve(arguments[0], arguments, env)


def _llama_server() -> str:
    if program := shutil.which("llama-server"):
        return program
    raise CommandError(
        "llama-server is not on the PATH. Install llama.cpp, as with: "
        "conda install -c conda-forge llama.cpp"
    )


def require_vllm() -> None:
    if find_spec("vllm") is None:
        raise CommandError(
            "this command needs vLLM, which is not installed. "
            "In a clone of harmony-guard, run: uv pip install '.[vllm]'"
        )
