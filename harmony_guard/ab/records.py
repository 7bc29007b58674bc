"""The JSON values in a user's file, or in a capture folder."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

from harmony_guard.errors import CommandError
from harmony_guard.files import STDIN, display_name
from harmony_guard.serving.capture_format import files_in
from harmony_guard.streams import Unreadable, json_values

NumberedLines = Iterable[tuple[int, str]]


def files_at(path: str) -> list[str]:
    """The path itself, or the capture files if it is a folder. Raises CommandError."""
    if path in (STDIN, "") or not Path(path).is_dir():
        return [path]
    found = []
    for file in files_in(Path(path)):
        with suppress(FileNotFoundError):  # A running server has just deleted it.
            found += [str(file)] if file.stat().st_size else []
    if not found:
        raise CommandError(f"{display_name(path)} is a folder with no capture files")
    return found


def json_records(lines: NumberedLines) -> Iterator[tuple[int, Any]]:
    """Each value with its line, or an `Unreadable`.

    If the first line is whole JSON, or the last a whole object, each line is read alone, so that a
    broken one hides no other. Any other text is a series of documents.
    """
    rest = dropwhile(lambda line: not line[1].strip(), lines)
    if not (first := next(rest, None)):
        return
    held = [first] if _is_whole(first[1]) else [first, *rest]
    text = "".join(line for _, line in held)
    last = text.rstrip().rpartition("\n")[2]
    if not (_is_whole(first[1]) or (last.startswith("{") and _is_whole(last))):
        yield from json_values(text, first[0])
        return
    for number, line in chain(held, rest):
        values = list(json_values(line, number))
        # What is left of a record that lost its start may begin with whole values.
        yield from [each for each in values if isinstance(each[1], Unreadable)] or values


def _is_whole(line: str) -> bool:
    return not any(isinstance(value, Unreadable) for _, value in json_values(line))
