"""Before vLLM validates a body, it gets what is stored, and loses the tools that it would refuse.

The prompt is made from the body's own bytes, which stay as they were.
"""

import copy
import json
import re
from contextlib import suppress
from typing import Any

from fastapi import Depends, Request

from harmony_guard.apis.messages import taking_an_object
from harmony_guard.apis.request import Json, member, objects
from harmony_guard.apis.routes import CHAT, MESSAGES, RESPONSES, api_at
from harmony_guard.apis.tools import Toolbox, fields_of
from harmony_guard.engines.vllm.compat import api
from harmony_guard.engines.vllm.host import Host
from harmony_guard.engines.vllm.stored import Stored
from harmony_guard.serving.settings import NAME, Mode, with_mode_flag

_SURROGATE = re.compile("[\ud800-\udfff]")
_MAY_RUN = ("mcp", *api.BUILTIN_TOOL_TO_MCP_SERVER_LABEL.values())


def attach() -> None:
    """Before vLLM builds its app from these routers."""
    routers = (api.chat_router, api.responses_router, api.anthropic_routes.router)
    routes: list[Any] = [route for router in routers for route in router.routes]
    for route in routes:
        if api_at(route.path):
            route.dependencies.append(Depends(_admit))


def changes(request: Request) -> tuple[Json, Stored]:
    """The `tools` and the `tool_choice` if they were set aside, and what was looked up."""
    return getattr(request.state, NAME, ({}, Stored()))


async def _admit(request: Request) -> None:
    processor = getattr(request.app.state.engine_client, "input_processor", None)
    host: Host | None = getattr(processor, NAME, None)
    with suppress(ValueError, TypeError, AttributeError):  # vLLM will say what is wrong with it.
        body = await request.json()  # FastAPI is about to validate this very object.
        flags = with_mode_flag(body.get("vllm_xargs"), body)
        if host and host.settings.for_request(flags).mode is not Mode.OFF:
            found, (offer, stored) = api_at(request.url.path), changes(request)
            if found is RESPONSES:
                stored = Stored.find(request.app.state.openai_serving_responses, body)
                body |= copy.deepcopy(
                    dict(stored.fields)
                )  # vLLM changes a body as it validates it.
                _escape_surrogates(body)
            elif found is CHAT:
                _replace_calls(body)
            elif found is MESSAGES and body.get("tools"):
                body["tools"] = list(map(taking_an_object, objects(body["tools"], "tools")))
            setattr(request.state, NAME, (offer, stored))
            if not all(map(_is_function, objects(body.get("tools"), "tools"))):
                offer |= {name: body.pop(name, None) for name in ("tools", "tool_choice")}
                body |= _valid(offer) if found is RESPONSES else _functions(offer, found is CHAT)


def _escape_surrogates(body: Json) -> None:
    """A response repeats these fields, and vLLM cannot write half a UTF-16 pair."""
    echoed = json.dumps({k: v for k, v in body.items() if k != "input"}, ensure_ascii=False)
    escaped, count = _SURROGATE.subn(lambda found: rf"\\u{ord(found[0]):x}", echoed)
    body |= json.loads(escaped) if count else {}


def _is_function(tool: Json) -> bool:
    return tool.get("type") in (None, "function") or "input_schema" in tool


def _functions(offer: Json, is_chat: bool) -> Json:
    toolbox = Toolbox(offer["tools"])
    choice = toolbox.choice(offer["tool_choice"]) if is_chat else offer["tool_choice"]
    chat = [{"type": "function", "function": function} for function in toolbox.functions]
    tools = chat if is_chat else list(filter(_is_function, offer["tools"]))
    is_hosted = member(choice, "type") in [tool["type"] for tool in toolbox.hosted]
    return {"tools": tools, "tool_choice": None if is_hosted else choice} if tools else {}


def _valid(offer: Json) -> Json:
    """For Responses. Its hosted types are a closed list, and before 0.36 it refuses a grammar."""
    box = Toolbox(offer["tools"], has_namespaces=True)
    hosted = [tool for tool in box.hosted if tool["type"] in _MAY_RUN]
    tools = [{"type": "function", **function} for function in box.functions] + hosted
    match choice := box.choice(offer["tool_choice"]):
        case {"function": {"name": name}}:
            choice = {"type": "function", "name": name}
        case {"type": kind} if kind not in ("allowed_tools", *(tool["type"] for tool in hosted)):
            choice = "auto"
    return {"tools": tools, "tool_choice": choice} if tools else {}


def _replace_calls(body: Json) -> None:
    for message in objects(body.get("messages"), "messages"):
        for call in objects(message.get("tool_calls"), "tool_calls"):
            if call.get("type") == "custom":
                function = {"name": fields_of(call).get("name"), "arguments": "{}"}
                call |= {"type": "function", "function": function}
