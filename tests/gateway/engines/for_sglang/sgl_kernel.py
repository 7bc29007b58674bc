"""In place of SGLang's kernels, which it imports even on the CPU. The stand-in calls none."""

import sys
from importlib.machinery import ModuleSpec

__path__ = []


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
