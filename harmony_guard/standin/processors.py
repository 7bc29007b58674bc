"""Drive `--logits-processors` classes the way vLLM's GPU runner does."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from harmony_guard.engines.vllm.compat.engine import VllmConfig
from harmony_guard.engines.vllm.compat.worker import LogitsContext, build_custom_logits_processors
from harmony_guard.protocol.vocabulary import LOGITS_WIDTH
from harmony_guard.standin.logits import Logits
from harmony_guard.standin.sampling import Row, RunningRequest


class Processors:
    """The loaded processors, and the table of request slots that they read."""

    def __init__(self, config: VllmConfig) -> None:
        size = config.scheduler_config.max_num_seqs
        state: Any = SimpleNamespace(
            device=torch.device("cpu"),
            max_num_reqs=size,
            vocab_size=LOGITS_WIDTH,
            all_token_ids=_device_buffer(size, config.model_config.max_model_len),
            total_len=_device_buffer(size),
            prompt_len=_mirrored_buffer(size),
            prefill_len=_mirrored_buffer(size),
        )
        self._state = state
        self._processors = build_custom_logits_processors(
            config, state, False, config.model_config.logits_processors or ()
        )
        self._free = list(range(size))
        self._slots: dict[RunningRequest, int] = {}
        self._claimed: set[RunningRequest] = set()

    def admit(self, requests: Sequence[RunningRequest]) -> None:
        if not (self._processors and requests):
            return
        for request in requests:
            slot = self._slots[request] = self._free.pop()
            self._state.prompt_len.np[slot] = request.prompt_length
            self._state.prefill_len.np[slot] = len(request.tokens)
            self._state.total_len.gpu[slot] = 0
            claims = [each.add_request(slot, request.params) for each in self._processors]
            if any(claims):
                self._claimed.add(request)
        # As on a GPU, a request's tokens cannot be read until the writes are flushed.
        for request in requests:
            self._publish(request)
        for processor in self._processors:
            processor.apply_staged_writes()

    def release(self, request: RunningRequest) -> None:
        if request in self._slots:
            self._free.append(self._slots.pop(request))
            self._claimed.discard(request)

    def apply(self, rows: Sequence[Row], logits: list[Logits]) -> list[Logits]:
        """Run the whole batch through every processor, if any has claimed a request in it."""
        ends = {row.request: row.position for row in rows}
        if self._claimed.isdisjoint(ends):
            return logits
        for request in ends:
            self._publish(request)
        slots = np.array([self._slots[request] for request in ends], np.intp)
        context = LogitsContext(
            expanded_idx_mapping=torch.tensor([self._slots[row.request] for row in rows]),
            idx_mapping=torch.from_numpy(slots),
            idx_mapping_np=slots,
            expanded_local_pos=torch.tensor([len(row.drafts) for row in rows], dtype=torch.int32),
            input_ids=torch.tensor([row.tail(1)[0] for row in rows], dtype=torch.int32),
            pos=torch.tensor([row.position - 1 for row in rows]),
            seq_lens_upper_bound_np=np.array(list(ends.values()), np.int32),
        )
        dense = torch.empty(len(rows), LOGITS_WIDTH)
        for target, source in zip(dense.numpy(), logits, strict=True):
            target[:] = source.dense()
        for processor in self._processors:
            dense = processor.apply(dense, context)
        return [old.with_dense(new) for old, new in zip(logits, dense.numpy(), strict=True)]

    def _publish(self, request: RunningRequest) -> None:
        slot = self._slots[request]
        history, lengths = self._state.all_token_ids.gpu.numpy(), self._state.total_len.gpu.numpy()
        start, end = lengths[slot], min(len(request.tokens), history.shape[1])
        history[slot, start:end] = request.tokens[start:end]
        lengths[slot] = end


# vLLM's own buffers need pinned memory and Triton. These have the attributes that can be read.
def _device_buffer(*shape: int) -> SimpleNamespace:
    return SimpleNamespace(gpu=torch.from_numpy(np.zeros(shape, np.int32)))


def _mirrored_buffer(size: int) -> SimpleNamespace:
    tensor = torch.zeros(size, dtype=torch.int32)
    return SimpleNamespace(gpu=tensor, cpu=tensor, np=tensor.numpy())
