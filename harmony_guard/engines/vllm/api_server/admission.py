"""Before vLLM validates a body, it gets what is stored, and loses what it would refuse.

The prompt is made from the body's own bytes, which stay as they were.
"""

import copy
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import filterfalse
from typing import Any, NamedTuple

from fastapi import Depends, Request

from harmony_guard.apis.items import is_hosted
from harmony_guard.apis.messages import is_foreign, taking_an_object
from harmony_guard.apis.request import Json, is_thought, member, objects
from harmony_guard.apis.routes import CHAT, MESSAGES, RESPONSES, api_at
from harmony_guard.apis.tools import fields_of
from harmony_guard.engines.vllm.api_server.stored import Stored
from harmony_guard.engines.vllm.api_server.toolbox import OtherTools, is_function
from harmony_guard.engines.vllm.compat import api
from harmony_guard.engines.vllm.host import Host
from harmony_guard.serving.settings import NAME, Mode, with_mode_flag

_SURROGATE = re.compile("[\ud800-\udfff]")
_STOPS = ("stop", "stop_sequences")


def attach() -> None:
    """Before vLLM builds its app from these routers."""
    routers = (api.chat_router, api.responses_router, api.anthropic_routes.router)
    routes: list[Any] = [route for router in routers for route in router.routes]
    for route in routes:
        if api_at(route.path):
            route.dependencies.append(Depends(_admit))


class Changes(NamedTuple):
    """How the body that vLLM gets differs from the client's."""

    others: OtherTools = OtherTools()
    """Empty unless vLLM was given other `tools`."""
    stored: Stored = Stored()
    is_abridged: bool = False
    """It lacks some of the history, so vLLM must not render it."""


def changes(request: Request) -> Changes:
    return getattr(request.state, NAME, Changes())


async def _admit(request: Request) -> None:
    state = request.app.state
    host: Host | None = getattr(getattr(state.engine_client, "input_processor", None), NAME, None)
    with suppress(ValueError, TypeError, AttributeError):  # vLLM will say what is wrong with it.
        body = await request.json()  # FastAPI is about to validate this very object.
        flags = with_mode_flag(body.get("vllm_xargs"), body)
        if not host or host.settings.for_request(flags).mode is Mode.OFF:
            return
        found, stored, is_abridged = api_at(request.url.path), Stored(), False
        _escape_surrogates(body, body.keys() - {"input"} if found is RESPONSES else _STOPS)
        if found is RESPONSES:
            stored = Stored.find(state.openai_serving_responses, body)
            body |= copy.deepcopy(dict(stored.fields))  # vLLM changes what it validates.
            is_abridged = _leave_out(body, "input", is_hosted)
            is_abridged |= _leave_out_parts(body.get("input"), is_thought)
        elif found is CHAT:
            _replace_calls(body)
        elif found is MESSAGES:
            is_abridged = _leave_out_parts(body.get("messages"), is_foreign)
            if body.get("tools"):
                body["tools"] = list(map(taking_an_object, objects(body["tools"], "tools")))
        setattr(request.state, NAME, Changes(stored=stored, is_abridged=is_abridged))
        if found and not all(map(is_function, objects(body.get("tools"), "tools"))):
            others = OtherTools(body.pop("tools"), body.pop("tool_choice", None), found)
            setattr(request.state, NAME, Changes(others, stored, is_abridged))
            body |= others.for_vllm()  # If this raises, so will the handler, with the cause.


def _leave_out(fields: Json, name: str, is_refused: Callable[[Any], bool]) -> bool:
    """True if the list of this name had any."""
    given = fields.get(name)
    if not isinstance(given, list) or not any(map(is_refused, given)):
        return False
    fields[name] = list(filterfalse(is_refused, given))
    return True


def _leave_out_parts(messages: Any, is_refused: Callable[[Any], bool]) -> bool:
    turns = (
        (m for m in messages if member(m, "role") == "assistant") if type(messages) is list else ()
    )
    return sum(_leave_out(turn, "content", is_refused) for turn in turns) > 0


def _escape_surrogates(body: Json, names: Iterable[str]) -> None:
    """vLLM cannot write half a UTF-16 pair, to its engine or to a response that repeats it."""
    fields = json.dumps({name: body[name] for name in names if name in body}, ensure_ascii=False)
    escaped, count = _SURROGATE.subn(lambda found: rf"\\u{ord(found[0]):x}", fields)
    body |= json.loads(escaped) if count else {}


def _replace_calls(body: Json) -> None:
    for message in objects(body.get("messages"), "messages"):
        for call in objects(message.get("tool_calls"), "tool_calls"):
            if call.get("type") == "custom":
                function = {"name": fields_of(call).get("name"), "arguments": "{}"}
                call |= {"type": "function", "function": function}
