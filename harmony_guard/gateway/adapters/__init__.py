"""One adapter for each engine: how to ask it for tokens, and how to read them."""

from harmony_guard.gateway.adapters.base import Adapter
from harmony_guard.gateway.adapters.llama_cpp import LlamaCpp
from harmony_guard.gateway.adapters.sglang import Sglang
from harmony_guard.gateway.adapters.vllm import Vllm

ADAPTERS: dict[str, type[Adapter]] = {each.name: each for each in (LlamaCpp, Sglang, Vllm)}
