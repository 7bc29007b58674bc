"""A worker that writes scripted turns, and fails as soon as attention would read a wrong block.

Through the scheduler's block tables it stores, in place of each position's keys and values, a
checksum of all the tokens up to there. A request's `extra_args` hold its `turn`, and in `strays`
the places where it wants an illegal token unless a mask forbids that.
"""

import zlib
from collections import Counter

import numpy as np
from vllm.v1.outputs import DraftTokenIds

from harmony_guard.engines.vllm.compat.standin import EMPTY_MODEL_RUNNER_OUTPUT, runner_output
from harmony_guard.protocol import rows
from tests.judge import MESSAGE
from tests.kv_cache.layout import TwoGroupWorker

STRAY = MESSAGE


class Sequence:
    def __init__(self, new):
        self.tokens, self.sums = [], []
        self.extend(map(int, new.prefill_token_ids))
        self.prompt, self.computed = new.prompt_len, new.num_computed_tokens
        self.tables = [list(table) for table in new.block_ids]
        self.turn, self.strays = (new.sampling_params.extra_args[key] for key in ("turn", "strays"))

    def extend(self, tokens):
        for token in tokens:
            self.tokens.append(token)
            self.sums.append(zlib.crc32(token.to_bytes(4), self.sums[-1] if self.sums else 0))

    def upcoming(self, count):
        """What the model wants next. After an illegal token it goes on with the turn."""
        done = len(self.tokens) - self.prompt
        places = range(done, done + count)
        return [(at in self.strays, self.turn[min(at, len(self.turn) - 1)]) for at in places]


class CheckingWorker(TwoGroupWorker):
    def load_model(self, **_):
        self.sequences, self.steps = {}, 0
        self.lookahead = self.vllm_config.num_hash_lookahead_tokens
        """Eagle's layer caches at each position something of the next token."""
        self.last_step = {}
        self.recomputed, self.missed_steps, self.cache_hits = Counter(), Counter(), Counter()

    def initialize_from_config(self, config):
        super().initialize_from_config(config)
        self.cache = np.zeros((self.blocks, self.cache_config.block_size), np.int64)

    def execute_model(self, step):
        self.step, self.steps = step, self.steps + 1
        for name in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self.sequences.pop(name, None)
        for new in step.scheduled_new_reqs:
            self._admit(new.req_id, Sequence(new))
        cached = step.scheduled_cached_reqs
        assert not {new.req_id for new in step.scheduled_new_reqs} & set(cached.req_ids)
        for name, more in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, blocks in zip(self.sequences[name].tables, more or (), strict=False):
                table += blocks
        self.last_step |= dict.fromkeys(step.num_scheduled_tokens, self.steps)
        return None if step.num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    def sample_tokens(self, grammar):
        masks = {}
        if grammar:
            names = grammar.structured_output_request_ids
            masks = dict(zip(names, np.split(grammar.grammar_bitmask, len(names)), strict=True))
        scheduled, sampled = self.step.num_scheduled_tokens, []
        for name, count in scheduled.items():
            sequence = self.sequences[name]
            drafts = len(self.step.scheduled_spec_decode_tokens.get(name, ()))
            start, end, new = sequence.computed, sequence.computed + count - drafts, []
            assert end <= len(sequence.tokens)
            if end == len(sequence.tokens):
                new = self._sample(sequence, min(drafts, self.steps % 4), masks.get(name))
                sequence.extend(new)
                end = len(sequence.tokens) - 1
            self._attend(sequence, start, end, drafts - len(new[1:]))
            sequence.computed = end
            sampled.append(new)
        return runner_output(list(scheduled), sampled_token_ids=sampled)

    def take_draft_token_ids(self):
        drafts = [[token for _, token in each.upcoming(3)] for each in self.sequences.values()]
        return DraftTokenIds(list(self.sequences), drafts)

    def _admit(self, name, sequence):
        drafts = self.step.scheduled_spec_decode_tokens.get(name, ())
        assert set(drafts) <= {-1}, "a worker has no drafts for a request that is new to it"
        self.sequences[name] = sequence
        if name in self.last_step:
            self.recomputed[name] += len(sequence.tokens) - sequence.computed
            self.missed_steps[name] += self.steps - self.last_step[name] - 1
        else:
            self.cache_hits[name] = sequence.computed

    def _sample(self, sequence, accepted, masks):
        return [
            STRAY if strays and (masks is None or rows.allows(masks[row], STRAY)) else token
            for row, (strays, token) in enumerate(sequence.upcoming(1 + accepted))
        ]

    def _attend(self, sequence, start, end, rejected):
        """Check all that the tokens from `start` on can see, and then store them."""
        sums = np.array(sequence.sums[self.lookahead : end + self.lookahead])
        size = self.cache_config.block_size
        for group, (table, window) in enumerate(zip(sequence.tables, self.windows, strict=True)):
            first = max(0, start - window + 1) if window else 0
            places = np.arange(first, end + rejected)
            cells = np.array(table)[places // size] * size + places % size
            assert cells.min() >= size, "the null block is in reach"
            values = np.concatenate([sums[first:] * 2 + group, np.full(rejected, -1)])
            old = start - first
            assert (self.cache.flat[cells[:old]] == values[:old]).all(), "a stale block"
            self.cache.flat[cells[old:]] = values[old:]
