"""What a raw prompt says about the turn that follows it."""

import re
from collections.abc import Sequence

import numpy as np

from harmony_guard.protocol import forms
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker, encoding

_START = Marker.START.value
_LINE_BREAK = 198
_HEADING = re.compile(r"^## ([\w-]+)$", re.MULTILINE)
_NAMESPACE = re.compile(r"^namespace ([\w-]+) \{$", re.MULTILINE)
_FUNCTIONS = re.compile(r"^namespace functions \{$(.*?)^\} // namespace functions", re.M | re.S)
_FUNCTION = re.compile(r"^type (\S+) = \(", re.MULTILINE)
_ADDRESSED = re.compile(r"\bto=([\w-]+)|\b(functions)\.\w")


def open_message(prompt: Sequence[int]) -> list[int] | None:
    """The tokens that the prompt already holds of the assistant's next message.

    None if the assistant does not speak next, which is so for any prompt that is not Harmony.
    """
    start = next((i for i in reversed(range(len(prompt))) if prompt[i] == _START), None)
    if start is None:
        return None
    message = list(map(int, prompt[start:]))
    header = _header(message)
    if message[-1] == Marker.END:
        answered = header.startswith(forms.ROLE) and forms.Channel.FINAL in header.split()
        return None if answered else []
    if Marker.RETURN in message or Marker.CALL in message or Marker.END in message:
        return None
    return message if header.startswith(forms.ROLE) or forms.ROLE.startswith(header) else None


def offered_tools(prompt: Sequence[int]) -> tuple[list[str], list[str]]:
    """The function names and the built-ins that a prompt offers, as far as it shows.

    This errs towards offering, since to forbid a real tool is the greater harm. A tool counts
    if the system or the developer declares it or writes how to address it, or if the assistant
    has addressed it. Unless the functions are declared, any function is offered, or none.
    """
    tokens = np.asarray(prompt)
    instructions, addressed = [], []
    for piece in np.split(tokens, np.flatnonzero(tokens == Marker.START))[1:]:
        header = _header(piece[:128].tolist())
        if header.startswith(("system", "developer")):
            instructions.append(_text(piece.tolist()))
        elif header.startswith(forms.ROLE):
            addressed.append(header)
    text = "\n".join(instructions)

    builtins = _NAMESPACE.findall(text)
    builtins += [name for name in _HEADING.findall(text) if name == forms.PYTHON]
    builtins += [to or used for to, used in _ADDRESSED.findall("\n".join([text, *addressed]))]
    functions = [name for block in _FUNCTIONS.findall(text) for name in _FUNCTION.findall(block)]
    unwanted = {forms.ROLE, forms.FUNCTIONS} if functions else {forms.ROLE}
    return (
        list(dict.fromkeys(functions)),
        [name for name in dict.fromkeys(builtins) if name not in unwanted],
    )


def _header(message: list[int]) -> str:
    end = message.index(Marker.MESSAGE) if Marker.MESSAGE in message else len(message)
    return _text(message[1:end])


def _text(tokens: list[int]) -> str:
    """Ordinary tokens as text, with a line break for each special one."""
    return encoding().decode([t if 0 <= t < FIRST_SPECIAL else _LINE_BREAK for t in tokens])
