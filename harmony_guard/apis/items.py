"""The items of a Responses `input`, and the reasoning that a client carries for the server."""

import json
import reprlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from harmony_guard.apis.request import Json, is_thought, member, reasoning_in
from harmony_guard.apis.tools import Toolbox
from harmony_guard.prompting.history import History
from harmony_guard.protocol.conversation import PastMessage, Role
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.forms import Channel
from harmony_guard.protocol.prompt_faults import PromptFault

INCLUDE_SEALED = "reasoning.encrypted_content"

_SEAL = "hg1."
_NOT_FOR_THE_MODEL = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response")
_ARGUMENTS = ("action", "actions", "operation", "code", "queries")
_RESULTS = ("error", "output", "outputs", "results", "tools", "status")
"""The fields in which the items of OpenAI's own tools hold each, from the most telling."""


def wants_sealed(body: Mapping[str, Any]) -> bool:
    """The AI SDK asks by `include` only for models that it knows, and drops any other reasoning."""
    included = body.get("include")
    return body.get("store") is False or (isinstance(included, list) and INCLUDE_SEALED in included)


def seal(reasoning: str) -> str:
    """An `encrypted_content`. It is opaque, and no secret: the same item has the text."""
    return _SEAL + urlsafe_b64encode(reasoning.encode()).decode()


def referred_id(item: Json) -> str | None:
    """The id, if the item is only a reference. Such a one may leave out its type."""
    is_reference = item.get("type") == "item_reference" or (
        item.keys() <= {"id", "type"} and not item.get("type")
    )
    return str(item["id"]) if is_reference and "id" in item else None


def is_hosted(item: Any) -> bool:
    """Whether it belongs to one of OpenAI's own tools."""
    kind = str(member(item, "type"))
    is_of_a_tool = kind.endswith(("_call", "_output")) or kind in _NOT_FOR_THE_MODEL
    return is_of_a_tool and not kind.startswith(("function_", "custom_"))


def read_item(item: Json, history: History, toolbox: Toolbox) -> None:
    fixes = history.fixes
    match item:
        case {"type": "function_call", "name": name, "arguments": arguments}:
            if toolbox.name_of(item) != name and not toolbox.aliases:
                fixes.apply(PromptFault.BROKEN_MESSAGE, stock_refuses=True)
            history.add(history.call(toolbox.name_of(item), arguments, item.get("call_id")))
        case {"type": "custom_tool_call", "input": text}:
            name = toolbox.name_of(item)
            history.add(history.call(name, text, item.get("call_id"), is_json=False))
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            call_id, is_parts = item.get("call_id"), not isinstance(output, str)
            with fixes.forced(stock_refuses=is_parts or not history.knows_call(call_id)):
                if is_parts:
                    fixes.apply(PromptFault.GARBLED_TEXT)
                history.result(history.text(output), call_id)
        case {"type": "reasoning"} | {"summary": _}:
            _read_reasoning(item, history)
        case {"role": "assistant", "content": content}:
            phase = item.get("phase")
            if isinstance(content, list) and (thoughts := list(filter(is_thought, content))):
                fixes.apply(PromptFault.GARBLED_TEXT, stock_refuses=True)
                history.add_turn(history.thought(reasoning_in(each)) for each in thoughts)
                if not (content := [part for part in content if not is_thought(part)]):
                    return
            is_preamble = phase == "commentary" and fixes.apply(PromptFault.MISPLACED_PREAMBLE)
            said = history.said(content, Channel.COMMENTARY if is_preamble else Channel.FINAL)
            history.add(said, may_be_preamble=phase is None)
        case {"role": "user", "content": content}:
            history.user(content)
        case {"role": "system" | "developer", "content": content}:
            if text := history.text(content):
                history.instruct(text)
        case _ if referred_id(item) or item.get("type") in _NOT_FOR_THE_MODEL:
            fixes.cannot(PromptFault.MISSING_ITEM, stock_refuses=True)
            history.lose()
        case {"type": str(kind)} if is_hosted(item):
            with fixes.forced(stock_refuses=True):
                fixes.apply(PromptFault.GARBLED_TEXT)
                _read_hosted(kind, item, history)
        case _:
            kind = reprlib.repr(item.get("type") or item)
            raise SpecError(f"`input` holds an item that cannot be shown to the model: {kind}")


def _read_reasoning(item: Json, history: History) -> None:
    fixes, sealed = history.fixes, item.get("encrypted_content")
    text = history.text(item.get("content") or None, "\n")
    if not text and (ours := _unseal(sealed)):
        fixes.apply(PromptFault.GARBLED_TEXT, stock_refuses=True)
        text = ours
    if not text and item.get("summary") and fixes.apply(PromptFault.GARBLED_TEXT):
        text = history.text(item["summary"], "\n")
    if not text and sealed:
        fixes.cannot(PromptFault.MISSING_ITEM, stock_refuses=True)
    else:
        history.add(history.thought(text) if text else PastMessage(Role.ASSISTANT, ("",)))


def _unseal(sealed: Any) -> str | None:
    if isinstance(sealed, str) and sealed.startswith(_SEAL):
        with suppress(ValueError):
            return urlsafe_b64decode(sealed.removeprefix(_SEAL)).decode()
    return None


def _read_hosted(kind: str, item: Json, history: History) -> None:
    """The call of one of OpenAI's own tools, its result or both, shown as a function's."""
    call_id = item.get("call_id") or item.get("id")
    if kind.endswith("_call"):
        arguments = item.get("arguments") or {k: item[k] for k in _ARGUMENTS if item.get(k)}
        name = item.get("name") or kind.removesuffix("_call")
        history.add(history.call(name, _as_text(arguments), call_id))
    if kind.endswith("_output") or not (item.get("call_id") or kind == "tool_search_call"):
        result = next(filter(None, map(item.get, _RESULTS)), "")
        history.result(
            history.text([result] if _is_screenshot(result) else _as_text(result)), call_id
        )


def _is_screenshot(result: Any) -> bool:
    return isinstance(result, dict) and result.get("type") == "computer_screenshot"


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
