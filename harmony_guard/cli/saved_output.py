"""The turns in a saved file. How it starts tells its layout: JSON, events, ids or Harmony text."""

import re
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from typing import Any

from harmony_guard.ab.records import NumberedLines, json_records
from harmony_guard.cli.saved_turn import Found, from_ids, from_json, from_text, is_turn
from harmony_guard.files import read_lines
from harmony_guard.protocol.vocabulary import STOP_TOKENS
from harmony_guard.streams import Unreadable, event_data, json_values

_IDS = re.compile(r"[\d\s,;()\[\]]*")
_JSON = re.compile(r"\s*(?!\[[\d\s]*\d\s+\d)[{\[]")
"""Not numpy's print of ids, which has no commas."""
_BLANK = re.compile(r"\s*|[-=*_~#\s]{3,}")
"""A line with nothing on it, or only a rule."""
_OPENS = re.compile(r"\s*(?:(?:<\|endoftext\|>)*<\|(?:channel|start)\|>|to=.*<\|channel\|>)")
_STOPPED = re.compile(r"<\|(?:return|call|endoftext)\|>\s*$")
_OPENS_STRIPPED = re.compile(
    r"(?:assistant)?(?:(?:analysis|final|commentary)[\w {]| to=)|(?:system|developer|user)[A-Z#]"
)
_ENDS_STRIPPED = re.compile(r"^final|(?:^|assistant)(?:final|(?:analysis|commentary)? to=)")
_AFTER_LABEL = re.compile(
    r"""(?:(?!<\|).)*?[-,;|:="'\t\n] *(?:<\|(?:start|channel)\|>|analysis[A-Z])""", re.DOTALL
)
_BEFORE_CELL = re.compile(r"""<\|(?:return|call)\|>["']?[,;\t}]""")
_WAY_OUT = 'save each turn as a line of JSON, such as {"completion": "..."}'


def read_saved(path: str, stop_stripped: bool = False) -> Iterator[Found]:
    """Stream what a file holds. Raises `CommandError` if it is not text."""
    rest = dropwhile(lambda line: _BLANK.fullmatch(line[1]), read_lines(path))
    if not (head := list(islice(rest, 2))):
        return
    lines, first = chain(head, rest), head[0][1]
    # A line with no turn in it may be a comment, which is then named as bad JSON.
    is_json = first[0] == '"' if is_turn(first) else _JSON.match(head[-1][1])
    if is_json or _JSON.match(first) or path.endswith(".jsonl"):
        yield from (found for record in json_records(lines) for found in from_json(*record))
    elif first.startswith(("data:", "event:", ": ")):
        yield from _read_events(lines)
    else:
        yield from (_read_ids if _IDS.fullmatch(first) else _read_text)(lines, stop_stripped)


def _opens_turn(line: str) -> bool:
    if _OPENS.match(line) or line.startswith("systemYou are "):
        return True
    return bool(_OPENS_STRIPPED.match(line)) and is_turn(line)


def _read_text(lines: NumberedLines, stop_stripped: bool) -> Iterator[Found]:
    """A line that opens as a turn does starts one, if the turn before it may have ended."""
    turn, stop = list[tuple[int, str]](), 0  # `stop` counts its lines up to its stop token.
    is_marked = is_answered = is_closed = False
    for number, line in lines:
        is_next_message = is_closed and line.lstrip().startswith("<|start|>")
        has_ended = stop or (stop_stripped and not is_next_message if is_marked else is_answered)
        if has_ended and (_OPENS.match(line) if is_marked else _opens_turn(line)):
            yield _from_lines(turn[: stop or None])
            if stop and (labels := [at for at, text in turn[stop:] if not _BLANK.fullmatch(text)]):
                yield Unreadable(labels[0], f"this text stands between two turns; {_WAY_OUT}")
            turn, stop, is_marked, is_answered = [], 0, False, False
        turn.append((number, line))
        stop = len(turn) if _STOPPED.search(line) else 0 if "<|" in line else stop
        is_marked |= "<|" in _STOPPED.sub("", line)
        is_answered |= bool(_ENDS_STRIPPED.search(line))
        is_closed = is_closed if _BLANK.fullmatch(line) else line.rstrip().endswith("|>")
    yield _from_lines(turn)


def _from_lines(lines: list[tuple[int, str]]) -> Found:
    while _BLANK.fullmatch(lines[-1][1]):
        lines.pop()
    line, text = lines[0][0], "".join(text for _, text in lines).rstrip()
    text = text.lstrip() if text.lstrip().startswith("<|") else text
    if not is_turn(text):
        return Unreadable(line, f"this text has no Harmony markers or headers; {_WAY_OUT}")
    if (not _opens_turn(text) and _AFTER_LABEL.match(text)) or _BEFORE_CELL.search(text):
        return Unreadable(line, f"a turn is mixed with labels or other columns; {_WAY_OUT}")
    return from_text(line, text)


def _read_ids(lines: NumberedLines, stop_stripped: bool) -> Iterator[Found]:
    """A turn ends with its brackets or its stop token, or if it can have neither, with its line."""
    start, ids, is_open = 0, list[int](), False
    for number, line in lines:
        if not _IDS.fullmatch(line):
            yield Unreadable(number, f"expected only token ids, as on the first line; {_WAY_OUT}")
            return
        start, more = start if ids else number, list(map(int, re.findall(r"\d{1,18}", line)))
        ids += more
        is_closed = line.rstrip().endswith(("]", ")"))
        is_open = not is_closed and (is_open or line.lstrip().startswith(("[", "(")))
        is_whole_line = stop_stripped and len(more) > 1 and not is_open
        if ids and (is_closed or is_whole_line or ids[-1] in STOP_TOKENS):
            yield from_ids(start, ids)
            ids = []
    if ids:
        yield from_ids(start, ids)


def _read_events(lines: NumberedLines) -> Iterator[Found]:
    """Put each choice of a streamed response together again."""
    choices: dict[str, dict[str, Any]] = {}
    for number, text in lines:
        for line, chunk in json_values(event_data(text), number):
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


def _from_parts(line: int, parts: list[dict[str, Any]]) -> Iterator[Found]:
    ids = [part["token_ids"] for part in parts if isinstance(part.get("token_ids"), list)]
    texts = [part["text"] for part in parts if isinstance(part.get("text"), str)]
    whole = {"token_ids": list(chain(*ids)) or None, "text": "".join(texts) if texts else None}
    return from_json(line, parts[-1] | whole)
