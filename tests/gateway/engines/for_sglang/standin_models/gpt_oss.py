"""The stand-in as an SGLang model. It keeps tokens and no KV cache, so no prefix may be skipped."""

from pathlib import Path

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

from harmony_guard.standin.network import PADDING, WINDOW, Network


class GptOssForCausalLM(torch.nn.Module):
    def __init__(self, config, **_):
        super().__init__()
        self.config = config
        self._network = Network.load(Path(config.name_or_path))
        self._tokens_by_slot = {}

    def load_weights(self, weights):
        """The network has read them."""

    def get_attention_sliding_window_size(self):
        return WINDOW - 1

    @torch.no_grad()
    def forward(self, input_ids, positions, forward_batch, **_):
        slots, windows = forward_batch.req_pool_indices.tolist(), []
        is_prefill = forward_batch.forward_mode.is_extend()
        sizes = forward_batch.extend_seq_lens.tolist() if is_prefill else 1
        for slot, new, at in zip(
            slots, input_ids.split(sizes), positions.split(sizes), strict=True
        ):
            tokens = self._tokens_by_slot.setdefault(slot, [])
            tokens[int(at[0]) :] = new.tolist()
            windows.append(([PADDING] * WINDOW + tokens)[-WINDOW:])
        logits = self._network(torch.tensor(windows))[:, -1, self._network.rows]
        return LogitsProcessorOutput(next_token_logits=logits.contiguous())


EntryClass = GptOssForCausalLM
