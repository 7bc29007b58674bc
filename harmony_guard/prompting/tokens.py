"""The Harmony library's messages as token ids, as vLLM has them, in linear time.

The library tokenises each text whole, which is quadratic in its longest word and holds the GIL.
So it only renders headers and single tools here, and all text is tokenised in blocks.
"""

import json
import math
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from threading import Lock
from typing import Any, Self

import openai_harmony as harmony
from cachetools import LRUCache, cached

from harmony_guard import cancellation
from harmony_guard.parsing.tokens import in_blocks
from harmony_guard.prompting.cost import LONGEST_STRING
from harmony_guard.prompting.messages import comment, past_message
from harmony_guard.protocol import forms
from harmony_guard.protocol.conversation import PastMessage, Role
from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.forms import FUNCTIONS, Channel
from harmony_guard.protocol.vocabulary import Marker, encoding, escape_surrogates

_OPENING = forms.to_tokens(forms.OPENING)
_TOOLS = (
    f"# Tools\n\n## {FUNCTIONS}\n\nnamespace {FUNCTIONS} {{\n\n",
    f"}} // namespace {FUNCTIONS}",
)
_CACHED_CHARACTERS = 1 << 23


class Tokenised(harmony.Message):
    """Stands for the system and developer messages, where many prompts have the same."""

    tokens: list[int]

    @classmethod
    def of(cls, messages: Sequence[harmony.Message], most: float) -> Self:
        tokens = to_tokens(messages, most=most)
        whole = tokens[: -len(_OPENING)] if tokens[-len(_OPENING) :] == _OPENING else tokens
        return cls(author=messages[0].author, tokens=whole)


def render_tool_result(recipient: str, text: str) -> list[int]:
    """What follows a call in a prompt, up to the opening of the assistant's next message."""
    return to_tokens([past_message(PastMessage(Role.TOOL, (text,), Channel.COMMENTARY, recipient))])


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except SpecError:
        raise
    except (TypeError, ValueError, RecursionError, harmony.HarmonyError) as error:
        cause = "they are nested too deeply" if "recursion" in str(error) else f"{error!s:.300}"
        raise SpecError(f"the messages or tools cannot be rendered: {cause}") from None


def to_tokens(
    messages: Sequence[harmony.Message], is_open: bool = False, most: float = math.inf
) -> list[int]:
    """A marker that is only spelled out stays text. `is_open` leaves the last message unclosed.

    It stops short once it has more than `most`.
    """
    tokens: list[int] = []
    for block in to_blocks(messages, is_open):
        tokens += block
        if len(tokens) > most:
            break
    return tokens


def to_blocks(messages: Sequence[harmony.Message], is_open: bool) -> Iterator[list[int]]:
    closed = messages[:-1] if is_open else messages
    answered = max((at for at, m in enumerate(closed) if m.channel == Channel.FINAL), default=0)
    has_functions = any(_functions_in(each) for message in messages for each in message.content)
    options = harmony.RenderOptions(conversation_has_function_tools=has_functions)
    for at, message in enumerate(messages):
        if at < answered and message.channel == Channel.ANALYSIS:
            continue  # The model expects no reasoning from before its last answer.
        if isinstance(message, Tokenised):
            yield message.tokens
            continue
        if message.author.role is harmony.Role.SYSTEM:
            yield encoding().render(message, options)
            continue
        author, fields = message.author, (message.channel, message.recipient, message.content_type)
        *header, closer = _frame(author.role, author.name, *fields)
        yield header
        for text in (text for content in message.content for text in _texts(content)):
            yield from in_blocks(escape_surrogates(text))
        if at < len(closed):
            yield [closer]
    if not is_open:
        yield _OPENING


@lru_cache(maxsize=1024)
def _frame(
    role: harmony.Role,
    name: str | None,
    channel: str | None,
    recipient: str | None,
    content_type: str | None,
) -> list[int]:
    """A message with no text."""
    name, recipient = (each and escape_surrogates(each) for each in (name, recipient))
    if len(name or recipient or "") > LONGEST_STRING:
        raise ValueError(f"the name of a tool has over {LONGEST_STRING} characters")
    if (
        role is harmony.Role.ASSISTANT
        and recipient
        and content_type
        and channel == Channel.COMMENTARY
    ):
        # gpt-oss imitates the library's newer header badly, so past calls keep the older one.
        content_type = content_type.removeprefix(Marker.CONSTRAIN.text)
        header = forms.write_header(Channel.COMMENTARY, recipient, content_type, in_prompt=True)
        return [*header, Marker.CALL.value]
    empty = harmony.Message(
        author=harmony.Author(role=role, name=name),
        content=[harmony.TextContent(text="")],
        channel=channel,
        recipient=recipient,
        content_type=content_type,
    )
    return encoding().render(empty)


def _functions_in(content: harmony.Content) -> list[harmony.ToolDescription]:
    tools = content.tools if isinstance(content, harmony.DeveloperContent) else None
    return tools[FUNCTIONS].tools if tools and FUNCTIONS in tools else []


def _texts(content: Any) -> Iterator[str]:
    """No token spans two of them."""
    if isinstance(content, harmony.TextContent):
        yield content.text
        return
    sections = [] if content.instructions is None else ["# Instructions", content.instructions]
    functions = _functions_in(content)
    text = "\n\n".join([*sections, _TOOLS[0]] if functions else sections)
    for tool in functions:
        cancellation.check()
        yield f"{text}{comment(tool.description)}type"
        text = _signature(json.dumps([tool.name, tool.parameters]))[1].removeprefix("type")
    yield text + _TOOLS[1] * bool(functions)


@cached(LRUCache(_CACHED_CHARACTERS, lambda entry: sum(map(len, entry))), lock=Lock())
def _signature(source: str) -> tuple[str, str]:
    """With its source, whose size the cache must count too."""
    mark = secrets.token_hex(8)
    numbers: dict[str, int] = {}

    def shorten(value: Any) -> Any:
        if isinstance(value, dict):
            return {shorten(key): shorten(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(shorten, value))
        if not isinstance(value, str):
            return value
        if len(value) > LONGEST_STRING:
            return f"{mark}{numbers.setdefault(value, len(numbers))}{mark}"
        return escape_surrogates(value)

    name, parameters = shorten(json.loads(source))
    developer = harmony.DeveloperContent().with_function_tools(
        [harmony.ToolDescription.new(name, "", parameters)]
    )
    tokens = encoding().render(
        harmony.Message.from_role_and_content(harmony.Role.DEVELOPER, developer)
    )
    text = encoding().decode(tokens[3:-1]).removeprefix(_TOOLS[0]).removesuffix(_TOOLS[1])
    pieces, long = text.split(mark), list(numbers)
    pieces[1::2] = [long[int(number)] for number in pieces[1::2]]
    return source, "".join(pieces)
