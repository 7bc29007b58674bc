"""Text on its way in from a user's file, and on its way out to a terminal."""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from os import PathLike, fspath
from typing import Any, BinaryIO

STDIN = "-"

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, which is a prefix of it
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_ARCHIVES = {
    b"\x1f\x8b": "gzip",
    b"PK\x03\x04": "zip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
}

# A decoder works in blocks, so its own error cannot name the line. It leaves this mark instead,
# a lone surrogate, which no valid file decodes to.
_UNDECODABLE = "\udc80"
codecs.register_error(__name__, lambda error: (_UNDECODABLE, error.end))

_UNPRINTABLE = re.compile(r"[^\x20-\x7e]")


class UnreadableFileError(ValueError):
    """A file cannot be read. The message names the file and the cause."""


def read_lines(path: str | PathLike[str]) -> Iterator[str]:
    """Stream the lines of a file, or of standard input for `-`. Line ends come as `\\n`.

    The file may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

    Raises:
        UnreadableFileError: it cannot be opened, or it is not text in one of those encodings.
    """
    name = display_name(path)
    try:
        with nullcontext(sys.stdin.buffer) if path == STDIN else open(path, "rb") as stream:
            head = stream.read(1024)
            for magic, archive in _ARCHIVES.items():
                if head.startswith(magic):
                    raise UnreadableFileError(f"{name} is a {archive} archive; unpack it first")
            encoding = _guess_encoding(head)
            lines = io.TextIOWrapper(io.BufferedReader(_Rewound(head, stream)), encoding, __name__)
            for number, line in enumerate(lines, 1):
                if _UNDECODABLE in line:
                    raise UnreadableFileError(
                        f"{name}, line {number}: not valid {encoding.upper()}; "
                        "save the file as UTF-8 text"
                    )
                # Files that were joined with `cat` have a mark at the start of each part.
                yield line.removeprefix("\ufeff")
    except OSError as error:
        raise UnreadableFileError(f"cannot read {name}: {error.strerror or error}") from None


def read_text(path: str | PathLike[str]) -> str:
    """The whole of what `read_lines` streams."""
    return "".join(read_lines(path))


def display_name(path: str | PathLike[str]) -> str:
    """What a message calls the file."""
    return "standard input" if path == STDIN else printable(fspath(path))


def printable(text: str, *, keep: str = "") -> str:
    """Make text safe for a terminal, by writing as an escape whatever would not show as itself.

    That covers control characters, and so every escape sequence, bidi overrides, invisible
    characters and lone surrogates. Characters in `keep`, such as a newline, are left alone.
    """

    def show(match: re.Match[str]) -> str:
        character = match[0]
        return character if character.isprintable() or character in keep else ascii(character)[1:-1]

    return _UNPRINTABLE.sub(show, text)


def _guess_encoding(head: bytes) -> str:
    for bom, encoding in _BOMS.items():
        if head.startswith(bom):
            return encoding
    # Without a mark, the zero bytes of ASCII characters give a wide encoding away.
    if len(head) >= 4 and not any(head[3::4]) and max(head[2::4]) <= 0x10:
        return "utf-32-le"
    if len(head) >= 4 and not any(head[0::4]) and max(head[1::4]) <= 0x10:
        return "utf-32-be"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 16:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: BinaryIO) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        data = self._head.read(len(view)) or self._rest.read(len(view))
        view[: len(data)] = data
        return len(data)
