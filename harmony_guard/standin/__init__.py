"""A tiny gpt-oss and a CPU worker for it, so that the real vLLM runs with no GPU or download.

vLLM imports this module in every process of every server in the environment, so it loads
nothing until it is asked to.
"""

import os
from contextlib import suppress
from pathlib import Path

MODEL_NAME = "harmony-guard-standin"

_SWITCH = "HARMONY_GUARD_STANDIN"
_DEFAULTS = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_V2_MODEL_RUNNER": "1",  # The worker takes its requests as that runner does.
    # A forked engine need not import vLLM a second time, and there is no CUDA state to spoil.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}


def environment() -> dict[str, str]:
    """This process's environment, with what makes vLLM run on the stand-in's worker."""
    return {**_DEFAULTS, **os.environ, _SWITCH: "1"}


def activate() -> Path:
    """Make vLLM run on the stand-in's worker in this process and its children.

    Call it before importing vLLM, and give the folder that it returns to `vllm.LLM`.
    """
    from harmony_guard.standin.model import ensure_model

    folder = ensure_model()
    os.environ.update(environment())
    return folder


def platform_plugin() -> str | None:
    """The `vllm.platform_plugins` entry point. vLLM refuses to start if two of them answer."""
    if os.environ.get(_SWITCH) != "1":
        return None
    from harmony_guard.engines.vllm.compat.platform import (
        PLATFORM_PLUGINS_GROUP,
        load_plugins_by_group,
    )

    plugins = load_plugins_by_group(PLATFORM_PLUGINS_GROUP).values()
    for plugin in plugins:
        # vLLM, too, takes a plugin that raises for one that did not find its hardware.
        with suppress(Exception):
            if plugin is not platform_plugin and plugin() is not None:
                return None
    return f"{__name__}.platform.StandinPlatform"
