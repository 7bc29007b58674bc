"""The turns in a saved file. How it starts tells its layout: JSON, events, ids or Harmony text."""

import re
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from typing import Any

from harmony_guard.ab.records import NumberedLines, json_records
from harmony_guard.cli.saved_turn import Found, from_ids, from_json, from_text, is_turn
from harmony_guard.files import read_lines
from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.vocabulary import STOP_TOKENS
from harmony_guard.streams import Unreadable, event_data, json_values

_MAX_HEADER = 600

_IDS = re.compile(r"[\d\s,;()\[\]]*")
_JSON = re.compile(r'\s*(?!\[[\[\d\s]*\d\s+\d|.*\|>\s*$)(?:[{\[]|"(?:[^"\\]|\\.)*+"\s*$)')
"""Not numpy's print of ids, which has no commas, text that ends in a marker, or quoted cells."""
_BLANK = re.compile(r"\s*|[-=*_~#\s]{3,}|[-=]{3}[^<]*[-=]{3}\s*")
"""A line with nothing on it, or only a rule."""
_OPENS = re.compile(r"\s*(?:(?:<\|endoftext\|>)*<\|(?:channel|start)\|>|to=.*<\|channel\|>)")
_STOPPED = re.compile(r"<\|(?:return|call|endoftext)\|>\s*$")
_NEXT_MESSAGE = re.compile(r"<\|start\|>|<\|end\|>(?=<\|channel)")
_LAST_HEADER = re.compile(r"[^<]*(?:<\|channel\|>)?(?:final\W|[^<]*to=.*<\|message\|>)", re.S)
_OPENS_STRIPPED = re.compile(
    r"(?:assistant)?(?:(?:analysis|final|commentary)[\w {]| to=)|(?:system|developer|user)[A-Z#]"
)
_ENDS_STRIPPED = re.compile(r"^final|(?:^|assistant)(?:final|(?:analysis|commentary)? to=)")
_AFTER_LABEL = re.compile(
    r"""(?:(?!<\|).)*?(?:[,;|:="'\t\n]|^ *- ) *(?:<\|(?:start|channel)\|>|analysis[A-Z])""",
    re.DOTALL | re.MULTILINE,
)
_BEFORE_CELL = re.compile(r"""<\|(?:return|call)\|>(?:["']?[,;\t]|"\})""")
_WAY_OUT = 'save each turn as a line of JSON, such as {"completion": "..."}'


def read_saved(path: str, stop_stripped: bool = False) -> Iterator[Found]:
    """Stream what a file holds. Raises `CommandError` if it is not text."""
    rest = dropwhile(lambda line: _BLANK.fullmatch(line[1]), read_lines(path))
    if not (head := list(islice(rest, 2))):
        return
    lines, first = chain(head, rest), head[0][1]
    # A first line with no turn in it may be a comment, which is then named as bad JSON.
    starts = (first, first if is_turn(first) else head[-1][1])
    if path.endswith(".jsonl") or any(map(_JSON.match, starts)):
        yield from (found for record in json_records(lines) for found in from_json(*record))
    elif first.startswith(("data:", "event:", ": ")):
        yield from _read_events(lines)
    else:
        yield from (_read_ids if _IDS.fullmatch(first) else _read_text)(lines, stop_stripped)


def _opens_turn(line: str) -> bool:
    if _OPENS.match(line) or line.startswith("systemYou are "):
        return True
    return bool(_OPENS_STRIPPED.match(line)) and is_turn(line)


class _Boundaries:
    """Follows Harmony text line by line, to tell where a turn that has no stop token ends."""

    def __init__(self) -> None:
        self._message, self._closed = "", False

    def add(self, line: str) -> None:
        *earlier, last = _NEXT_MESSAGE.split(line)
        self._message = (last if earlier else self._message + last)[:_MAX_HEADER]
        self._closed = self._closed if _BLANK.fullmatch(line) else line.rstrip().endswith("|>")

    def ends_before(self, line: str) -> bool:
        """After an answer or a call, or if the line starts reasoning inside reasoning."""
        if not _OPENS.match(line) or (self._closed and "<|start|>" in line[:12]):
            return False
        restarts = all("<|channel|>analysis<|message|>" in t[:40] for t in (self._message, line))
        return bool(_LAST_HEADER.match(self._message)) or (restarts and not self._closed)


def _read_text(lines: NumberedLines, stop_stripped: bool) -> Iterator[Found]:
    """A line that opens as a turn does starts one, if the turn before it has ended."""
    turn, boundaries = list[tuple[int, str]](), _Boundaries()
    stop = 0  # How many lines the turn has up to its stop token, if that ends a line.
    marked = answered = False
    for number, line in lines:
        if (
            (stop and _OPENS.match(line))
            or (stop_stripped and boundaries.ends_before(line))
            or (answered and not marked and _opens_turn(line))
        ):
            yield _from_lines(turn[: stop or None])
            if stop and (labels := [at for at, text in turn[stop:] if not _BLANK.fullmatch(text)]):
                yield Unreadable(labels[0], f"this text stands between two turns; {_WAY_OUT}")
            turn, boundaries, stop, marked, answered = [], _Boundaries(), 0, False, False
        turn.append((number, line))
        boundaries.add(line)
        stop = len(turn) if _STOPPED.search(line) else 0 if "<|" in line else stop
        marked = marked or "<|" in _STOPPED.sub("", line)
        answered = answered or bool(_ENDS_STRIPPED.search(line))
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
    """A turn runs over lines until one ends in a stop token or a bracket."""
    start, ids, boundaries = 0, list[int](), _Boundaries()
    for number, line in lines:
        if not _IDS.fullmatch(line):
            yield Unreadable(number, "expected only token ids, as on the first line")
            return
        more = list(map(int, re.findall(r"\d{1,18}", line)))
        if stop_stripped:
            if ids and boundaries.ends_before(spell(more)):
                yield from_ids(start, ids)
                ids = []
            boundaries = boundaries if ids else _Boundaries()
            boundaries.add(spell(more))
        start = start if ids else number
        ids += more
        if ids and (ids[-1] in STOP_TOKENS or line.rstrip().endswith(("]", ")"))):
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
