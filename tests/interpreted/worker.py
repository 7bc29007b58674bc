"""vLLM's own `GPUModelRunner` as a worker, with the stand-in for its model.

Import it in a process that has TRITON_INTERPRET=1 and CUDA_VISIBLE_DEVICES="". The block tables
and slot mappings are vLLM's too. Where attention would cache keys and values, the model caches
token ids, so a wrong or stale block changes what it writes.
"""

import contextlib
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 (vLLM's own no-op streams, events and pinning)
from triton.runtime import interpreter
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.v1.worker.gpu import buffer_utils, model_runner
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.sample import sampler

from harmony_guard.protocol.vocabulary import Marker
from harmony_guard.standin.network import PADDING, WINDOW, Network
from harmony_guard.standin.worker import StandinWorker

STRAY_EVERY = 13
"""At each position that this divides, the model wants a marker that is nearly always illegal."""

_OVER_THE_VOCABULARY = {
    "_apply_grammar_bitmask_kernel",
    "_gumbel_sample_kernel",
    "_resample_kernel",
    "_temperature_kernel",
}


def _launch(executor, *args, stock=interpreter.GridExecutor.__call__, **kwargs):
    """The interpreter takes its time for each block, so give each row a single one."""
    if executor.fn.__name__ in _OVER_THE_VOCABULARY:
        grid = executor.grid(kwargs) if callable(executor.grid) else executor.grid
        executor.grid, kwargs["BLOCK_SIZE"] = (grid[0], 1), 1 << 18
        for maxima in filter(torch.is_tensor, args):
            if maxima.is_floating_point() and maxima.shape == tuple(grid):
                maxima.fill_(-torch.inf)  # Those of the blocks that no longer run.
    # It would patch all of `triton.language` again at every call of a device function.
    patch_once = patch.object(interpreter, "_patch_lang", cache(interpreter._patch_lang))
    with patch_once, np.errstate(all="ignore"):
        return stock(executor, *args, **kwargs)


interpreter.GridExecutor.__call__ = _launch
buffer_utils.is_uva_available = lambda: True
model_runner.DeviceMemoryProfiler = lambda: contextlib.nullcontext(
    SimpleNamespace(consumed_memory=0)
)


class Model(torch.nn.Module):
    """A position's hidden state is its number, and the window of tokens that ends there."""

    def __init__(self, folder, block_size):
        super().__init__()
        self.network, self.block_size = Network.load(Path(folder)), block_size
        self.cache = torch.zeros(1 << 20, dtype=torch.long)

    def forward(self, input_ids, positions, **_):
        batch, table, slots = self.step
        self.cache[slots[: len(input_ids)]] = input_ids.long().clamp(min=0)
        owners = torch.arange(batch.num_reqs).repeat_interleave(
            torch.tensor(batch.num_scheduled_tokens)
        )
        seen = positions[:, None] + torch.arange(1 - WINDOW, 1)
        blocks = table[owners[:, None], seen.clamp(min=0) // self.block_size]
        window = self.cache[blocks * self.block_size + seen % self.block_size]
        return torch.cat([positions[:, None], window.masked_fill(seen < 0, PADDING)], dim=1)

    def compute_logits(self, hidden):
        # One row at a time, so that rounding cannot depend on the batch.
        logits = torch.cat([self.network(row[None, 1:])[:, 0] for row in hidden])
        logits = logits[:, self.network.rows]
        logits[hidden[:, 0] % STRAY_EVERY == 0, Marker.CONSTRAIN.value] += 100
        return logits.bfloat16()


class Runner(model_runner.GPUModelRunner):
    def prepare_attn(self, batch):
        tables, slots = super().prepare_attn(batch)
        self.model.step = batch, tables[0], slots[0]
        return (), slots[:0]


class Worker(StandinWorker):
    def load_model(self, **_):
        config, block_size = self.vllm_config, self.cache_config.block_size
        with set_current_vllm_config(config):
            init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
            runner = self.runner = Runner(config, self.device)
            runner.load_model(model=Model(self.model_config.model, block_size))
        blocks = -(-runner.max_model_len // block_size) + 1
        sizes = runner.max_num_reqs, runner.max_num_tokens
        runner.block_tables = BlockTables([block_size], *sizes, [blocks], self.device)
        runner.attn_groups, runner.kv_cache_config = [], SimpleNamespace(kv_cache_groups=[])
        runner.model_state.prepare_attn = lambda *args, **kwargs: {}
        lengths = config.get_decode_cudagraph_query_lens(runner.decode_query_len)
        no_graphs = model_runner.CUDAGraphMode.NONE
        runner.cudagraph_manager = model_runner.ModelCudaGraphManager(
            config, self.device, no_graphs, lengths
        )

    def profile(self, *_):
        """The sampler's part of the pass in which a GPU worker measures its memory."""
        no_filter = patch.object(sampler, "apply_top_k_top_p", lambda logits, *_, **__: logits)
        with torch.inference_mode(), no_filter:  # That kernel comes after the processors.
            self.runner._dummy_sampler_run(torch.ones(1, 1 + WINDOW, dtype=torch.long))

    def execute_model(self, step):
        return self.runner.execute_model(step)

    def sample_tokens(self, grammar):
        return self.runner.sample_tokens(grammar)

    def take_draft_token_ids(self):
        return self.runner.take_draft_token_ids()
