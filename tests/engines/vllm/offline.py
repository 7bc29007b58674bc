"""An offline `LLM` in a process of its own, and what the tests call there."""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

from tests import forked

_llm = None


@contextmanager
def started(env, **options):
    """Gives `call(function, ...)`, which runs `function(llm, ...)` there."""
    start = partial(_start, os.environ | env, options)
    with ProcessPoolExecutor(1, forked.CONTEXT, start) as pool:
        try:
            yield lambda *args, **kwargs: pool.submit(_call, *args, **kwargs).result()
        finally:
            pool.submit(_call, _stop).result()


def _start(env, options):
    global _llm
    os.environ.update(env)
    from vllm import LLM

    from harmony_guard.engines.vllm import register
    from tests.preloaded import MODEL

    register()
    _llm = LLM(MODEL, enforce_eager=True, worker_cls="tests.worker.WatchedWorker", **options)


def _stop(llm):
    llm.llm_engine.engine_core.shutdown()


def _call(function, *args, **kwargs):
    return function(_llm, *args, **kwargs)


def chat(llm, *args, **kwargs):
    from harmony_guard.engines import vllm

    return vllm.chat(llm, *args, **{"use_tqdm": False} | kwargs)


def stock(llm, method, prompts, sampling, **options):
    """One of `LLM`'s own methods. `sampling` has the fields of one `SamplingParams`, or several."""
    from vllm import SamplingParams

    def params(fields):
        return SamplingParams(**{"max_tokens": 150} | fields)

    own = params(sampling) if isinstance(sampling, dict) else list(map(params, sampling))
    return getattr(llm, method)(prompts, own, use_tqdm=False, **options)


def draws(llm):
    return llm.collective_rpc("take_draws")[0]


def batches(llm, *args, **kwargs):
    """The replies, and the size of each progress bar."""
    from tqdm import tqdm

    sizes = []

    def bar(total, **options):
        sizes.append(total)
        return tqdm(total=total, **options)

    return chat(llm, *args, use_tqdm=bar, **kwargs), sizes


def interrupted(llm, messages):
    """How many requests are left after a Ctrl-C."""

    def bar(**_):
        raise KeyboardInterrupt

    try:
        chat(llm, messages, use_tqdm=bar)
    except KeyboardInterrupt:
        return llm.llm_engine.get_num_unfinished_requests()


def beside_a_queue(llm, messages):
    """The refusal, and how many of the queued requests still arrive."""
    llm.enqueue_chat(messages, use_tqdm=False)
    try:
        chat(llm, messages)
    except RuntimeError as error:
        return str(error), len(llm.wait_for_completion(use_tqdm=False))


def from_text(llm, prompt, **sampling):
    """Past `LLM`, to the engine under it."""
    from vllm import SamplingParams

    llm.llm_engine.add_request("text", prompt, SamplingParams(**sampling))
    while llm.llm_engine.has_unfinished_requests():
        results = llm.llm_engine.step()
        if results and results[0].finished:
            [output] = results[0].outputs
    return output


def flush_capture(llm):
    llm.llm_engine.input_processor.harmony_guard.capture._thread.submit(int).result()
