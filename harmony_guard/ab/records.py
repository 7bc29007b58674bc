"""The JSON values in a user's file, read so that a broken record hides no other."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from harmony_guard.files import STDIN, UnreadableFileError, display_name
from harmony_guard.serving.captured import files_in
from harmony_guard.streams import Unreadable, json_values

NumberedLines = Iterable[tuple[int, str]]

_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_IN_ARRAY, _IN_SERIES = r"[\s,\[\]]*", r"[\s,]*"


def files_at(path: str) -> list[str]:
    """The path itself, or the capture files if it is a folder. Raises UnreadableFileError."""
    if path in (STDIN, "") or not Path(path).is_dir():
        return [path]
    if not (found := [str(file) for file in files_in(Path(path)) if _has_content(file)]):
        raise UnreadableFileError(f"{display_name(path)} is a folder with no capture files")
    return found


def _has_content(file: Path) -> bool:
    try:
        return file.stat().st_size > 0
    except FileNotFoundError:  # A running server has just deleted it.
        return False


def json_records(lines: NumberedLines) -> Iterator[tuple[int, Any]]:
    """Each value with its line, or an `Unreadable`: of JSON Lines, documents, or an array."""
    filled = (line for line in lines if line[1].strip())
    if not (head := list(islice(filled, 2))):
        return
    is_open = isinstance(next(json_values(head[0][1]), (0, None))[1], Unreadable)
    in_array = is_open and bool(_ARRAY_OF_OBJECTS.match("".join(text for _, text in head)))
    blocks = _blocks(chain(head, filled), skip_bracket=in_array)
    between = _IN_ARRAY if in_array else _IN_SERIES
    first = list(islice(blocks, 1 + in_array))
    if _is_broken(_values(first, between)):  # Or it is one document, with no indentation.
        first += blocks
        if not _is_broken(_values(first, between)):
            first = [list(chain(*first))]
    for block in chain(first, blocks):
        values = _values([block], between)
        # What is left of a record that lost its start may look like whole values.
        lost = values[-1][0] if _is_broken(values) and not in_array else None
        yield from (v for v in values if v[0] != lost or isinstance(v[1], Unreadable))
    line, text = block[-1]
    if in_array and not _is_broken(values) and not text.rstrip().endswith("]"):
        yield line, Unreadable(line, "the array is not closed after this line; is the file cut?")


def _blocks(lines: NumberedLines, skip_bracket: bool) -> Iterator[list[tuple[int, str]]]:
    """A record starts at each line that is indented no more than the first record."""
    block: list[tuple[int, str]] = []
    margin = None
    for number, text in lines:
        body = text.lstrip()
        indent = len(text) - len(body)
        if margin is None and not (skip_bracket and body.rstrip() == "["):
            margin = indent
        if block and margin is not None and indent <= margin and body[0] not in "}]":
            yield block
            block = []
        block.append((number, text))
    yield block


def _values(blocks: list[list[tuple[int, str]]], between: str) -> list[tuple[int, Any]]:
    parts, start = [], blocks[0][0][0]
    following = start
    for number, text in chain(*blocks):
        parts += ["\n" * (number - following), text]
        following = number + 1
    return list(json_values("".join(parts), start, between))


def _is_broken(values: list[tuple[int, Any]]) -> bool:
    return bool(values) and isinstance(values[-1][1], Unreadable)
