"""vLLM's `EngineCore` on the checking worker, driven step by step.

Import it in a process that has called `standin.activate`.
"""

import itertools
import random
from contextlib import ExitStack
from unittest.mock import patch

from vllm import EngineArgs, SamplingParams
from vllm.config import VllmConfig
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from harmony_guard.decoding import utf8
from harmony_guard.standin.model import ensure_model
from tests.judge import RETURN, ids
from tests.kv_cache.worker import CheckingWorker

_WORDS = sorted(set(range(1000, 9000)) - utf8.fragments())
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
_EAGLE = {"num_lookahead_tokens": 3, "num_prefill_lookahead_tokens": 1}
"""With the hashes' lookahead, all that the scheduler makes of Eagle, which needs weights."""


class Engine:
    """`drafts` is None, "ngram" or "eagle". Other options are those of `EngineArgs`."""

    def __init__(self, blocks, drafts=None, **options):
        options = {"async_scheduling": True, "max_model_len": 4096, "max_num_seqs": 32} | options
        config = EngineArgs(
            str(ensure_model()),
            worker_cls=f"{CheckingWorker.__module__}.{CheckingWorker.__name__}",
            enforce_eager=True,
            block_size=16,
            num_gpu_blocks_override=blocks,
            speculative_config=drafts and dict(_NGRAM),
            **{"max_num_batched_tokens": 512} | options,
        ).create_engine_config()
        with ExitStack() as stack:
            if drafts == "eagle":
                for name, value in _EAGLE.items():
                    stack.enter_context(patch.object(VllmConfig, name, value))
                stack.enter_context(patch.object(type(config), "num_hash_lookahead_tokens", 1))
                vars(config)["num_hash_lookahead_tokens"] = 1
            self.core = EngineCore(config, Executor.get_class(config), True)
        self.scheduler = self.core.scheduler
        self.worker = self.core.model_executor.driver_worker.worker
        self.dice, self._numbers = random.Random(0), itertools.count()
        self.turns, self.unwritten = {}, {}

    def prompt(self, length):
        head, tail = ids("<|start|>user<|message|>"), ids("<|end|><|start|>assistant")
        return [*head, *self.dice.choices(_WORDS, k=length - len(head) - len(tail)), *tail]

    def add(self, prompt, words, strays=(), mode="guard", **fields):
        """A turn that reasons for so many words. Returns its request."""
        turn = [*ids("<|channel|>analysis<|message|>"), *self.dice.choices(_WORDS, k=words)]
        turn += ids("<|end|><|start|>assistant<|channel|>final<|message|>Done.<|return|>")
        extra = {"harmony_guard": mode, "turn": turn, "strays": set(strays)}
        room = self.core.vllm_config.model_config.max_model_len - len(prompt)
        params = SamplingParams(max_tokens=room, stop_token_ids=[RETURN], extra_args=extra)
        number = next(self._numbers)
        name = f"request-{number}"
        sent = EngineCoreRequest(
            name, prompt, None, params, None, number, None, None, None, **fields
        )
        request, wave = self.core.preprocess_add_request(sent)
        self.core.add_request(request, wave)
        self.turns[name] = self.unwritten[name] = turn
        return request

    def step(self):
        """Fails if a client would get anything but the next tokens of its turn."""
        outputs, has_run = self.core.step_fn()
        self.core.post_step(has_run)
        for output in (each for client in (outputs or {}).values() for each in client.outputs):
            rest, new = self.unwritten.pop(output.request_id), output.new_token_ids
            assert new == rest[: len(new)] and output.finished == (new == rest)
            if not output.finished:
                self.unwritten[output.request_id] = rest[len(new) :]

    def step_until(self, is_done, meanwhile=lambda: None):
        for _ in range(20_000):
            if is_done():
                return
            meanwhile()
            self.step()
        raise AssertionError("a request is stuck")

    def abort(self, name):
        self.core.abort_requests([name])
        del self.unwritten[name]

    def drain(self):
        """Let every turn end. All blocks must then be free, but for the null block."""
        self.step_until(
            lambda: not (self.unwritten or self.scheduler.has_requests() or self.core.batch_queue)
        )
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1, "blocks have leaked"
