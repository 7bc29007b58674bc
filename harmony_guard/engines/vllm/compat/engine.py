"""For every process that loads the plugin."""

import sys
import typing
from importlib import import_module
from typing import Any

import torch
from pydantic.dataclasses import rebuild_dataclass
from vllm.config import (
    KVTransferConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    StructuredOutputsConfig,
    VllmConfig,
    replace,
)
from vllm.exceptions import VLLMClientError, VLLMValidationError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import (
    EngineCoreEventType,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
)
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.request import StructuredOutputRequest

from harmony_guard.engines.vllm.compat import version

_SINCE_035 = version() >= (0, 35)
_HAS_TWO_RUNNERS = version() < (0, 34)

USED = {
    VllmConfig: "model_config parallel_config scheduler_config structured_outputs_config "
    "kv_transfer_config num_speculative_tokens "
    + ("use_v2_model_runner" if _HAS_TWO_RUNNERS else ""),
    KVTransferConfig: "is_kv_producer is_kv_consumer",
    ModelConfig: "model hf_config max_model_len get_vocab_size override_generation_config "
    "get_diff_sampling_param",
    ParallelConfig: "tensor_parallel_size pipeline_parallel_size",
    SchedulerConfig: "max_num_seqs",
    StructuredOutputsConfig: "backend",
    SamplingParams: "n max_tokens min_tokens stop stop_token_ids include_stop_str_in_output "
    "skip_special_tokens ignore_eos allowed_token_ids bad_words num_logprobs prompt_logprobs "
    "structured_outputs thinking_token_budget extra_args _all_stop_token_ids "
    "seed output_kind temperature prompt_logprob_token_ids routed_experts_prompt_start "
    + ("_stop_token_ids_set" if _SINCE_035 else ""),
    StructuredOutputsParams: "json json_object regex choice grammar structural_tag _backend",
    InputProcessor: "__init__(vllm_config) process_inputs(request_id,prompt,params) vllm_config "
    "tokenizer structured_outputs_config",
    EngineCore: "preprocess_add_request(request) structured_output_manager scheduler",
    EngineCoreRequest: "request_id sampling_params prompt_token_ids resumable reasoning_ended",
    EngineCoreOutput: "request_id trace_headers",
    EngineCoreOutputs: "outputs",
    Scheduler: "update_from_output(scheduler_output,model_runner_output) requests waiting "
    "schedule kv_cache_manager _free_request_blocks(request) "
    "_handle_blocked_waiting_request(request) connector ec_connector aux_output_connector "
    "_preempt_request(request,timestamp,drop_stale_output)",
    RequestQueue: "remove_request(request)",
    KVCacheManager: "get_block_ids(request_id)",
    SchedulerOutput: "scheduled_new_reqs scheduled_cached_reqs num_scheduled_tokens",
    NewRequestData: "from_request(request,block_ids,prefill_token_ids) num_computed_tokens",
    CachedRequestData: "req_ids num_computed_tokens",
    EngineCoreEventType: "SCHEDULED",
    ModelRunnerOutput: "req_ids sampled_token_ids",
    Request: "request_id sampling_params structured_output_request status is_finished num_tokens "
    "output_token_ids num_output_tokens num_stale_output_tokens drop_stale_output "
    "num_computed_tokens spec_token_ids _all_token_ids events record_event(event_type)",
    RequestStatus: "RUNNING",
    StructuredOutputRequest: "grammar",
    StructuredOutputManager: "__init__(vllm_config) grammar_init(request) grammar_bitmask "
    "accept_tokens(request,new_token_ids) tokenizer _grammar_bitmask "
    "_use_async_grammar_compilation",
    StructuredOutputGrammar: "fill_bitmask(bitmask,batch_index) accept_tokens(request_id,tokens) "
    "validate_tokens(tokens) rollback(num_tokens) is_terminated reset",
}


def add_backend_name(name: str) -> None:
    """The option's type is a Literal of vLLM's own backends."""
    config: Any = StructuredOutputsConfig
    field = config.__dataclass_fields__["backend"]
    names = typing.Literal[(*typing.get_args(field.type), name)]  # type: ignore[valid-type]
    field.type = config.__annotations__["backend"] = names
    config.__pydantic_fields__["backend"].annotation = names
    rebuild_dataclass(config, force=True)


def batch_line_class() -> type | None:
    """None unless this process may run a batch file. The runner is slow to import."""
    name = "vllm.entrypoints.launchers.run_batch"
    if name in sys.modules or sys.argv[1:2] == ["run-batch"]:
        return typing.cast(type, import_module(name).BatchRequestInput)
    return getattr(sys.modules["__main__"], "BatchRequestInput", None)  # Under `python -m`.


def allocate_bitmask(manager: StructuredOutputManager, config: VllmConfig) -> None:
    """Before 0.35 the manager would ask a backend of its own for this, and die without one."""
    if not _SINCE_035:
        rows = config.scheduler_config.max_num_seqs * (1 + config.num_speculative_tokens)
        words = -(-config.model_config.get_vocab_size() // 32)
        manager._grammar_bitmask = torch.full((rows, words), -1, dtype=torch.int32)


def has_old_runner(config: VllmConfig) -> bool:
    """0.33 falls back on its first model runner for some features."""
    return _HAS_TWO_RUNNERS and not getattr(config, "use_v2_model_runner")  # noqa: B009


def refresh_stop_tokens(params: SamplingParams) -> None:
    """vLLM derives these sets once, and in a single process never again."""
    stops = frozenset(params.stop_token_ids or ())
    params._all_stop_token_ids = params._all_stop_token_ids | stops
    if _SINCE_035:
        params._stop_token_ids_set = stops
