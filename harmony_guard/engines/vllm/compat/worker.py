"""For the logits processor, whose interface is public."""

from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor, UvaBackedTensor
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
    build_custom_logits_processors,
)

USED = {
    LogitsProcessor: "add_request(req_idx,sampling_params) apply(logits,ctx) apply_staged_writes "
    "validate_params(sampling_params)",
    LogitsContext: "idx_mapping idx_mapping_np expanded_idx_mapping input_ids",
    LogitsProcRequestState: "vocab_size device all_token_ids total_len prompt_len prefill_len",
    StagedWriteTensor: "gpu",
    UvaBackedTensor: "np",
}
