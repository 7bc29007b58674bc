"""Finding the turns in a file of saved output, whatever its layout.

The first lines that are not blank tell the layout: JSON, server-sent events, bare token ids, or
else Harmony text.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from typing import Any

from harmony_guard.ab.records import NumberedLines, json_records
from harmony_guard.cli.saved_turn import FIELDS, Found, from_ids, from_json, from_text, is_turn
from harmony_guard.files import is_table, other_format, read_lines
from harmony_guard.parsing.tokens import spell
from harmony_guard.protocol.vocabulary import STOP_TOKENS
from harmony_guard.streams import Unreadable, event_data, json_values

_HEAD_LINES = 8
_MAX_HEADER = 600

_IDS = re.compile(r"[\d\s,;()\[\]]*")
_DIVIDER = re.compile(
    r"[-=*_~#\s]{3,}|[-=]{3}[^<]*[-=]{3}"  # ---, or === Turn 2 ===
    r"|[#/*\[ ]*(?i:turn|sample|output|response|completion|generation) ?#?\d+[:*\]]*"  # # turn 2
)
_STOPPED = re.compile(r"<\|(?:return|call|endoftext)\|>\s*$")
_OPENS_TURN = re.compile(r"\s*(?:(?:<\|endoftext\|>)*<\|(?:channel|start)\|>|to=)")
_NEXT_MESSAGE = re.compile(r"<\|start\|>|<\|end\|>(?=<\|channel)")
_LAST_HEADER = re.compile(r"[^<]*(?:<\|channel\|>)?(?:final\W|[^<]*to=.*<\|message\|>)", re.S)
_OPENS_STRIPPED = re.compile(
    r"(?:assistant)?(?:(?:analysis|final|commentary)[\w {]| to=)|(?:system|developer|user)[A-Z#]"
)
_STRIPPED_PROMPT = "systemYou are "
_ENDS_STRIPPED = re.compile(r"^final|(?:^|assistant)(?:final|(?:analysis|commentary)? to=)")

_DATA = re.compile(rf'"(?:{"|".join(FIELDS)})":|\b20000\d\b')  # a field that we read, or an id
_AFTER_LABEL = re.compile(r"""(?:(?!<\|).)*?[,;|:="'\t\n] *<\|(?:start|channel)\|>""", re.DOTALL)
_STRIPPED_AFTER_LABEL = re.compile(r"""[^<]{0,200}?[,;|:=\t\n] *["']?analysis[A-Z]""")
_BEFORE_CELL = re.compile(r"""<\|(?:return|call)\|>["']?[,;\t]""")
_WAY_OUT = 'save each turn as a line of JSON, such as {"completion": "..."}'


def read_saved(path: str, stop_stripped: bool = False) -> Iterator[Found]:
    """Stream what a file holds. Raises `UnreadableFileError` if it is not text."""
    rest = dropwhile(lambda line: _is_filler(line[1]), enumerate(read_lines(path), 1))
    if not (head := list(islice(rest, _HEAD_LINES))):
        return
    lines, texts = chain(head, rest), [text.strip() for _, text in head if text.strip()]
    first, start = texts[0], "".join(text for _, text in head)
    if _is_json(texts) and not (first.startswith('"') and is_table(start)):
        yield from (found for record in json_records(lines) for found in from_json(*record))
    elif first.startswith(("data:", "event:", ": ")):
        yield from _read_events(lines)
    elif _IDS.fullmatch(first):
        yield from _read_ids(lines, stop_stripped)
    elif not _opens_turn(first) and (kind := other_format(path, start)):
        yield Unreadable(head[0][0], f"the file is {kind}; {_WAY_OUT}")
    else:
        yield from _read_text(lines, stop_stripped)


def _is_filler(line: str) -> bool:
    return not (text := line.strip()) or bool(_DIVIDER.fullmatch(text))


