"""Text on its way in from a user's file, and on its way out to a terminal."""

import codecs
import csv
import io
import re
import sys
from collections.abc import Iterator
from itertools import dropwhile, islice
from os import PathLike, fspath
from pathlib import PurePath

import chardet

STDIN = "-"

_UNICODE = ["utf-8", *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be"))]
_ARCHIVES = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"(\xb5/\xfd": "zstd", b"\xfd7zXZ": "xz"}

_TABLE = "a table"
_HEAD = 1 << 16
_COLUMN_NAME = re.compile(r"(?![\d ])[\w .:#%/-]{0,40}(?:\([^()]*\))?(?<!\w{4}\.)")
_USUAL_COLUMN = re.compile(
    r"(?:(?:user|system|model|raw|prompt|expected)[ _])?"
    r"(?:id|prompt|question|text|input|completion|output|response|answer)s?",
    re.IGNORECASE,
)
_ROWS = 20
_SPLIT_TEXT = re.compile(r"\n |\d\n\d{3}\b|[(\[{][^)\]}]*\n|[.?!:]\Z|\\|<[|\n]")
"""Cells, a line each, that were one text: a sentence, a number, brackets, escapes or markers."""

# What a format is called: its suffixes, and how such a file starts.
_FORMATS = {
    "RTF": (".rtf", r"\{\\rtf"),
    "a PDF": (".pdf", "%PDF-"),
    "HTML or XML": (".html .htm .xml", r"(?i:<\?xml|<!doctype|<html)"),
    "YAML": (".yaml .yml", r"%YAML|(?:#.*\n+)*+(?:---\n|\w+:\n\s*- |- \w+:.*\n(?:  |- )\w+:)"),
    _TABLE: (".csv .tsv .tab .psv", r"sep=.\n|\|.*\|\n\| ?:?-"),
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
    suffix, head = PurePath(path).suffix.lower(), head[:_HEAD].lstrip()
    by_name = (kind for kind, (suffixes, _) in _FORMATS.items() if suffix in suffixes.split())
    by_start = (kind for kind, (_, start) in _FORMATS.items() if re.match(start, head))
    return next(by_name, None) or next(by_start, _TABLE if is_table(head) else None)


def is_table(head: str) -> bool:
    """Whether text starts as CSV does: with column names, numbered rows, or rows of one width."""
    for delimiter in ",;\t|":
        reader = csv.reader(head[:_HEAD].split("\n"), delimiter=delimiter)
        if len(rows := list(islice(filter(None, reader), _ROWS))) < 2:
            continue
        if _has_columns(rows):
            return True
        names = rows[0]
        is_wide = len(names) > 1 and len(rows[1]) > 1
        is_usual = any(_USUAL_COLUMN.fullmatch(name.strip()) for name in names)
        if is_usual and (is_wide or len(names) == 1):
            # Prose has a space after its commas: "Question, what is it?"
            names = [name.strip() for name in names if name.startswith(" ")]
        elif not is_wide:
            continue
        is_numbered = all(len(row) > 1 and row[0].isdigit() for row in rows[:4])
        if is_numbered or all(map(_COLUMN_NAME.fullmatch, names)):
            return True
    return False


def _has_columns(rows: list[list[str]]) -> bool:
    """Whether all rows below any title have the same cells, whatever the columns are called."""
    body = list(dropwhile(lambda row: len(row) == 1, rows))
    titles = len(rows) - len(body)
    if len(body) < 2 + titles or len({len(row) for row in body}) > 1:
        return False
    return not _SPLIT_TEXT.search("\n".join(body[0]))


def display_name(path: str | PathLike[str]) -> str:
    """What a message calls the file."""
    return "standard input" if path == STDIN else printable(fspath(path))


def printable(text: str, *, keep: str = "") -> str:
    """Escape as `repr` does whatever could steer a terminal, but for the characters in `keep`."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)
