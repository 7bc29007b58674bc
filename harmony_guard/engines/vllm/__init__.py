"""The vLLM plugin.

    api_server/         chat, messages, responses, completions -> endpoints -> client -> joining;
                        `inputs` for what passes no endpoint of ours
    offline/            llm, for `LLM`'s own methods; replies, for our `chat`
    engine_core/        backend -> grammar, scheduler -> rewind
    logits_processor    in the worker, in place of both

`patches` ties them to vLLM, `channels` to each other, and `compat` holds vLLM's own names.
"""

import logging
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harmony_guard.engines.vllm import compat
from harmony_guard.serving import log
from harmony_guard.serving.settings import NAME, GuardSettings, Mode

if TYPE_CHECKING:
    from harmony_guard.engines.vllm.offline.replies import Reply, chat

__all__ = ["Reply", "chat", "register"]


def __getattr__(name: str) -> Any:
    if name in __all__:  # Every vLLM process imports this module, and most need no front end.
        from harmony_guard.engines.vllm.offline import replies

        return getattr(replies, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@cache
def register() -> None:
    """Attach to vLLM. Every vLLM process calls this through an entry point.

    Call it yourself only before `LLM(structured_outputs_config={"backend": "harmony_guard"})`,
    which checks the backend's name before it loads any plugin.

    Raises:
        RuntimeError: the guard was asked for and cannot work with this vLLM.
    """
    log.logger = logging.getLogger(f"vllm.{NAME}")
    if not is_enabled(os.environ):
        return
    is_named = _named_on_command_line()
    settings = GuardSettings.from_environment(Mode.GUARD if is_named else Mode.OFF)
    try:
        compat.check("engine")
        from harmony_guard.engines.vllm import patches

        patches.attach(settings)
    except Exception as error:
        problem = f"harmony-guard cannot attach: {error}. It is tested with vLLM {compat.TESTED}"
        if settings.mode is not Mode.OFF or is_named:
            raise RuntimeError(problem) from error
        log.logger.warning("%s. No request will be guarded.", problem)
    else:
        if compat.version() > compat.NEWEST:
            log.logger.warning(
                "harmony-guard is tested with vLLM %s, and this one is newer. It attaches "
                "wherever its start-up checks pass.",
                compat.TESTED,
            )


def is_enabled(environment: Mapping[str, str]) -> bool:
    return environment.get("HARMONY_GUARD_BACKEND", "").lower() not in ("off", "0", "false")


def _named_on_command_line() -> bool:
    """Or in the file that `--config` names. vLLM has parsed neither yet."""
    text = " ".join(sys.argv[1:])
    for flag, path in pairwise(sys.argv):
        if flag == "--config":
            with suppress(OSError, ValueError):  # vLLM will say what is wrong with it.
                text += re.sub("#.*", "", Path(path).read_text())
    return bool(re.search(rf"backend\W+{NAME}\b", text))
