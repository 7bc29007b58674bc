"""Finding the model's turn in one saved record: among its fields, and after its prompt."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from harmony_guard.parsing import parse
from harmony_guard.parsing.stripped import find_messages, prompt_length
from harmony_guard.parsing.tokens import spell, tokenize
from harmony_guard.protocol.faults import FaultKind
from harmony_guard.protocol.forms import OPENING, ROLE, to_tokens
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import END_OF_TEXT, LOGITS_WIDTH, Marker, encode_text
from harmony_guard.serving.capture_format import Captured, as_captured
from harmony_guard.streams import Unreadable

_FIELDS = ("token_ids", "output_ids", "completion", "generated_text", "output", "response", "text")
"""The first that holds a turn is read."""
_TOKENS = re.compile(r"<\||[\[ ]20000\d,")
"""A marker, or its id in a list."""
_ONLY_PROMPT = "this is only a prompt, with no output after it"


class Saved(NamedTuple):
    """One generation. Only a capture record has the last three fields."""

    line: int
    tokens: list[int]
    finish_reason: str | None = None
    prompt_tokens: int = 0
    """How many tokens of prompt were skipped."""
    request_id: str | None = None
    spec: TurnSpec | None = None
    interventions: Sequence[tuple[str, int]] = ()
    """The kind and the position of each."""


Found = Saved | Unreadable


def is_turn(text: str) -> bool:
    """Whether text is raw output, with its markers or with the words of its headers."""
    return "<|" in text or bool(find_messages(text, None) or prompt_length(text))


def from_text(line: int, text: str, finish_reason: str | None = None) -> Found:
    if "<|" not in text and is_turn(text):
        finish_reason = finish_reason or "stop"  # The stop token went with the other markers.
    if not (start := prompt_length(text)):
        return _after_prompt(line, tokenize(text), finish_reason)
    if start == len(text):
        return Unreadable(line, _ONLY_PROMPT)
    return Saved(line, tokenize(text[start:]), finish_reason, len(tokenize(text[:start])))


def from_ids(line: int, ids: list[Any], finish_reason: str | None = None) -> Found:
    if bad := _bad_id(line, ids):
        return bad
    tokens = list(map(int, ids))
    if prompt_length(text := spell(tokens)):  # With no markers, only its words show where it ends.
        return from_text(line, text, finish_reason)
    return _after_prompt(line, tokens, finish_reason)


def from_json(line: int, value: Any) -> Iterator[Found]:
    try:
        if captured := as_captured(value):
            yield _from_capture(line, captured)
            return
    except ValueError as error:
        value = Unreadable(line, str(error))
    pending = [value]
    while pending:
        match value := pending.pop():
            case Unreadable():
                yield value
            case str() if not value.isdigit():
                yield from_text(line, value)
            case [int() | float(), *_]:
                yield from_ids(line, value)
            case [_, *_]:
                pending += reversed(value)
            case {"choices": [_, *_] as inner} | {"response": {"body": inner}}:
                pending.append(inner)
            case dict():
                yield _from_record(line, value)
            case _:
                yield Unreadable(line, "expected Harmony text, a list of token ids or an object")


def _from_record(line: int, record: dict[str, Any]) -> Found:
    reason = record.get("finish_reason")
    if isinstance(record.get("stop_reason"), str):
        reason = "stop_string"  # It cuts the turn, though it is reported as "stop".
    reason = reason if isinstance(reason, str) else None
    is_parsed = record.keys() >= {"index", "finish_reason"} or record.get("object") == "response"
    values = [record[name] for name in _FIELDS if name in record]
    for value in values:
        if value and isinstance(value, list) and not isinstance(value[0], dict):
            return from_ids(line, value, reason)
        if isinstance(value, str) and is_turn(value):
            return from_text(line, value, reason)
    if record.get("error"):
        return Unreadable(line, "this is an error from the server, not model output")
    if is_parsed:
        return Unreadable(
            line,
            "the server has removed the Harmony markers from this response; repeat the request "
            'on /v1/chat/completions or /v1/completions with "return_token_ids": true',
        )
    others = (value for name, value in record.items() if not name.startswith("prompt"))
    is_elsewhere = any(_TOKENS.search(str(each)) for each in others)
    if values and isinstance(values[0], str) and not is_elsewhere:
        return from_text(line, values[0], reason)
    return Unreadable(line, f"expected model output in one of the fields {', '.join(_FIELDS)}")


def _bad_id(line: int, ids: list[Any]) -> Unreadable | None:
    for index, token in enumerate(ids):
        if type(token) not in (int, float) or not 0 <= token < LOGITS_WIDTH or token % 1:
            wanted = f"a whole number below {LOGITS_WIDTH}, unquoted"
            return Unreadable(line, f"item {index} is not a token id: {wanted}")
    return None


def _unpadded(tokens: list[int]) -> list[int]:
    """A batch is padded with `<|endoftext|>`, before its prompts and after its stop tokens."""
    if not (kept := [at for at, token in enumerate(tokens) if token != END_OF_TEXT]):
        return tokens
    start = kept[0] if tokens[kept[0]] == Marker.START else 0
    end = kept[-1] + 1 if tokens[kept[-1]] in (Marker.RETURN, Marker.CALL) else len(tokens)
    return tokens[start:end]


def _after_prompt(line: int, tokens: list[int], finish_reason: str | None) -> Found:
    """Skip the prompt, which is there if the tokens start with `<|start|>`.

    An earlier turn of the assistant counts as prompt unless it has a fault, so no fault is hidden.
    """
    tokens = _unpadded(tokens)
    if tokens[:1] != [Marker.START]:
        return Saved(line, tokens, finish_reason)
    role = encode_text(ROLE)
    start, in_turn = len(tokens), False
    for index in (index for index, token in enumerate(tokens) if token == Marker.START):
        if tokens[index + 1 : index + 2] == role:
            start, in_turn = start if in_turn else index + 2, True
        elif in_turn and parse(tokens[start:index]).faults:
            break
        else:
            in_turn = False
    if start < len(tokens):
        return Saved(line, tokens[start:], finish_reason, start)
    if tokens[-2:] == to_tokens(OPENING) or tokens[-1] == Marker.END:
        return Unreadable(line, _ONLY_PROMPT)
    return Saved(line, tokens, finish_reason)


def _from_capture(line: int, captured: Captured) -> Found:
    """Raises SpecError if the record's spec is damaged."""
    from harmony_guard.serving.prefill import Prefill  # It loads the vocabulary: not for `--help`.

    written, report = captured.open_message_ids, captured.report
    if bad := _bad_id(line, captured.token_ids) or _bad_id(line, written or []):
        return bad
    prefill = [] if written is None else Prefill(list(map(int, written))).tokens
    return Saved(
        line,
        [*prefill, *map(int, captured.token_ids)],
        finish_reason="length" if FaultKind.TRUNCATED in report["faults"] else "stop",
        request_id=captured.request_id,
        spec=None if captured.spec is None else TurnSpec(**captured.spec),
        interventions=[
            (each["kind"], len(prefill) + each["position"])
            for each in report.get("interventions", ())
        ],
    )
