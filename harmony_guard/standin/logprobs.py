"""The log-probabilities of one step, in the table that vLLM's scheduler slices."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from harmony_guard.engines.vllm.compat.engine import SamplingParams
from harmony_guard.engines.vllm.compat.standin import LogprobsLists
from harmony_guard.protocol.vocabulary import LOGITS_WIDTH
from harmony_guard.standin.logits import Logits


class Scores(NamedTuple):
    """The sampled token and then the top alternatives, a value for each, and its rank."""

    tokens: list[int]
    values: list[float]
    rank: int


def wants_scores(params: SamplingParams) -> bool:
    return params.logprobs is not None or bool(params.logprob_token_ids)


def score(logits: Logits, token: int, params: SamplingParams) -> Scores:
    count = LOGITS_WIDTH if params.logprobs == -1 else params.logprobs or 0
    tokens = [token, *(params.logprob_token_ids or logits.top(count))]
    return Scores(tokens, logits.at(np.array(tokens)).tolist(), logits.rank(token))


def tabulate(by_request: Sequence[Sequence[Scores]]) -> LogprobsLists | None:
    entries = [entry for scores in by_request for entry in scores]
    if not entries:
        return None
    shape = len(entries), max(len(entry.tokens) for entry in entries)
    tokens, values = np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
    for index, entry in enumerate(entries):
        tokens[index, : len(entry.tokens)] = entry.tokens
        values[index, : len(entry.tokens)] = entry.values
    ranks = np.array([entry.rank for entry in entries])
    return LogprobsLists(tokens, values, ranks, [0, *accumulate(map(len, by_request))])
