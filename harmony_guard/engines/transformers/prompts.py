"""Conversations as token ids, through the model's own chat template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from harmony_guard.protocol.errors import SpecError
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import encode, encode_text, find_mismatch

Conversation = Sequence[Mapping[str, Any]]

_SPECIAL = re.compile(r"(<\|\w+\|>)")
_QUOTED = "<\ufdd0"
"""Stands for each `<` of the caller's while the template runs, so that it starts no marker."""


def render(
    tokenizer: PreTrainedTokenizerBase,
    conversations: Sequence[Conversation],
    tools: Sequence[Mapping[str, Any]] | None,
    spec: TurnSpec,
    reasoning_effort: str,
) -> list[list[int]]:
    """A marker that a message or a tool only spells out stays text."""
    if mismatch := find_mismatch(lambda text: tokenizer.encode(text, add_special_tokens=False)):
        raise SpecError(f"this is not a gpt-oss tokenizer: {mismatch}")
    functions = [
        {"type": "function", "function": _declaration(tool.get("function", tool))}
        for tool in tools or ()
        if tool.get("type", "function") == "function"
    ]
    builtins = list(dict.fromkeys(name.partition(".")[0] for name in spec.builtin_tools))
    texts = tokenizer.apply_chat_template(
        _quote(conversations),
        tools=_quote(functions) or None,
        builtin_tools=builtins or None,
        reasoning_effort=_quote(reasoning_effort),
        add_generation_prompt=True,
        tokenize=False,
    )
    return [_tokenize(str(text)) for text in texts]


def _declaration(function: Mapping[str, Any]) -> dict[str, Any]:
    # OpenAI's API lets a function go without a description, but chat templates join it as text.
    return {**function, "description": function.get("description") or ""}


def _quote(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("<", _QUOTED)
    if isinstance(value, Mapping):
        return {_quote(key): _quote(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_quote(item) for item in value]
    return value


def _tokenize(text: str) -> list[int]:
    tokens = []
    for index, piece in enumerate(_SPECIAL.split(text)):
        tokens += encode(piece) if index % 2 else encode_text(piece.replace(_QUOTED, "<"))
    return tokens
