"""A logits processor whose output shows whether the worker told it the truth."""

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor


class Counting(LogitsProcessor):
    """With `count_by` in `vllm_xargs`, each token is the one before it plus that step.

    It gives token 0 instead if the slot's history and the row's context disagree.
    """

    def __init__(self, vllm_config, req_states):
        self.state, self.steps = req_states, {}

    def add_request(self, req_idx, sampling_params):
        self.steps[req_idx] = (sampling_params.extra_args or {}).get("count_by")
        return self.steps[req_idx] is not None

    def apply(self, logits, ctx):
        for row, slot in enumerate(ctx.expanded_idx_mapping.tolist()):
            if (step := self.steps[slot]) is None:
                continue
            history = self.state.all_token_ids.gpu[slot, : self.state.total_len.gpu[slot]]
            offset, prompt_length = ctx.expanded_local_pos[row], self.state.prompt_len.np[slot]
            truthful = (
                ctx.pos[row] == len(history) - 1 + offset
                and ctx.input_ids[row - offset] == history[-1]
                and bool((history[prompt_length - 1 :].diff() == step).all())
            )
            logits[row] = -torch.inf
            logits[row, (ctx.input_ids[row] + step) % logits.shape[1] if truthful else 0] = 0
        return logits
