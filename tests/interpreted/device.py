"""Make CPU tensors take a GPU's way through xgrammar's Triton kernel."""

from functools import partial
from types import SimpleNamespace

import torch
import triton.language as tl
import xgrammar
from triton.runtime.interpreter import InterpretedFunction
from xgrammar.kernels import apply_token_bitmask_inplace_triton as kernels


def simulate_gpu(monkeypatch):
    """Returns a list that gets an entry for each launch of the kernel."""
    kernel, launches = InterpretedFunction(kernels.apply_token_bitmask_inplace_kernel.fn), []

    class Launcher:
        def __getitem__(self, grid):
            launches.append(grid)
            # The last argument is the block's size, and the interpreter is slow for each block.
            return lambda *args, **_: kernel[grid](*args[:-1], 1 << 16)

    properties = SimpleNamespace(multi_processor_count=2, gcnArchName="")
    with_triton = partial(xgrammar.apply_token_bitmask_inplace, backend="triton")
    monkeypatch.setattr(kernels, "apply_token_bitmask_inplace_kernel", Launcher())
    monkeypatch.setattr(tl, "cdiv", InterpretedFunction(tl.cdiv.fn))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(xgrammar, "apply_token_bitmask_inplace", with_triton)
    return launches
