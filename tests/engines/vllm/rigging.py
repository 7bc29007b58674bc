"""Loaded into a real server, as its worker and as a middleware.

It adds a `python` tool that echoes its code, so that the Responses tool loop runs. And faults: a
request with `vllm_xargs.fail` set to a hook's name, or with a tool `fail_HOOK`, raises there.
"""

import os
from contextlib import asynccontextmanager
from types import SimpleNamespace

from openai_harmony import ToolNamespaceConfig
from vllm.entrypoints.mcp.tool_server import ToolServer

from harmony_guard.decoding import fail_open
from harmony_guard.engines.vllm.api_server import endpoints, inputs, outputs
from harmony_guard.engines.vllm.engine_core import backend
from harmony_guard.serving import guards
from tests.worker import ScriptedWorker


class Worker(ScriptedWorker):
    def init_device(self):
        """Give the engine other settings than the front end's, as a Ray or headless node has."""
        super().init_device()
        os.environ.update(HARMONY_GUARD_MODE="off", HARMONY_GUARD_RESERVE="off")


class EchoTools(ToolServer):
    _client_info = "echo"

    def has_tool(self, tool_name):
        return tool_name == "python"

    def get_tool_description(self, tool_name, allowed_tools=None):
        return ToolNamespaceConfig.python()

    @asynccontextmanager
    async def new_session(self, tool_name, session_id, headers=None):
        yield self

    async def call_tool(self, name, arguments):
        return SimpleNamespace(content=[SimpleNamespace(text=f"ran {arguments.get('code')}")])


async def middleware(request, call_next):
    request.app.state.openai_serving_responses.tool_server = EchoTools()
    request.app.state.openai_serving_chat.has_kv_connector = True
    request.app.state.engine_client.notify_kv_transfer_request_rejected = _release
    return await call_next(request)


async def _release(request_id, kv_transfer_params, **_):
    print("released", kv_transfer_params["remote_request_id"])


def _fail_if(condition):
    if condition:
        raise ZeroDivisionError("Zanzibar")


def _asks(xargs, hook):
    return (xargs or {}).get("fail") == hook


def _refresh_stop_tokens(params, stock=backend.refresh_stop_tokens):
    _fail_if(_asks(params.extra_args, "admit"))
    stock(params)


class _EnginePlan(inputs.EnginePlan):
    @staticmethod
    def of(params, stock=inputs.EnginePlan.of):
        _fail_if(_asks(params.extra_args, "input"))
        return stock(params)


def _reader(tracked, choice, stock=outputs.TrackedRequest.reader):
    reader = stock(tracked, choice)
    for hook, method in (("stop", "peek"), ("parser", "feed")):
        if _asks(tracked.params.extra_args, hook):
            setattr(reader, method, lambda _: _fail_if(True))
    return reader


class _Guard(guards.Guard):
    def __init__(self, spec, **kwargs):
        self.tools = spec.functions
        _fail_if("fail_compile" in self.tools)
        self.started = False
        super().__init__(spec, **kwargs)
        self.started = True

    def accept(self, token_id):
        _fail_if(self.started and "fail_accept" in self.tools)
        return super().accept(token_id)

    def rollback(self, n):
        _fail_if("fail_rollback" in self.tools)
        super().rollback(n)


def _current_row(guard, stock=fail_open.current_row):
    _fail_if("fail_mask" in guard.tools)
    return stock(guard)


def _serve_messages(client, served, request, *rest, stock=endpoints.serve_messages):
    _fail_if(_asks(request.vllm_xargs, "request"))
    return stock(client, served, request, *rest)


endpoints.serve_messages = _serve_messages
inputs.EnginePlan = _EnginePlan
outputs.TrackedRequest.reader = _reader
guards.Guard = _Guard
fail_open.current_row = _current_row
backend.refresh_stop_tokens = _refresh_stop_tokens
