"""Finding the turns in a file of saved output, whatever its layout.

The first line that is not blank tells the layout: server-sent events, JSON, bare token ids, or
else Harmony text.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, dropwhile
from typing import Any, NamedTuple

from harmony_guard.files import read_lines
from harmony_guard.parsing.tokens import tokenize
from harmony_guard.protocol.vocabulary import LOGITS_WIDTH, STOP_TOKENS
from harmony_guard.streams import Unreadable, event_values, json_values

_ID_FIELDS = ("token_ids", "output_token_ids", "completion_token_ids", "output_ids", "tokens")
_TEXT_FIELDS = ("completion", "text", "generated_text", "output", "response")
_WRAPPER_FIELDS = ("choices", "outputs", "response", "body")

_IDS = re.compile(r"[\d\s,;()\[\]]*")
_STOPPED = re.compile(r"<\|(?:return|call|endoftext)\|>\s*$")
_OPENS_TURN = re.compile(r"\s*(?:<\|(?:channel|start)\|>|to=)")
_MARKERS_REMOVED = re.compile(r"analysis(?!.*<\|).*assistant(?:final|commentary|analysis)", re.S)
_FIELDS = "|".join(_ID_FIELDS + _TEXT_FIELDS + _WRAPPER_FIELDS)
_DATA = re.compile(rf'"(?:{_FIELDS})":|\b20000\d\b')  # a field that we read, or a marker's id

_Lines = Iterable[tuple[int, str]]


class Saved(NamedTuple):
    """One generation, perhaps with its prompt in front."""

    line: int
    tokens: list[int]
    finish_reason: str | None = None


def read_saved(path: str) -> Iterator[Saved | Unreadable]:
    """Stream what a file holds. Raises `UnreadableFileError` if it is not text."""
    rest = dropwhile(lambda line: line[1].isspace(), enumerate(read_lines(path), 1))
    if (first := next(rest, None)) is None:
        return
    lines, head = chain([first], rest), first[1].strip()
    if head.startswith(("data:", "event:", ": ")):
        yield from _read_events(lines)
    elif head.startswith(("{", "[", '"')) and not head.endswith("|>") and not _is_bare_ids(head):
        if not _is_one_record(head):
            lines = chain([(first[0], "".join(text for _, text in lines))])
        for number, text in lines:
            for line, value in json_values(text, number):
                yield from _from_json(line, value)
    elif _IDS.fullmatch(head):
        yield from _read_ids(lines)
    else:
        yield from _read_text(lines)


def _is_one_record(line: str) -> bool:
    """Whether a line is whole JSON, or an object so broken that no further line could mend it."""
    try:
        json.loads(line)
    except json.JSONDecodeError as error:
        return line.startswith('{"') and error.pos < len(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_numeral(value: Any) -> bool:
    return isinstance(value, str) and value.isdigit()


def _is_bare_ids(line: str) -> bool:
    """A list as NumPy prints it, without commas."""
    return bool(_IDS.fullmatch(line) and re.search(r"\d\s+\d", line))


def _read_text(lines: _Lines) -> Iterator[Saved | Unreadable]:
    """One turn, or several if a line ends in a stop token and the next opens a message."""
    start, turn, stopped = 0, list[str](), False
    for number, line in lines:
        if stopped and _OPENS_TURN.match(line):
            yield _from_lines(start, turn)
            turn = []
        start = start if turn else number
        turn.append(line)
        stopped = stopped if line.isspace() else bool(_STOPPED.search(line))
    yield _from_lines(start, turn)


def _from_lines(line: int, lines: list[str]) -> Saved | Unreadable:
    text = "".join(lines)
    # Final newlines, and any whitespace outside the outermost markers, came with saving it.
    text = text.lstrip() if text.lstrip().startswith("<|") else text
    text = text.rstrip() if text.rstrip().endswith("|>") else text.rstrip("\n")
    if not _OPENS_TURN.match(text) and not text.endswith("|>") and _DATA.search(text):
        return Unreadable(line, "JSON or token ids are mixed with other text; remove that text")
    return _from_text(line, text)


def _read_ids(lines: _Lines) -> Iterator[Saved | Unreadable]:
    """A turn runs over lines until one ends in a stop token or a bracket."""
    start, ids = 0, list[int]()
    for number, line in lines:
        if not _IDS.fullmatch(line):
            yield Unreadable(number, "expected only token ids, as on the first line")
            return
        start = start if ids else number
        ids += map(int, re.findall(r"\d{1,18}", line))
        if ids and (ids[-1] in STOP_TOKENS or line.rstrip().endswith(("]", ")"))):
            yield _from_ids(start, ids)
            ids = []
    if ids:
        yield _from_ids(start, ids)


def _read_events(lines: _Lines) -> Iterator[Saved | Unreadable]:
    """Put each choice of a streamed response together again."""
    choices: dict[str, dict[str, Any]] = {}
    for number, text in lines:
        for line, chunk in event_values(text, number):
            match chunk:
                case Unreadable():
                    yield chunk
                case {"choices": [*parts]}:
                    for part in filter(lambda part: isinstance(part, dict), parts):
                        key = repr((chunk.get("id"), part.get("index")))
                        choices.setdefault(key, {"line": line, "parts": []})["parts"].append(part)
                        if part.get("finish_reason"):
                            yield from _from_parts(**choices.pop(key))
    for choice in choices.values():
        yield from _from_parts(**choice)


def _from_parts(line: int, parts: list[dict[str, Any]]) -> Iterator[Saved | Unreadable]:
    ids = [part["token_ids"] for part in parts if isinstance(part.get("token_ids"), list)]
    texts = [part["text"] for part in parts if isinstance(part.get("text"), str)]
    whole = {"token_ids": list(chain(*ids)) or None, "text": "".join(texts) if texts else None}
    return _from_json(line, parts[-1] | whole)


def _from_json(line: int, value: Any) -> Iterator[Saved | Unreadable]:
    pending = [value]
    while pending:
        match value := pending.pop():
            case Unreadable():
                yield value
            case str() if not value.isdigit():
                yield _from_text(line, value)
            case [first, *_] if isinstance(first, int | float) or _is_numeral(first):
                yield _from_ids(line, value)
            case [_, *_]:
                pending += reversed(value)
            case dict() if inner := _field(value, _WRAPPER_FIELDS, dict | list):
                pending.append(inner)
            case dict():
                yield _from_record(line, value)
            case _:
                yield Unreadable(line, "expected Harmony text, a list of token ids or an object")


def _from_record(line: int, record: dict[str, Any]) -> Saved | Unreadable:
    finish_reason = record.get("finish_reason")
    if not isinstance(finish_reason, str) or isinstance(record.get("stop_reason"), str):
        finish_reason = None  # a stop string cuts the turn, though it is reported as "stop"
    text = _field(record, _TEXT_FIELDS, str)
    if ids := _field(record, _ID_FIELDS, list):
        return _from_ids(line, ids, finish_reason)
    # A server removes the markers from `text`, unless it is asked not to.
    if text is not None and ("<|" in text or "index" not in record):
        return _from_text(line, text, finish_reason)
    if record.get("error"):
        return Unreadable(line, "this is an error from the server, not model output")
    if "index" in record or record.get("object") == "response":
        return Unreadable(
            line,
            "the server has removed the Harmony markers from this response; repeat the request "
            'on /v1/chat/completions or /v1/completions with "return_token_ids": true',
        )
    return Unreadable(line, "expected model output in a `token_ids`, `completion` or `text` field")


def _field(record: dict[str, Any], names: Iterable[str], kind: Any) -> Any:
    return next((record[name] for name in names if isinstance(record.get(name), kind)), None)


def _from_ids(line: int, ids: list[Any], finish_reason: str | None = None) -> Saved | Unreadable:
    for index, token in enumerate(ids):
        if type(token) not in (int, float) or not 0 <= token < LOGITS_WIDTH or token % 1:
            return Unreadable(
                line,
                f"item {index} is not a token id: a whole number below {LOGITS_WIDTH}, unquoted",
            )
    return Saved(line, list(map(int, ids)), finish_reason)


def _from_text(line: int, text: str, finish_reason: str | None = None) -> Saved | Unreadable:
    if _MARKERS_REMOVED.match(text):
        return Unreadable(
            line, "the markers were removed from this text; save it with skip_special_tokens off"
        )
    return Saved(line, tokenize(text), finish_reason)
