"""For the stand-in's worker. It serves no real traffic, so it has no start-up check."""

from typing import Any

from vllm.tasks import SupportedTask
from vllm.v1 import kv_cache_interface
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import (
    EMPTY_MODEL_RUNNER_OUTPUT,
    DraftTokenIds,
    LogprobsLists,
    ModelRunnerOutput,
)
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from harmony_guard.engines.vllm.compat import version

CacheSpec: Any = getattr(
    kv_cache_interface, "AttentionSpec" if version() >= (0, 35) else "FullAttentionSpec"
)
_HAS_INDEX = version() < (0, 34)


def runner_output(names: list[str], **fields: Any) -> ModelRunnerOutput:
    if _HAS_INDEX:
        fields["req_id_to_index"] = {name: index for index, name in enumerate(names)}
    return ModelRunnerOutput(req_ids=names, **fields)
