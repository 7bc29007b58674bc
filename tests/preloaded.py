"""What `forked` loads once. No plugin is attached yet, so each fork reads its own settings."""

import gc
import os
from functools import cache

import torch

from harmony_guard import standin

torch._C._cuda_getDeviceCount = lambda: 0  # After a look for a GPU, no fork may fork its engine.
gc.disable()  # It would scan millions of new objects again and again.
MODEL = str(standin.activate())
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import tokenizers  # noqa: E402
import transformers  # noqa: E402
import vllm.entrypoints.cli.serve  # noqa: E402
import vllm.entrypoints.llm  # noqa: E402, F401

from harmony_guard.decoding.guard import warm_up  # noqa: E402


def _loaded_once(path, *_, stock=transformers.AutoTokenizer.from_pretrained, **options):
    kept = {name: options[name] for name in ("truncation_side",) if name in options}
    return _load(stock, **kept) if str(path) == MODEL else stock(path, *_, **options)


@cache
def _load(stock, **options):
    return stock(MODEL, **options)


# vLLM loads the tokenizer three times, and copies it for each thread by way of 27 MB of JSON.
tokenizers.Tokenizer.__deepcopy__ = lambda self, _: self
transformers.AutoTokenizer.from_pretrained = _loaded_once
transformers.AutoTokenizer.from_pretrained(MODEL, truncation_side="left")
transformers.AutoTokenizer.from_pretrained(MODEL)
warm_up()
gc.freeze()
gc.enable()
