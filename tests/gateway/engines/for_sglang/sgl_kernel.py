"""In place of SGLang's kernels, which it imports even on the CPU. Only one is ever called."""

import sys
from importlib.machinery import ModuleSpec

import numpy as np
import torch

__path__ = []


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def _noise(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """For seeded sampling: 32 random bits a token, fixed by the row's seed and position."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    rows = [np.random.default_rng(key).integers(2**32, size=len(columns)) for key in keys]
    return torch.from_numpy(np.stack(rows))


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return kernel


class _Submodules:
    def find_spec(self, name, path=None, target=None):
        # SGLang has a fallback for `scalar_type`, and would compute with ours.
        if name.startswith("sgl_kernel.") and name != "sgl_kernel.scalar_type":
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
