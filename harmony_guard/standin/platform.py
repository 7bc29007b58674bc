"""What vLLM needs to know about a machine with no accelerator and no kernels."""

from typing import TYPE_CHECKING, Any

from harmony_guard.engines.vllm.compat.platform import Platform, PlatformEnum, VLLMValidationError

if TYPE_CHECKING:
    from harmony_guard.engines.vllm.compat.engine import VllmConfig

_UNSUPPORTED = ("prompt_logprobs", "prompt_logprob_token_ids")


class StandinPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"
    device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has only CUDA kernels, and the worker needs none."""

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """There is no attention backend to suit."""

    @classmethod
    def set_device(cls, device: Any) -> None:
        """Every thread is on the CPU already."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        parallel = vllm_config.parallel_config
        if parallel.world_size > 1:
            raise ValueError(
                "the stand-in cannot be split by tensor or pipeline parallelism; "
                "use --data-parallel-size"
            )
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.StandinWorker"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        for name in _UNSUPPORTED:
            if getattr(params, name, None) is not None:
                raise VLLMValidationError(f"the stand-in does not score prompts: leave out {name}")
