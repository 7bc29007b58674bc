"""How a command reports that it cannot do its job."""

from importlib.util import find_spec


class CommandError(Exception):
    """Printed as one message, with exit status 2 and no traceback."""


def require_vllm() -> None:
    if find_spec("vllm") is None:
        raise CommandError(
            "this command needs vLLM, which is not installed. "
            "In a clone of harmony-guard, run: uv pip install '.[vllm]'"
        )
