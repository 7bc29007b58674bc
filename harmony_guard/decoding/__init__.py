"""Token masks that keep a turn well-formed. Nothing here knows a host."""

import os

# Without this, importing xgrammar initialises CUDA, and a process that forks later cannot use it.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
