"""The stand-in's worker on a vLLM too old for the plugin, whose names it would import."""

import sys
from types import SimpleNamespace

from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData

NewRequestData.prompt_len = property(lambda new: len(new.prompt_token_ids))

_COMPAT = "harmony_guard.engines.vllm.compat"
sys.modules[f"{_COMPAT}.engine"] = SimpleNamespace(
    SamplingParams=SamplingParams, VllmConfig=VllmConfig
)
sys.modules[f"{_COMPAT}.worker"] = SimpleNamespace(
    LogitsContext=None, build_custom_logits_processors=lambda *_: []
)

from harmony_guard.standin.worker import StandinWorker as Worker  # noqa: E402, F401
