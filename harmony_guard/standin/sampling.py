"""A request in the worker, and what its sampling parameters do to a row of logits."""

import math
import secrets
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from harmony_guard.engines.vllm.compat.engine import SamplingParams
from harmony_guard.standin.logits import Logits, bits_of


@dataclass(eq=False)
class RunningRequest:
    params: SamplingParams
    tokens: list[int]
    """The prompt, and then the output so far."""
    prompt_length: int
    computed: int
    """How many tokens the scheduler has sent through the model. A prefill may take many steps."""
    drafts: list[int] = field(default_factory=list)
    spare_seed: int = field(default_factory=lambda: secrets.randbits(63))

    @property
    def is_prefilled(self) -> bool:
        return self.computed >= len(self.tokens)


class Row(NamedTuple):
    """A place to sample at: after the first `length` tokens of a request, and then `drafts`."""

    request: RunningRequest
    length: int
    drafts: list[int]

    @property
    def position(self) -> int:
        """The index of the token to be sampled."""
        return self.length + len(self.drafts)

    @property
    def output(self) -> list[int]:
        return self.request.tokens[self.request.prompt_length : self.length] + self.drafts

    def tail(self, count: int) -> list[int]:
        return (self.request.tokens[max(self.length - count, 0) : self.length] + self.drafts)[
            -count:
        ]


def restrict(logits: Logits, row: Row) -> Logits:
    """The stages that vLLM runs between the grammar and any custom logits processor."""
    params = row.request.params
    if params.allowed_token_ids:
        logits = logits.masked(bits_of(params.allowed_token_ids))
    if params.logit_bias:
        logits = logits.shifted(params.logit_bias.keys(), params.logit_bias.values())
    if row.position < row.request.prompt_length + params.min_tokens:
        endless = logits.shifted(params.all_stop_token_ids, -math.inf)
        # A grammar that has nothing left but to stop overrules `min_tokens`.
        if params.structured_outputs is None or not endless.is_empty:
            logits = endless
    if params.repetition_penalty != 1:
        seen = {*row.request.tokens[: row.length], *row.drafts}
        logits = logits.penalised(seen, params.repetition_penalty)
    if params.frequency_penalty or params.presence_penalty:
        counts = Counter(row.output)
        costs = [-n * params.frequency_penalty - params.presence_penalty for n in counts.values()]
        logits = logits.shifted(counts, costs)
    if params.bad_words_token_ids:
        output = row.output
        banned = {
            last
            for *lead, last in params.bad_words_token_ids
            if not lead or output[-len(lead) :] == lead
        }
        logits = logits.shifted(banned, -math.inf)
    return logits


def shape(logits: Logits, params: SamplingParams) -> Logits:
    """The stages that vLLM runs after any custom logits processor."""
    if params.temperature == 0:
        return logits
    return logits.tempered(params.temperature).truncated(params.min_p, params.top_k, params.top_p)


def draw(logits: Logits, row: Row) -> int:
    """The noise depends on the seed and the position alone: not on the batch, nor on drafts."""
    params = row.request.params
    if params.temperature == 0:
        return logits.top(1)[0]
    seed = row.request.spare_seed if params.seed is None else params.seed % 2**64
    return shape(logits, params).sample(np.random.default_rng([row.position, seed]))