def _opens_turn(line: str) -> bool:
    if _OPENS_TURN.match(line) or line.startswith(_STRIPPED_PROMPT):
        return True
    return bool(_OPENS_STRIPPED.match(line)) and is_turn(line)


def _is_json(texts: list[str]) -> bool:
    first = texts[0]
    if first.startswith(("{", "[", '"')) and not first.startswith("{\\rtf"):
        is_numpy = _IDS.fullmatch(first) and re.search(r"\d\s+\d", first)  # with no commas
        if not is_numpy and not first.endswith("|>"):
            return True
    # The first record may have lost either end.
    is_whole_turn = _opens_turn(first) and not first.endswith(("}", '"'))
    return not is_whole_turn and len(texts) > 1 and _is_record(texts[1])


def _is_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict | list | str) and bool(
            _DATA.search(line) or "<|" in line
        )
    except (ValueError, RecursionError):
        return False


class _Boundaries:
    """Follows Harmony text line by line, to tell where a turn that has no stop token ends."""

    def __init__(self) -> None:
        self._message = ""
        self._closed = False

    def add(self, line: str) -> None:
        *earlier, last = _NEXT_MESSAGE.split(line)
        self._message = (last if earlier else self._message + last)[:_MAX_HEADER]
        self._closed = self._closed if _is_filler(line) else line.rstrip().endswith("|>")

    def ends_before(self, line: str) -> bool:
        """After an answer or a call, or if the line starts reasoning inside reasoning."""
        if not _OPENS_TURN.match(line) or (self._closed and "<|start|>" in line[:12]):
            return False
        if line.lstrip().startswith("to=") and "<|channel|>" not in line:
            return False
        restarts = all("<|channel|>analysis<|message|>" in t[:40] for t in (self._message, line))
        return bool(_LAST_HEADER.match(self._message)) or (restarts and not self._closed)


def _read_text(lines: NumberedLines, stop_stripped: bool) -> Iterator[Found]:
    """One turn, or several if one ends with a line and the next line opens a message."""
    turn, boundaries = list[tuple[int, str]](), _Boundaries()
    stop = 0  # How many lines the turn has up to its stop token, if that ends a line.
    marked = answered = False
    for number, line in lines:
        if (
            (stop and _OPENS_TURN.match(line))
            or (stop_stripped and boundaries.ends_before(line))
            or (answered and not marked and _opens_turn(line))
        ):
            yield _from_lines(turn[: stop or None])
            if stop and (labels := [at for at, text in turn[stop:] if not _is_filler(text)]):
                yield Unreadable(labels[0], f"this text stands between two turns; {_WAY_OUT}")
            turn, boundaries, stop, marked, answered = [], _Boundaries(), 0, False, False
        turn.append((number, line))
        boundaries.add(line)
        stop = len(turn) if _STOPPED.search(line) else 0 if "<|" in line else stop
        marked = marked or "<|" in _STOPPED.sub("", line)
        answered = answered or bool(_ENDS_STRIPPED.search(line))
    yield _from_lines(turn)


def _from_lines(lines: list[tuple[int, str]]) -> Found:
    # Final blank lines and dividers, and whitespace outside the markers, came with saving it.
    while len(lines) > 1 and _is_filler(lines[-1][1]):
        lines.pop()
    line, text = lines[0][0], "".join(text for _, text in lines).removesuffix("\n")
    text = text.lstrip() if text.lstrip().startswith("<|") else text
    text = text.rstrip() if text.rstrip().endswith("|>") else text
    if not _opens_turn(text) and not text.endswith("|>") and _DATA.search(text):
        return Unreadable(line, "JSON or token ids are mixed with other text; remove that text")
    if not is_turn(text):
        return Unreadable(line, "this text has no Harmony markers or headers; is it raw output?")
    has_label = not _opens_turn(text) and _STRIPPED_AFTER_LABEL.match(text)
    if has_label or _AFTER_LABEL.match(text) or _BEFORE_CELL.search(text):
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
