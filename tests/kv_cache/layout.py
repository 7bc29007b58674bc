"""gpt-oss-20b's layers, as a worker declares them: 12 with a window of 128, and 12 without."""

from vllm.v1 import kv_cache_interface
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager

from harmony_guard.standin.platform import StandinPlatform
from harmony_guard.standin.worker import StandinWorker

WINDOW, LAYERS = 128, 24

# As on CUDA. Otherwise vLLM would keep every layer's keys for the whole context, in one group.
StandinPlatform.support_hybrid_kv_cache = classmethod(lambda _: True)


class TwoGroupWorker(StandinWorker):
    def get_kv_cache_layer_configs(self):
        spec = self._cache_spec()
        sliding = SlidingWindowManager.layer_config(spec, sliding_window=WINDOW)
        return _alternating(sliding, FullAttentionManager.layer_config(spec))

    def get_kv_cache_spec(self):
        full = self._cache_spec()
        names = ("block_size", "num_kv_heads", "head_size", "dtype")
        shape = {name: getattr(full, name) for name in names}
        return _alternating(
            kv_cache_interface.SlidingWindowSpec(**shape, sliding_window=WINDOW), full
        )

    def determine_available_memory(self):
        return super().determine_available_memory() * LAYERS

    def initialize_from_config(self, config):
        config = config[0] if isinstance(config, list) else config
        self.blocks = config.num_blocks
        self.windows = [
            WINDOW if "layers.0.attn" in group.layer_names else None
            for group in config.kv_cache_groups
        ]
        assert self.windows in ([WINDOW, None], [None, WINDOW])


def _alternating(sliding, full):
    return {f"layers.{n}.attn": full if n % 2 else sliding for n in range(LAYERS)}
