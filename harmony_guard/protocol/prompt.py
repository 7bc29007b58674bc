"""What a raw prompt says about the turn that follows it, in time linear in its length."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from harmony_guard.protocol import forms
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker, encoding

_START, _MESSAGE = Marker.START.value, Marker.MESSAGE.value
_OPENING = forms.to_tokens(forms.OPENING)
_CLOSERS = frozenset(map(int, forms.CLOSERS.values()))
_LINE_BREAK, _BYTE_FF = 198, 187
_MAX_HEADER = 128
_HEADING = re.compile(r"^## ([\w-]+)$", re.MULTILINE)
_NAMESPACE = re.compile(r"^namespace ([\w-]+) \{$", re.MULTILINE)
_FUNCTION = re.compile(r"^type (.+?) = \(", re.MULTILINE)
_ADDRESSED = re.compile(r"\bto=([\w-]+)|\b(functions)\.\w")


class _OpenMessage(list[int]):
    """As a prompt, it is its own open message, so a long one is scanned only once."""


def open_message(prompt: Sequence[int]) -> list[int] | None:
    """The tokens that the prompt already holds of the assistant's next message.

    None if the assistant does not speak next, which is so for any prompt that is not Harmony.
    """
    if isinstance(prompt, _OpenMessage):
        return prompt
    if list(prompt[-len(_OPENING) :]) == _OPENING:
        return list(_OPENING)
    tokens = prompt if isinstance(prompt, list) else list(map(int, prompt))
    if _START not in tokens:
        return None
    message = tokens[-tokens[::-1].index(_START) - 1 :]
    head = np.asarray(message[:_MAX_HEADER])
    header = _messages(head, _in_header(head))[0]
    if message[-1] == Marker.END:
        answered = header.startswith(forms.ROLE) and forms.Channel.FINAL in header.split()
        return None if answered else []
    if not _CLOSERS.isdisjoint(message):
        return None
    is_assistants = header.startswith(forms.ROLE) or forms.ROLE.startswith(header)
    return _OpenMessage(message) if is_assistants else None


def offered_tools(prompt: Sequence[int]) -> tuple[list[str], list[str]]:
    """The function names and the built-ins that a prompt offers, as far as it shows.

    This errs towards offering, since to forbid a real tool is the greater harm. A tool counts
    if the system or the developer declares it or writes how to address it, or if the assistant
    has addressed it. Unless the functions are declared, any function is offered, or none.
    """
    tokens = np.asarray(prompt, np.int64)
    headers = _messages(tokens, _in_header(tokens))
    instructs = np.array([False, *(h.startswith(("system", "developer")) for h in headers)])
    text = "\n".join(_messages(tokens, instructs[np.cumsum(tokens == _START)]))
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


def _in_header(tokens: NDArray[np.int64]) -> NDArray[np.bool_]:
    """True from each `<|start|>` up to its `<|message|>`."""
    places = np.arange(len(tokens))
    last = np.maximum.accumulate(np.where((tokens == _START) | (tokens == _MESSAGE), places, 0))
    in_header: NDArray[np.bool_] = tokens[last] == _START
    return in_header


def _messages(tokens: NDArray[np.int64], wanted: NDArray[np.bool_]) -> list[str]:
    """The text after each wanted `<|start|>`, with a line break for each other special token."""
    kept = tokens[wanted]
    plain = np.where((kept >= 0) & (kept < FIRST_SPECIAL) & (kept != _BYTE_FF), kept, _LINE_BREAK)
    plain[kept == _START] = _BYTE_FF  # No other token holds that byte.
    return encoding().decode(plain.tolist(), errors="surrogateescape").split("\udcff")[1:]
