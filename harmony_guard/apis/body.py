"""JSON on the wire. No number is rounded, and limits bound how long a parser holds the GIL."""

import json
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import simplejson

from harmony_guard.parsing.bodies import refuse_constant
from harmony_guard.protocol.errors import LimitError, SpecError

MAX_VALUES = 100_000
"""Real requests have under half a value for each token, so a full context takes about 60,000."""
MAX_DEPTH = 128

_ENCODER = simplejson.JSONEncoder(ensure_ascii=False, separators=(",", ":"), ignore_nan=True)
_CHUNK = 1 << 16
_STEPS = dict(zip(b"[{,}]", (1, 1, 0, -1, -1), strict=True))
_OTHER_BYTES = bytes(set(range(256)) - {*_STEPS, ord('"')})


def load(raw: bytes) -> dict[str, Any]:
    """Raises SpecError."""
    _check_limits(raw, "the body")
    try:
        body = json.loads(raw.decode("utf-8-sig"), parse_constant=refuse_constant)
    except ValueError as error:
        raise SpecError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict) or not isinstance(body.get("vllm_xargs") or {}, dict):
        raise SpecError("the body, and its vllm_xargs, must be a JSON object")
    return body


def dump(value: Any) -> bytes:
    """A lone surrogate goes out as the escape by which it came."""
    return _ENCODER.encode(value).encode(errors="backslashreplace")


def load_json(source: Any, what: str) -> Any:
    """For a field that may hold its JSON as text. Raises SpecError."""
    if not isinstance(source, str):
        return source
    _check_limits(source.encode(errors="replace"), what)
    try:
        return json.loads(source)
    except ValueError as error:
        raise SpecError(f"{what} is not valid JSON: {error}") from None


def _check_limits(raw: bytes, what: str) -> None:
    values = depth = 0
    for marks in _structure(raw):
        values += sum(map(marks.count, b"[{,"))
        if values > MAX_VALUES:
            raise LimitError(f"{what} has more than {MAX_VALUES:,} JSON values")
        depths = list(accumulate(map(_STEPS.__getitem__, marks), initial=depth))
        if max(depths) > MAX_DEPTH:
            raise LimitError(f"{what} is nested more than {MAX_DEPTH} deep")
        if (depth := depths[-1]) < 0:
            return  # The parser will say where.


def _structure(raw: bytes) -> Iterator[bytes]:
    """The brackets and commas outside strings, a chunk at a time."""
    is_in_string, backslash = False, b""
    for start in range(0, len(raw), _CHUNK):
        chunk = (backslash + raw[start : start + _CHUNK]).replace(b"\\\\", b"")
        backslash = b"\\" * chunk.endswith(b"\\")
        pieces = chunk.replace(b'\\"', b"").translate(None, _OTHER_BYTES).split(b'"')
        yield b"".join(pieces[is_in_string::2])
        is_in_string ^= len(pieces) % 2 == 0
