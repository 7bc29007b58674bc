"""Text on its way in from a user's file, and on its way out to a terminal."""

import io
import json
import sys
from collections.abc import Iterator
from os import PathLike, fspath
from pathlib import PurePath

from harmony_guard.errors import CommandError

STDIN = "-"

_OTHER_FORMATS = ".csv .tsv .yaml .yml .toml .ini .rtf .md .htm .html .xml .pdf .py .docx .xlsx .gz"


def read_lines(path: str | PathLike[str]) -> Iterator[tuple[int, str]]:
    """Stream the numbered lines of a file, or of standard input for `-`.

    Raises:
        CommandError: it cannot be opened, or it is not text or JSON in UTF-8, 16 or 32.
    """
    name, number = display_name(path), 0
    if (suffix := PurePath(path).suffix.lower()) in _OTHER_FORMATS.split():
        raise CommandError(f"{name} is a {suffix} file; use JSON Lines or plain text")
    try:
        with io.BufferedReader(sys.stdin.buffer if path == STDIN else io.FileIO(path)) as stream:  # type: ignore[type-var]
            text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)))
            for number, line in enumerate(text, 1):
                # Files that were joined with `cat` have a byte order mark at the start of each.
                yield number, line.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        number += 1 + error.object[: error.start].decode(error.encoding, "ignore").count("\n")
        problem = f"not valid {error.encoding.upper()}; save it as UTF-8 text, uncompressed"
        raise CommandError(f"{name}, line {number}: {problem}") from None
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror or error}") from None


def display_name(path: str | PathLike[str]) -> str:
    """What a message calls the file."""
    return "standard input" if path == STDIN else printable(fspath(path))


def printable(text: str, *, keep: str = "") -> str:
    """Escape as `repr` does whatever could steer a terminal, but for the characters in `keep`."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)
