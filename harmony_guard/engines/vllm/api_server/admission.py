"""Before vLLM validates a body, it gets what is stored, and loses what it would refuse.

The prompt is made from the body's own bytes, which stay as they were.
"""

import copy
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from itertools import filterfalse
from typing import Any, NamedTuple

from fastapi import Depends, Request

from harmony_guard.apis.items import is_hosted
from harmony_guard.apis.messages import is_foreign, taking_an_object
from harmony_guard.apis.request import Json, is_thought, member, objects
from harmony_guard.apis.routes import CHAT, MESSAGES, RESPONSES, Api, api_at
from harmony_guard.apis.tools import fields_of
from harmony_guard.engines.vllm.api_server.stored import Stored
from harmony_guard.engines.vllm.api_server.toolbox import OtherTools, is_function
from harmony_guard.engines.vllm.compat import api
from harmony_guard.engines.vllm.host import Host
from harmony_guard.serving import metrics
from harmony_guard.serving.settings import NAME, GuardSettings, Mode, with_mode_flag

_SURROGATE = re.compile("[\ud800-\udfff]")
_STOPS = ("stop", "stop_sequences")


class Changes(NamedTuple):
    """How the body that vLLM gets differs from the client's."""

    others: OtherTools = OtherTools()
    """Empty unless vLLM was given other `tools`."""
    stored: Stored = Stored()
    is_abridged: bool = False
    """It lacks some of the history, so vLLM must not render it."""


class Source(NamedTuple):
    """A request as its client sent it. vLLM's own reading has dropped or changed some of it."""

    route: str = ""
    body: bytes = b""
    fields: Mapping[str, Any] = {}
    """The body as vLLM has left it, with the fields that it does not know."""
    changes: Changes = Changes()
    moves_system: bool = False
    """vLLM glues later system messages to the first, as it does under some chat templates."""
    is_batch_line: bool = False

    @property
    def api(self) -> Api | None:
        return _api_at(self.route)


BATCH_LINE: ContextVar[Source] = ContextVar(NAME)


def attach() -> None:
    """Before vLLM builds its app from these routers."""
    routers = api.chat_router, api.responses_router, api.anthropic_routes.router, api.tokens_router
    routes: list[Any] = [r for router in (*routers, api.completion_router) for r in router.routes]
    for route in routes:
        if _api_at(route.path) or route.path == "/v1/completions":
            route.dependencies.append(Depends(_admit))


def host_of(request: Request) -> Host | None:
    return getattr(getattr(request.app.state.engine_client, "input_processor", None), NAME, None)


async def source_of(serving: object, request: Request | None) -> Source:
    if request is None:
        return BATCH_LINE.get(Source())
    moves = isinstance(serving, api.AnthropicServingMessages) and serving._merge_inline_system
    changes = getattr(request.state, NAME, None) or Changes()
    return Source(request.url.path, await request.body(), await request.json(), changes, moves)


async def _admit(request: Request) -> None:
    metrics.note_trial(request.headers)
    with suppress(ValueError, AttributeError):
        if host := host_of(request):
            body = await request.json()  # FastAPI is about to validate this very object.
            changes = admit(request.url.path, body, host.settings, request.app.state)
            setattr(request.state, NAME, changes)


def admit(route: str, body: Json, settings: GuardSettings, app_state: Any = None) -> Changes | None:
    """Changes `body` in place. None if the request is left to vLLM."""
    found, changes = _api_at(route), None
    with suppress(ValueError, TypeError, AttributeError):  # vLLM will say what is wrong with it.
        flags = with_mode_flag(body.get("vllm_xargs"), body)
        if not found or settings.for_request(flags).mode is Mode.OFF:
            return None
        stored, is_abridged = Stored(), False
        names = body.keys() - {"input"} if found is RESPONSES else body.keys() & _STOPS
        escaped, count = writable_json({name: body[name] for name in names})
        body |= json.loads(escaped) if count else {}
        if found is RESPONSES:
            stored = Stored.find(app_state.openai_serving_responses, body)
            body |= copy.deepcopy(dict(stored.fields))  # vLLM changes what it validates.
            is_abridged = _leave_out(body, "input", is_hosted)
            is_abridged |= _leave_out_parts(body.get("input"), is_thought)
        elif found is CHAT:
            _replace_calls(body)
        elif found is MESSAGES:
            is_abridged = _leave_out_parts(body.get("messages"), is_foreign)
            if body.get("tools"):
                body["tools"] = list(map(taking_an_object, objects(body["tools"], "tools")))
        changes = Changes(stored=stored, is_abridged=is_abridged)
        if not all(map(is_function, objects(body.get("tools"), "tools"))):
            others = OtherTools(body.pop("tools"), body.pop("tool_choice", None), found)
            changes = changes._replace(others=others)
            body |= others.for_vllm()  # If this raises, so will the handler, with the cause.
    return changes


def writable_json(value: Any) -> tuple[str, int]:
    """With the count of halves of UTF-16 pairs that it has escaped.

    vLLM cannot write one, to its engine or to a response that repeats it.
    """
    text = json.dumps(value, ensure_ascii=False)
    return _SURROGATE.subn(lambda found: rf"\\u{ord(found[0]):x}", text)


def _api_at(route: str) -> Api | None:
    return CHAT if route.endswith("/tokenize") else api_at(route)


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


def _replace_calls(body: Json) -> None:
    for message in objects(body.get("messages"), "messages"):
        for call in objects(message.get("tool_calls"), "tool_calls"):
            if call.get("type") == "custom":
                function = {"name": fields_of(call).get("name"), "arguments": "{}"}
                call |= {"type": "function", "function": function}
