"""Loaded into a real server, as its worker and as a middleware. It adds two things.

A `python` tool that echoes its code, so that the Responses tool loop runs. And faults: a request
with `vllm_xargs.fail` set to a hook's name, or with a tool `fail_HOOK`, raises in that hook.
"""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from openai_harmony import ToolNamespaceConfig
from vllm.entrypoints.mcp.tool_server import ToolServer

from harmony_guard.engines.vllm import backend, exchange, front_end, requests
from tests.worker import ScriptedWorker as Worker

__all__ = ["Worker", "middleware"]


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
    return await call_next(request)


def _fail_if(condition):
    if condition:
        raise ZeroDivisionError("Zanzibar")


def _asks(xargs, hook):
    return (xargs or {}).get("fail") == hook


def _rig_plan(module, hook, make_plan=backend.make_plan):
    def rigged(options, params, *rest):
        _fail_if(_asks(params.extra_args, hook))
        return make_plan(options, params, *rest)

    module.make_plan = rigged


def _rig_reading(module, hook):
    class Reading(module.Reading):
        def __init__(self, spec, params, prompt):
            super().__init__(spec, params, prompt)
            self.fails = _asks(params.extra_args, hook)

        def feed(self, tokens):
            _fail_if(self.fails)
            return super().feed(tokens)

    module.Reading = Reading


class _Guard(backend.Guard):
    def __init__(self, spec, **kwargs):
        self.tools = spec.functions
        _fail_if("fail_compile" in self.tools)
        self.started = False
        super().__init__(spec, **kwargs)
        self.started = True

    def fill_mask(self, row):
        _fail_if("fail_mask" in self.tools)
        super().fill_mask(row)

    def accept(self, token_id):
        _fail_if(self.started and "fail_accept" in self.tools)
        return super().accept(token_id)

    def rollback(self, n):
        _fail_if("fail_rollback" in self.tools)
        super().rollback(n)


def _chat_arguments(request, stock=requests.chat_arguments):
    _fail_if(_asks(request.vllm_xargs, "request"))
    return stock(request)


requests.chat_arguments = _chat_arguments
backend.Guard = _Guard
_rig_plan(front_end, "input")
_rig_plan(backend, "admit")
_rig_reading(front_end, "stop")
_rig_reading(exchange, "parser")
