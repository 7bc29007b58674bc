"""A `Conversation` as the Harmony library's messages, with its tools and its format shown."""

import datetime
import json
import os
from collections.abc import Mapping
from functools import lru_cache
from threading import Lock
from typing import Any

import openai_harmony as harmony
from cachetools import LRUCache, cached

from harmony_guard import cancellation
from harmony_guard.prompting.cost import is_costly
from harmony_guard.prompting.fixes import Fixes
from harmony_guard.prompting.history import unspaced
from harmony_guard.prompting.schemas import Written, write_parameters
from harmony_guard.protocol import forms
from harmony_guard.protocol.conversation import Conversation, PastMessage, Role
from harmony_guard.protocol.prompt_faults import PromptFault

_BUILTINS = ("browser", "python")
_FORMATS = "# Response Formats"
_ROLES = tuple(role.value for role in harmony.Role if role is not harmony.Role.TOOL)
_CACHED_CHARACTERS = 1 << 23


def compose(conversation: Conversation, fixes: Fixes) -> list[harmony.Message]:
    return [*opening(conversation, fixes), *map(past_message, conversation.messages)]


def opening(conversation: Conversation, fixes: Fixes) -> list[harmony.Message]:
    return [_system_message(conversation), *developer_messages(conversation, fixes)]


def _system_message(conversation: Conversation) -> harmony.Message:
    content = harmony.SystemContent(
        reasoning_effort=harmony.ReasoningEffort[(conversation.effort or "medium").upper()],
        conversation_start_date=os.getenv("VLLM_SYSTEM_START_DATE") or str(datetime.date.today()),
    )
    for name in _BUILTINS:
        if any(offered.partition(".")[0] == name for offered in conversation.builtin_tools):
            content.with_tools(getattr(harmony.ToolNamespaceConfig, name)())
    message = harmony.Message.from_role_and_content(harmony.Role.SYSTEM, content)
    return with_identity(message, conversation)


def with_identity(system: harmony.Message, conversation: Conversation) -> harmony.Message:
    if conversation.identity is not None:
        content = system.content[0]
        assert isinstance(content, harmony.SystemContent)
        content.model_identity = conversation.identity
    return system


def developer_messages(conversation: Conversation, fixes: Fixes) -> list[harmony.Message]:
    """One or none."""
    contents: list[harmony.Content] = []
    if conversation.instructions or conversation.tools:
        developer = harmony.DeveloperContent(instructions=conversation.instructions)
        if conversation.tools:
            developer.with_function_tools([_tool(each, fixes) for each in conversation.tools])
        contents.append(developer)
    if (section := _format_section(conversation)) and fixes.apply(PromptFault.HIDDEN_FORMAT):
        contents.append(harmony.TextContent(text="\n\n" * len(contents) + section))
    role = harmony.Role.DEVELOPER
    return [harmony.Message.from_role_and_contents(role, contents)] if contents else []


def past_message(message: PastMessage) -> harmony.Message:
    cancellation.check()
    role, parts, channel, tool, _, is_json = message
    author = _author(role, tool if role is Role.TOOL else None)
    contents: list[harmony.Content] = [harmony.TextContent(text=part) for part in parts]
    if role is Role.DEVELOPER:
        contents = [harmony.DeveloperContent(instructions=message.text)]
    converted = harmony.Message(author=author, content=contents, channel=channel and channel.value)
    if role is Role.TOOL:
        converted.recipient = forms.ROLE
    elif tool:
        converted.recipient = tool
        converted.content_type = "code" if tool == forms.PYTHON else "json" if is_json else None
    return converted


@lru_cache(maxsize=64)
def _author(role: Role, name: str | None) -> harmony.Author:
    """A result's header opens with its tool's name, which must not read as a role."""
    if name and name.lower().startswith(_ROLES):
        name = forms.FUNCTION_PREFIX + name
    return harmony.Author(role=harmony.Role(role), name=name)


def _tool(tool: Mapping[str, Any], fixes: Fixes) -> harmony.ToolDescription:
    cancellation.check()
    parameters = tool.get("parameters")
    if isinstance(parameters, dict):
        source = json.dumps(parameters, check_circular=False)  # That check doubles the time.
        written, is_slow, _ = _write(source, bool(tool.get("strict")), parameters)
        text, library_hides, is_whole = written
        is_fixed = library_hides and text and fixes.apply(PromptFault.HIDDEN_SCHEMA, is_slow)
        if is_fixed or is_slow:
            # The library prints the names in a list of types as they are.
            parameters = {"type": [text or "any"]}
        if (library_hides or is_slow) and not is_whole:
            fixes.cannot(PromptFault.HIDDEN_SCHEMA)
    return harmony.ToolDescription.new(tool["name"], tool.get("description") or "", parameters)


@cached(LRUCache(_CACHED_CHARACTERS, lambda entry: entry[2]), lambda *given: given[:2], Lock())
def _write(source: str, is_strict: bool, schema: Any) -> tuple[Written, bool, int]:
    """With whether the library would be too slow at it, and its size in the cache."""
    written = write_parameters(schema, len(source), is_strict)
    return written, is_costly(schema), len(source) + len(written.text or "")


def _format_section(conversation: Conversation) -> str | None:
    """As Harmony's guide has it. None if there is no schema, or the client has written it so."""
    shape = conversation.response_format
    if not isinstance(shape, Mapping) or shape.get("type") != "json_schema":
        return None
    named = shape.get("json_schema", shape)
    if not isinstance(named, Mapping) or (schema := named.get("schema")) is None:
        return None
    written = (each.text for each in conversation.messages if each.role is Role.DEVELOPER)
    sections = (text.partition(_FORMATS)[2] for text in (conversation.instructions or "", *written))
    if shown := unspaced("".join(sections)):
        spellings = (json.dumps(schema, ensure_ascii=is_ascii) for is_ascii in (False, True))
        if any(unspaced(each) in shown for each in spellings):
            return None
    about = comment(str(named.get("description") or ""))
    source = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    return f"{_FORMATS}\n\n## {named.get('name') or 'answer'}\n\n{about}{source}"


def comment(text: str) -> str:
    lines = text.replace("\r\n", "\n").removesuffix("\n").replace("\n", "\n// ")
    return f"// {lines}\n" if text else ""
