"""The JSON values in a user's file, or in a capture folder."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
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

    In JSON Lines each line is read alone, so that a broken one hides no other.
    """
    rest = dropwhile(lambda line: not line[1].strip(), lines)
    held = list(islice(rest, 1))
    if held and not _is_whole(held[0][1]):
        held += rest
        text, start = "".join(line for _, line in held), held[0][0]
        values = _values(text, start)
        match values:
            case [(_, [dict(first), *_])] if "role" not in first:  # Each record has its own line.
                values = _values(text.rpartition("]")[0].replace("[", " ", 1), start)
        is_broken = any(isinstance(value, Unreadable) for _, value in values)
        if not (is_broken and any(line[:1] in '{["' and _is_whole(line) for _, line in held)):
            yield from values
            return
    for number, line in chain(held, rest):
        yield from _values(line, number)


def _values(text: str, start: int) -> list[tuple[int, Any]]:
    """Whole values on a broken line may be what is left of a record that has lost its start."""
    values = list(json_values(text, start))
    lost = {line for line, value in values[-1:] if isinstance(value, Unreadable)}
    return [each for each in values[:-1] if each[0] not in lost] + values[-1:]


def _is_whole(line: str) -> bool:
    return not any(isinstance(value, Unreadable) for _, value in json_values(line))
