"""What a raw prompt says about the turn that follows it, in time linear in its length.

Tokens are searched as a string that has one character for each, and only the parts that matter
are decoded.
"""

import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress

from harmony_guard.protocol import forms
from harmony_guard.protocol.errors import PromptError
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker, encoding

_START, _MESSAGE = chr(Marker.START), chr(Marker.MESSAGE)
_OPENING = forms.to_tokens(forms.OPENING)
_CLOSERS = frozenset(map(int, forms.CLOSERS.values()))
_LINE_BREAK, _BYTE_FF = chr(198), chr(187)
_NOT_TEXT = re.compile(f"[{_BYTE_FF}{chr(FIRST_SPECIAL)}-\U0010ffff](?<!{_START})")
_USER = chr(1428)
_USERS_TEXT = re.compile(f"(?<={_START}{_USER}{_MESSAGE})[\0-{chr(FIRST_SPECIAL - 1)}]+")
_MAX_HEADER = 128
_HEADING = re.compile(r"^## ([\w-]+)$", re.MULTILINE)
_NAMESPACE = re.compile(r"^namespace ([\w-]+) \{$", re.MULTILINE)
_FUNCTION = re.compile(r"^type (.+?) = \(", re.MULTILINE)
_ADDRESSED = re.compile(r"\bto=([\w-]+)|\b(functions)\.\w")


def opens_turn(prompt: Sequence[int]) -> bool:
    """Whether it ends in `<|start|>assistant`, as nearly all do."""
    return list(prompt[-len(_OPENING) :]) == _OPENING


def open_message(prompt: Sequence[int]) -> list[int] | None:
    """The tokens that the prompt already holds of the assistant's next message.

    None if the assistant does not speak next, which is so for any prompt that is not Harmony.
    """
    if opens_turn(prompt):
        return list(_OPENING)
    tokens = prompt if isinstance(prompt, list) else list(map(int, prompt))
    if Marker.START.value not in tokens:
        return None
    message = tokens[-tokens[::-1].index(Marker.START.value) - 1 :]
    [header] = _decode([_as_string(message[1:_MAX_HEADER]).partition(_MESSAGE)[0]])
    if message[-1] == Marker.END:
        answered = header.startswith(forms.ROLE) and forms.Channel.FINAL in header.split()
        return None if answered else []
    if not _CLOSERS.isdisjoint(message):
        return None
    is_assistants = header.startswith(forms.ROLE) or forms.ROLE.startswith(header)
    return message if is_assistants else None


def offered_tools(prompt: Sequence[int]) -> tuple[list[str], list[str]]:
    """The function names and the built-ins that a prompt offers, as far as it shows.

    This errs towards offering, since to forbid a real tool is the greater harm. A tool counts
    if the system or the developer declares it or writes how to address it, or if the assistant
    has addressed it. Unless the functions are declared, any function is offered, or none.
    """
    return _offered_in(_USERS_TEXT.sub("", _as_string(prompt)))


@lru_cache(maxsize=16)  # The prompts of a batch often differ only in the user's text.
def _offered_in(prompt: str) -> tuple[list[str], list[str]]:
    messages = dict.fromkeys(prompt.split(_START)[1:])
    headers = _decode(message.partition(_MESSAGE)[0] for message in messages)
    instructs = (header.startswith(("system", "developer")) for header in headers)
    text = "\n".join(_decode(compress(messages, instructs)))
    addressed = dict.fromkeys(header for header in headers if header.startswith(forms.ROLE))

    builtins = _NAMESPACE.findall(text)
    builtins += [name for name in _HEADING.findall(text) if name == forms.PYTHON]
    builtins += [to or used for to, used in _ADDRESSED.findall("\n".join([text, *addressed]))]
    functions = [name for block in _function_blocks(text) for name in _FUNCTION.findall(block)]
    unwanted = {forms.ROLE, forms.FUNCTIONS} if functions else {forms.ROLE}
    return (
        list(dict.fromkeys(functions)),
        [name for name in dict.fromkeys(builtins) if name not in unwanted],
    )


def _function_blocks(text: str) -> Iterator[str]:
    for closed in text.split("\n} // namespace functions")[:-1]:
        yield closed.partition("\nnamespace functions {\n")[2]


def _as_string(tokens: Sequence[int]) -> str:
    try:
        return struct.pack(f"<{len(tokens)}I", *tokens).decode("utf-32-le", "surrogatepass")
    except (struct.error, ValueError):
        raise PromptError("the prompt has a token id that is out of vocabulary") from None


def _decode(pieces: Iterable[str]) -> list[str]:
    """The text of each piece, with a line break for each special token."""
    plain = _NOT_TEXT.sub(_LINE_BREAK, _START.join(pieces))
    tokens = list(map(ord, plain.replace(_START, _BYTE_FF)))  # No other token holds that byte.
    return encoding().decode(tokens, errors="surrogateescape").split("\udcff")
