"""Start real vLLM servers on the stand-in, with the scripted worker, and talk to them."""

import json
import os
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import httpx

from harmony_guard.protocol.vocabulary import encode
from harmony_guard.standin import MODEL_NAME
from harmony_guard.standin.server import serve
from tests import forked

GUARD = ("--structured-outputs-config.backend", "harmony_guard")
SPECULATE = ("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}')

_ROOT = Path(__file__).parent.parent


@contextmanager
def start(*flags, env=None, log=None, is_forked=True):
    """A server that can import `tests`, for its worker and for any logits processor."""
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    flags = ("--worker-cls", "tests.worker.ScriptedWorker", *flags)
    with ExitStack() as stack:
        with forked.launching() if is_forked else nullcontext():
            env = {"PYTHONPATH": path, **(env or {})}
            server = stack.enter_context(serve(*flags, env=env, log=log))
        yield Client(server, stack.enter_context(http_client(server.url)))


def http_client(url):
    """It keeps no connection: the server, or another thread, may close one as it is reused."""
    return httpx.Client(base_url=url, headers={"Connection": "close"}, timeout=300, trust_env=False)


def script(turn):
    """The token ids of a turn that is given as Harmony source, or as ids already."""
    return encode(turn) if isinstance(turn, str) else [int(token) for token in turn]


def replay(*turns, force=False, loop=None, **others):
    """The `vllm_xargs` that make the worker write a turn, or one for each pass of a tool loop."""
    scripts = [script(turn) for turn in turns]
    xargs = (
        {"replay": json.dumps(scripts[0])}
        if len(scripts) == 1
        else {"replay_turns": json.dumps(scripts)}
    )
    if force:
        xargs["replay_force"] = 1
    if loop is not None:
        xargs["replay_loop"] = int(loop)
    return xargs | others


class Client:
    """Safe to share between threads. Keyword arguments are the fields of the JSON body."""

    def __init__(self, server, http):
        self.url, self.pid, self.http = server.url, server.pid, http
        self._log = server.log

    def post(self, path, **body):
        """The response, whatever its status."""
        return self.http.post(path, json={"model": MODEL_NAME, **body})

    def json(self, path, **body):
        """The body of a response that must succeed."""
        response = self.post(path, **body)
        assert response.is_success, f"{response.status_code}: {response.text}"
        return response.json()

    def stream(self, path, **body):
        """Each server-sent event's data as it comes. Closing the generator disconnects."""
        body = {"model": MODEL_NAME, "stream": True, **body}
        with self.http.stream("POST", path, json=body) as response:
            assert response.is_success, f"{response.status_code}: {response.read()}"
            for line in response.iter_lines():
                if line.startswith("data: ") and line != "data: [DONE]":
                    yield json.loads(line.removeprefix("data: "))

    def chat(self, question="Hello!", **body):
        """A chat completion, with the ids that were sampled in `choices[i]["token_ids"]`."""
        defaults = {"messages": [{"role": "user", "content": question}], "return_token_ids": True}
        return self.json("/v1/chat/completions", **defaults | body)

    def complete(self, prompt, **body):
        """The first choice of a raw completion, with its `token_ids`."""
        defaults = {"prompt": script(prompt), "max_tokens": 200, "return_token_ids": True}
        return self.json("/v1/completions", **defaults | body)["choices"][0]

    def metric(self, name, **labels):
        """The sum of the samples of this name that have these labels; 0 if there are none."""
        from prometheus_client.parser import text_string_to_metric_families  # comes with vLLM

        text = self.http.get("/metrics").raise_for_status().text
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def is_healthy(self):
        return self.http.get("/health").is_success

    def log(self):
        return self._log.read_text("utf-8", "replace")
