"""Text on its way in from a user's file, and on its way out to a terminal."""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from os import PathLike, fspath
from pathlib import PurePath

import chardet

STDIN = "-"

_UNICODE = ["utf-8", *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be"))]
_ARCHIVES = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"(\xb5/\xfd": "zstd", b"\xfd7zXZ": "xz"}

# What a format is called: its suffixes, and how such a file starts.
_FORMATS = {
    "RTF": (".rtf", r"\{\\rtf"),
    "a PDF": (".pdf", "%PDF-"),
    "HTML or XML": (".html .htm .xml", r"(?i:<\?xml|<!doctype|<html)"),
    "YAML": (".yaml .yml", r"%YAML|---\n|\w+:\n\s*- |- \w+:.*\n(?:  |- )\w+:"),
    "a table": (
        ".csv .tsv .tab .psv",
        r"""sep=.\n|(?:"?\w*"?[,;\t|])+"?\w+"?\n(?s:.*)[,;\t|]|\|.*\|\n\| ?:?-"""
        r"""|"?(?i:prompt|text|completion|output|response)"?\n""",
    ),
    "a marked-up document": (".md .markdown .rst .tex .org .adoc .doc .eml", r"\\documentclass"),
    "a settings file": (".toml .ini .cfg .conf .properties", r"\[+\w+\]+\n\w+ ?="),
    "source code": (".py .js .ts .sh .sql .http", "#!/"),
}

# A decoder works in blocks, so its own error cannot name the line. It leaves this mark instead,
# a lone surrogate, which no valid file decodes to.
_UNDECODABLE = "\udc80"
codecs.register_error(__name__, lambda error: (_UNDECODABLE, error.end))


class UnreadableFileError(ValueError):
    """A file cannot be read. The message names the file and the cause."""


def read_lines(path: str | PathLike[str]) -> Iterator[str]:
    """Stream the lines of a file, or of standard input for `-`. Line ends come as `\\n`.

    Raises:
        UnreadableFileError: it cannot be opened, or it is not UTF-8, UTF-16 or UTF-32.
    """
    name = display_name(path)
    try:
        with io.BufferedReader(sys.stdin.buffer if path == STDIN else io.FileIO(path)) as stream:  # type: ignore[type-var]
            head = stream.peek()
            for magic, archive in _ARCHIVES.items():
                if head.startswith(magic):
                    raise UnreadableFileError(f"{name} is a {archive} archive; unpack it first")
            found = chardet.detect(head, include_encodings=_UNICODE, no_match_encoding="utf-8")
            encoding = found["encoding"] or "utf-8"
            for number, line in enumerate(io.TextIOWrapper(stream, encoding, __name__), 1):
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


def other_format(path: str | PathLike[str], head: str) -> str | None:
    """What kind of file this is, by its name or its start, if it would be misread as plain text."""
    suffix, head = PurePath(path).suffix.lower(), head.lstrip()[:1000]
    by_name = (kind for kind, (suffixes, _) in _FORMATS.items() if suffix in suffixes.split())
    by_start = (kind for kind, (_, start) in _FORMATS.items() if re.match(start, head))
    return next(by_name, None) or next(by_start, None)


def display_name(path: str | PathLike[str]) -> str:
    """What a message calls the file."""
    return "standard input" if path == STDIN else printable(fspath(path))


def printable(text: str, *, keep: str = "") -> str:
    """Escape as `repr` does whatever could steer a terminal, but for the characters in `keep`."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)
