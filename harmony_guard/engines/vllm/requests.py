"""What a chat or Responses request offers the model, as a plan."""

import asyncio
import json
import time
from collections.abc import Sequence
from typing import Any

from openai_harmony import DeveloperContent, Message
from vllm.entrypoints.mcp.tool_server import ToolServer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import BUILTIN_TOOL_TO_MCP_SERVER_LABEL
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import extract_tool_types
from vllm.sampling_params import StructuredOutputsParams

from harmony_guard.constraints import compile_constraint
from harmony_guard.constraints.limits import MAX_COMPILE_SECONDS
from harmony_guard.decoding.bodies import Bodies
from harmony_guard.engines.vllm.options import Mode
from harmony_guard.engines.vllm.plan import Plan
from harmony_guard.protocol.constraint import Constraint
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.forms import FUNCTIONS
from harmony_guard.protocol.spec import MAX_TOOLS
from harmony_guard.protocol.vocabulary import Marker

# vLLM fails a request that calls any other member of `browser`.
_MEMBERS = {"browser": ["browser.search", "browser.open", "browser.find"]}


def chat_arguments(request: ChatCompletionRequest) -> dict[str, Any]:
    return {
        "tools": [_function(tool.function) for tool in request.tools or ()],
        "tool_choice": _plain(request.tool_choice),
    }


def responses_arguments(
    request: ResponsesRequest, tools: ToolServer | None, history: Sequence[Message]
) -> dict[str, Any]:
    """A built-in is offered only if the server can run it, since only then is it in the prompt.

    `history` is that of the previous response. vLLM goes on showing the model its functions,
    and delivers calls to them, so a follow-up need not list them again.
    """
    if not request.tools and request.tool_choice == "none":  # vLLM's default, with no tools.
        return {"tools": _declared(history), "builtin_tools": [], "tool_choice": "auto"}
    requested = extract_tool_types(request.tools)
    builtins = [
        member
        for name, label in BUILTIN_TOOL_TO_MCP_SERVER_LABEL.items()
        if label in requested and tools is not None and tools.has_tool(name)
        for member in _MEMBERS.get(name, [name])
    ]
    builtins += [
        tool.server_label
        for tool in request.tools
        if tool.type == "mcp" and tool.server_label not in BUILTIN_TOOL_TO_MCP_SERVER_LABEL.values()
    ]
    return {
        "tools": [_function(tool) for tool in request.tools if tool.type == "function"],
        "builtin_tools": builtins,
        "tool_choice": _plain(request.tool_choice),
    }


def after_a_call(arguments: dict[str, Any]) -> dict[str, Any]:
    """A required call is required once. Otherwise a tool loop could never reach its answer."""
    choice = arguments["tool_choice"]
    is_subset = isinstance(choice, dict) and choice["type"] == "allowed_tools"
    return {**arguments, "tool_choice": {**choice, "mode": "auto"} if is_subset else "auto"}


def make_strict_where_possible(tools: Sequence[dict[str, Any]]) -> list[str]:
    """For `--tool-strict-level parameter`. Returns the names of the tools that it cannot help."""
    unenforced, deadline = [], time.thread_time() + MAX_COMPILE_SECONDS
    for tool in tools[:MAX_TOOLS]:
        if not tool["strict"] and tool["parameters"] is not None:
            tool["strict"] = time.thread_time() < deadline and _compiles(tool["parameters"])
            if not tool["strict"]:
                unenforced.append(tool["name"])
    return unenforced


def _compiles(parameters: Any) -> bool:
    try:
        compile_constraint(Constraint.from_parameters(parameters, "a tool"), "a tool")
    except SpecError:
        return False
    return True


async def check(plan: Plan) -> None:
    """Raise now what the engine would refuse, while a stream can still get a 400."""
    if plan.options.mode is not Mode.GUARD or plan.spec is None:
        return
    if plan.spec.is_constrained:
        await asyncio.to_thread(Bodies, plan.spec)
    else:
        Bodies(plan.spec)


def is_whole_turn_tag(constraint: StructuredOutputsParams | None) -> bool:
    """Whether a client's tag writes its own headers. Stock vLLM would nest it in an answer."""
    if constraint is None or constraint.structural_tag is None:
        return False
    try:
        tag = json.dumps(json.loads(constraint.structural_tag), separators=(",", ":"))
    except (ValueError, RecursionError):
        return False  # vLLM will say what is wrong with it.
    return Marker.MESSAGE.text in tag or f'"token":{Marker.MESSAGE.value}' in tag


def _function(fields: Any) -> dict[str, Any]:
    return {"name": fields.name, "parameters": fields.parameters, "strict": fields.strict}


def _declared(history: Sequence[Message]) -> list[dict[str, Any]]:
    functions = {
        tool.name: {"name": tool.name, "parameters": tool.parameters, "strict": None}
        for message in history
        for content in message.content
        if isinstance(content, DeveloperContent) and content.tools and FUNCTIONS in content.tools
        for tool in content.tools[FUNCTIONS].tools
    }
    return list(functions.values())


def _plain(tool_choice: Any) -> Any:
    return tool_choice if isinstance(tool_choice, str | None) else tool_choice.model_dump()
