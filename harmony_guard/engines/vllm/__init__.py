"""The vLLM plugin.

    HTTP      endpoints -> exchange -> reading, parser     the flag, the parser and the report
    front end front_end, stops                             checks a request, also offline
    engine    backend                                      the mask

`plan` decides for all three, and `seams` ties them to vLLM.
"""

import logging
import os
import sys
from functools import cache
from importlib import metadata

from harmony_guard.engines.vllm.options import NAME, Mode, Options

__all__ = ["register"]

TESTED_VERSION = "0.35"


@cache
def register() -> None:
    """Attach to vLLM. Every vLLM process calls this through an entry point.

    Call it yourself only before `LLM(structured_outputs_config={"backend": "harmony_guard"})`,
    which checks the backend's name before it loads any plugin.

    Raises:
        RuntimeError: the guard was asked for and cannot work with this vLLM.
    """
    if os.environ.get("HARMONY_GUARD_BACKEND", "").lower() in ("off", "0", "false"):
        return
    default_mode = Options.from_environment(Mode.OFF).mode
    try:
        version = metadata.version("vllm")
        if not version.startswith(TESTED_VERSION + "."):
            raise RuntimeError(f"vLLM is at {version}")
        from harmony_guard.engines.vllm import seams

        seams.attach()
    except Exception as error:
        problem = (
            f"harmony-guard cannot attach to this vLLM: {error}. "
            f"It needs an unmodified vLLM {TESTED_VERSION}.x"
        )
        if default_mode is not Mode.OFF or _named_on_command_line():
            raise RuntimeError(problem) from error
        logging.getLogger(f"vllm.{NAME}").warning("%s. No request will be guarded.", problem)


def _named_on_command_line() -> bool:
    line = " ".join(sys.argv[1:]).replace("_", "-")
    _, flag, value = line.partition("--structured-outputs-config")
    return bool(flag) and "harmony-guard" in value.partition(" --")[0]
