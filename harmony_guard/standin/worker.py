"""A vLLM worker that runs the stand-in on the CPU, behind the real scheduler."""

import random
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harmony_guard.engines.vllm.compat import standin as vllm
from harmony_guard.standin import logprobs, sampling
from harmony_guard.standin.logits import Bits, Logits, bits_of
from harmony_guard.standin.network import PADDING, WINDOW, Network
from harmony_guard.standin.processors import Processors
from harmony_guard.standin.sampling import Row, RunningRequest

_CACHE_TOKENS = 1 << 20
_ROWS_PER_PASS = 16
"""Few enough for the keys and values to stay in the processor's cache."""
_NO_DRAFT = -1


class StandinWorker(vllm.WorkerBase):
    """Keeps each request's tokens and nothing else: the network needs no KV cache."""

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        torch.set_num_threads(1)  # leave the other cores to the API server

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self._network = Network.load(Path(self.model_config.model))
        self._known = self._network.known.numpy()
        self._unknown = ~bits_of(self._known)
        self._processors = Processors(self.vllm_config)
        self._requests: dict[str, RunningRequest] = {}
        self._step: dict[str, list[Row]] = {}
        self._order = random.Random(0)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """No cache is allocated, but the scheduler counts its blocks and can run out of them."""
        return {"attention": vllm.FullAttentionManager.layer_config(self._cache_spec())}

    def get_kv_cache_spec(self) -> dict[str, Any]:
        """The same, as vLLM asks for it before 0.35."""
        return {"attention": self._cache_spec()}

    def determine_available_memory(self) -> int:
        spec = self._cache_spec()
        return int(_CACHE_TOKENS // spec.block_size * spec.page_size_bytes)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def get_supported_tasks(self) -> tuple[vllm.SupportedTask, ...]:
        return ("generate",)

    def compile_or_warm_up_model(self) -> vllm.CompilationTimes:
        return vllm.CompilationTimes(language_model=0, encoder=0)

    def _nothing(self, *args: Any) -> None:
        return None

    initialize_from_config = execute_dummy_batch = reset_encoder_cache = _nothing
    probe_forward = synchronize_device = _nothing

    def execute_model(
        self, scheduler_output: vllm.SchedulerOutput
    ) -> vllm.ModelRunnerOutput | None:
        """Lay out the step's rows. The work waits for `sample_tokens`, which brings the masks."""
        self._update_requests(scheduler_output)
        scheduled = list(scheduler_output.num_scheduled_tokens.items())
        # The GPU runner reorders its batch, and logits processors must cope with that.
        self._order.shuffle(scheduled)
        self._step = {}
        for name, count in scheduled:
            request = self._requests[name]
            drafts = scheduler_output.scheduled_spec_decode_tokens.get(name, [])
            request.computed += count - len(drafts)
            if self.scheduler_config.async_scheduling:  # it schedules placeholders
                drafts = request.drafts[: len(drafts)]
            drafts = list(takewhile(lambda token: token != _NO_DRAFT, drafts))
            length = min(request.computed, len(request.tokens))
            self._step[name] = [Row(request, length, drafts[:n]) for n in range(len(drafts) + 1)]
        return None if self._step else vllm.EMPTY_MODEL_RUNNER_OUTPUT

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: vllm.GrammarOutput | None) -> vllm.ModelRunnerOutput:
        rows = [row for own in self._step.values() for row in own]
        raw = [
            logits if mask is None else logits.masked(mask)
            for logits, mask in zip(self._forward(rows), self._masks(grammar_output), strict=True)
        ]
        processed = self._processors.apply(rows, list(map(sampling.restrict, raw, rows)))
        remaining = zip(raw, processed, strict=True)
        results = [
            self._advance(own, [next(remaining) for _ in own]) for own in self._step.values()
        ]
        return vllm.runner_output(
            list(self._step),
            sampled_token_ids=[tokens for tokens, _ in results],
            logprobs=logprobs.tabulate([scores for _, scores in results]),
        )

    def take_draft_token_ids(self) -> vllm.DraftTokenIds:
        drafts = [list(request.drafts) for request in self._requests.values()]
        return vllm.DraftTokenIds(list(self._requests), drafts)

    def choose(self, logits: Logits, row: Row) -> int:
        """Pick the token for one row."""
        return sampling.draw(logits, row)

    def propose(self, request: RunningRequest) -> list[int]:
        """Draft the request's next tokens. The stand-in has no drafter; a subclass may."""
        return []

    def _cache_spec(self) -> Any:
        return vllm.CacheSpec(
            block_size=self.cache_config.block_size,
            num_kv_heads=self.model_config.get_total_num_kv_heads(),
            head_size=self.model_config.get_head_size(),
            dtype=torch.float32,
        )

    def _update_requests(self, step: vllm.SchedulerOutput) -> None:
        # A preempted request comes back as a new one, with its output so far.
        admitted = {
            new.req_id: RunningRequest(
                new.sampling_params,
                list(map(int, new.prefill_token_ids)),
                new.prompt_len,
                new.num_computed_tokens,
            )
            for new in step.scheduled_new_reqs
            if new.sampling_params is not None
        }
        for name in sorted({*step.finished_req_ids, *(step.preempted_req_ids or ()), *admitted}):
            if request := self._requests.pop(name, None):
                self._processors.release(request)
        self._requests |= admitted
        self._processors.admit(list(admitted.values()))

    def _forward(self, rows: Sequence[Row]) -> Iterator[Logits]:
        windows = np.full((len(rows), WINDOW), PADDING)
        for window, row in zip(windows, rows, strict=True):
            tail = row.tail(WINDOW)
            window[-len(tail) :] = tail
        for part in torch.from_numpy(windows).split(_ROWS_PER_PASS):
            for values in self._network(part)[:, 0].double().numpy():
                yield Logits(self._known, values[:-1], self._unknown, float(values[-1]))

    def _masks(self, grammar: vllm.GrammarOutput | None) -> Iterator[Bits | None]:
        """A mask for each row. A request owns as many as it could have drafts, and one more."""
        owned = {}
        if grammar is not None:
            names = grammar.structured_output_request_ids
            blocks = np.split(grammar.grammar_bitmask.view(np.uint8), len(names))
            owned = dict(zip(names, blocks, strict=True))
        for name, rows in self._step.items():
            yield from owned[name][: len(rows)] if name in owned else [None] * len(rows)

    def _advance(
        self, rows: Sequence[Row], logits: Sequence[tuple[Logits, Logits]]
    ) -> tuple[list[int], list[logprobs.Scores]]:
        """Sample a request's rows for as long as each token is the one that was drafted.

        For drafts that come with no probabilities, this is exactly rejection sampling.
        """
        request = rows[0].request
        tokens: list[int] = []
        scores = []
        if not request.is_prefilled:
            return [], []
        for row, (raw, processed) in zip(rows, logits, strict=True):
            if row.drafts != tokens:
                break
            tokens.append(self.choose(processed, row))
            if logprobs.wants_scores(request.params):
                stage, scale = self.model_config.logprobs_mode.split("_")
                shown = raw if stage == "raw" else sampling.shape(processed, request.params)
                shown = shown.normalised() if scale == "logprobs" else shown
                scores.append(logprobs.score(shown, tokens[-1], request.params))
        request.tokens += tokens
        request.computed = len(request.tokens) - 1
        request.drafts = self.propose(request)
        return tokens, scores
