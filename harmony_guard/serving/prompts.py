"""Chat messages as token ids, rendered by the Harmony library as vLLM's chat route has them."""

import datetime
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import openai_harmony as harmony
from openai_harmony import Message, Role

from harmony_guard.parsing.tokens import tokenize_text
from harmony_guard.protocol import forms
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.forms import FUNCTION_PREFIX, Channel
from harmony_guard.protocol.vocabulary import Marker, encoding

Conversation = Sequence[Mapping[str, Any]]

MAX_RUN = 16_384
"""The library tokenises instructions and tools whole, in time quadratic in their longest word."""

_RUNS = re.compile(r"[^\W_]+|[\W_]+")
_INSTRUCTING = ("system", "developer")
_BUILTINS = ("browser", "python")


def render(
    messages: Conversation,
    tools: Sequence[Mapping[str, Any]] | None = None,
    builtin_tools: Sequence[str] = (),
    reasoning_effort: str = "medium",
) -> list[int]:
    """A marker that a message or a tool only spells out stays text. Raises SpecError."""
    if reasoning_effort not in ("low", "medium", "high"):
        raise SpecError(f'reasoning_effort is {reasoning_effort!r}; use "low", "medium" or "high"')
    system = harmony.SystemContent(
        reasoning_effort=harmony.ReasoningEffort[reasoning_effort.upper()],
        conversation_start_date=datetime.date.today().isoformat(),
    )
    for name in _BUILTINS:
        if any(offered.partition(".")[0] == name for offered in builtin_tools):
            system.with_tools(getattr(harmony.ToolNamespaceConfig, name)())
    functions = [
        t.get("function", t) for t in tools or () if t.get("type", "function") == "function"
    ]
    options = harmony.RenderOptions(conversation_has_function_tools=bool(functions))
    try:
        rendered = [
            Message.from_role_and_content(Role.SYSTEM, system),
            *_convert(messages, functions, builtin_tools),
        ]
        # The model expects no reasoning from before its last answer.
        answered = max(i for i, m in enumerate(rendered) if i == 0 or m.channel == Channel.FINAL)
        kept = (m for i, m in enumerate(rendered) if i > answered or m.channel != Channel.ANALYSIS)
        tokens = [token for message in kept for token in _tokens(message, options)]
    except KeyError as field:
        raise SpecError(f"a message or tool cannot be rendered: it has no {field}") from None
    except (AttributeError, TypeError, ValueError, harmony.HarmonyError) as error:
        raise SpecError(f"the messages or tools cannot be rendered: {error}") from None
    return tokens + forms.to_tokens(forms.OPENING)


def render_tool_result(recipient: str, text: str) -> list[int]:
    """What follows a call in a prompt, up to the opening of the assistant's next message."""
    return encoding().render(_result(recipient, text)) + forms.to_tokens(forms.OPENING)


def text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    texts = [part.get("text", part.get("refusal")) for part in content]
    if None in texts:
        raise ValueError("gpt-oss reads only text, and a message has a part of another type")
    return "".join(texts)


def reasoning_of(message: Mapping[str, Any]) -> Any:
    return message.get("reasoning") or message.get("reasoning_content") or message.get("thinking")


def _convert(
    messages: Conversation, functions: Sequence[Mapping[str, Any]], builtins: Sequence[str]
) -> Iterator[Message]:
    developer = harmony.DeveloperContent()
    if messages and messages[0]["role"] in _INSTRUCTING:
        developer.instructions, messages = text_of(messages[0]), messages[1:]
    if functions:
        describe = harmony.ToolDescription.new
        developer.with_function_tools(
            [
                describe(f["name"], f.get("description") or "", f.get("parameters"))
                for f in functions
            ]
        )
    if developer.instructions or functions:
        yield Message.from_role_and_content(Role.DEVELOPER, developer)

    called: dict[str | None, str] = {}  # Recipients by call id. None stands for the latest.
    for message in messages:
        role, text = message["role"], text_of(message)
        if role == "assistant":
            calls = message.get("tool_calls") or ()
            said = [(Channel.COMMENTARY if calls else Channel.FINAL, text)]
            said.insert(1 if calls else 0, (Channel.ANALYSIS, reasoning_of(message)))
            yield from (_said(channel, body) for channel, body in said if body)
            for call in calls:
                function = call.get("function", call)
                name, arguments = function["name"], function.get("arguments", "")
                is_builtin = name in builtins or name.partition(".")[0] in builtins
                called[call.get("id")] = called[None] = (
                    name if is_builtin else FUNCTION_PREFIX + name
                )
                if not isinstance(arguments, str | None):
                    arguments = json.dumps(arguments, ensure_ascii=False, separators=(",", ":"))
                yield _said(Channel.COMMENTARY, arguments or "").with_recipient(called[None])
        elif role == "tool":
            named = FUNCTION_PREFIX + message.get("name", "") if message.get("name") else None
            key = message.get("tool_call_id")
            name = (key and called.get(key)) or named or called.get(None, FUNCTION_PREFIX)
            yield _result(name, text)
        elif role in _INSTRUCTING:
            instructions = harmony.DeveloperContent(instructions=text)
            yield Message.from_role_and_content(Role.DEVELOPER, instructions)
        else:
            yield Message.from_role_and_content(Role(role), text)


def _result(recipient: str, text: str) -> Message:
    result = Message.from_author_and_content(harmony.Author.new(Role.TOOL, recipient), text)
    return result.with_channel(Channel.COMMENTARY).with_recipient(forms.ROLE)


def _said(channel: Channel, text: str) -> Message:
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


def _tokens(message: Message, options: harmony.RenderOptions) -> list[int]:
    content = message.content[0]
    if not isinstance(content, harmony.TextContent):
        runs = _RUNS.findall(json.dumps(content.to_dict(), ensure_ascii=False))
        if max(map(len, runs)) > MAX_RUN:
            raise ValueError(f"instructions or tools have over {MAX_RUN} characters with no break")
        return encoding().render(message, options)
    content.text.encode()  # Raises on a lone surrogate, which the tokenizer would replace.
    body = tokenize_text(content.text)  # In blocks, so that other threads get their turn.
    if message.author.role is not Role.ASSISTANT or not message.recipient:
        empty = message.model_copy(update={"content": [harmony.TextContent(text="")]})
        *header, closer = encoding().render(empty, options)
        return [*header, *body, closer]
    # gpt-oss imitates the library's newer header badly, so past calls keep the older one.
    content_type = "code" if message.recipient == forms.PYTHON else "json"
    header = forms.write_header(Channel.COMMENTARY, message.recipient, content_type, in_prompt=True)
    return [*header, *body, Marker.CALL.value]
