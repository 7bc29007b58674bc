"""An upstream with vLLM's routes that writes what a test tells it to, and fails on request."""

import asyncio
import json
import threading
from collections import deque

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from tests.judge import ids

CONTEXT = 4096
CUT, EOF, HANG = "cut", "eof", "hang"
"""In a script: drop the connection, end the stream with no finish reason, or fall silent."""


class FakeEngine:
    """Each stream plays the next script. A single token is the best of `likes` under the bias."""

    def __init__(self):
        self.owner, self.tokenize = "vllm", ids
        self.gives_ids = self.takes_bias = True
        self.reset()
        routes = {
            "/health": self._health,
            "/tokenize": self._tokenize,
            "/v1/models": self._models,
            "/v1/completions": self._complete,
            "/v1/chat/completions": self._chat,
        }
        self.app = Starlette(routes=[Route(*r, methods=["GET", "POST"]) for r in routes.items()])

    def reset(self):
        self.scripts, self.likes = deque(), ids(" yes")
        self.requests, self.headers = [], []
        self.is_healthy = True
        self.hanging, self.was_left = threading.Event(), threading.Event()

    def play(self, *scripts):
        """A script is a `Response`, Harmony source, or a list of source, ids, bytes and endings."""
        self.scripts += ([each] if isinstance(each, str) else each for each in scripts)

    async def _health(self, request):
        return Response(status_code=200 if self.is_healthy else 500)

    async def _models(self, request):
        if not self.is_healthy:
            return JSONResponse({"error": {"message": "Loading model"}}, 503)
        card = {"id": "fake", "owned_by": self.owner, "max_model_len": CONTEXT}
        return JSONResponse({"object": "list", "data": [card]})

    async def _tokenize(self, request):
        return JSONResponse({"tokens": self.tokenize((await request.json())["prompt"])})

    async def _chat(self, request):
        self.requests.append(await request.body())
        self.headers.append(request.headers)
        return self._respond(request, self.scripts.popleft(), CONTEXT)

    async def _complete(self, request):
        self.requests.append(body := await request.json())
        self.headers.append(request.headers)
        if body["stream"]:
            script = self.scripts.popleft() if self.scripts else ["Hello there"]
            return self._respond(request, script, body["max_tokens"])
        bias = (self.takes_bias and body["logit_bias"]) or {}
        logits = {int(token): -50 - int(token) / 1e6 for token in bias}
        logits |= {token: -rank for rank, token in enumerate(self.likes)}
        best = max(logits, key=lambda token: logits[token] + bias.get(str(token), 0))
        return JSONResponse(self._event([best], "length"))

    def _respond(self, request, script, room):
        if isinstance(script, Response):
            return script
        return StreamingResponse(self._stream(script, room), media_type="text/event-stream")

    async def _stream(self, script, room):
        for part in script:
            if part == CUT:
                raise ConnectionAbortedError
            if part == EOF:
                return
            if part == HANG:
                self.hanging.set()
                try:
                    await asyncio.Event().wait()
                finally:
                    self.was_left.set()
            if isinstance(part, bytes):
                yield part
                continue
            for token in (ids(part) if isinstance(part, str) else [part])[:room]:
                room -= 1
                yield f"data: {json.dumps(self._event([token], None))}\n\n"
        yield f"data: {json.dumps(self._event([], 'stop' if room else 'length'))}\n\n"
        yield "data: [DONE]\n\n"

    def _event(self, tokens, reason):
        shown = {"token_ids": tokens} if self.gives_ids else {}
        return {"choices": [{"text": "", "finish_reason": reason, **shown}]}
