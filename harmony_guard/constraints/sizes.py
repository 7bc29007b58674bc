"""The limits on a constraint's length and depth, checked on its text alone."""

import re

import numpy as np

from harmony_guard.constraints.limits import MAX_DEPTH, MAX_GRAMMAR_BYTES, MAX_SOURCE_BYTES
from harmony_guard.protocol.constraint import Constraint, ConstraintKind

_MAX_PARENS = 1000
_AS_GROUPS = str.maketrans("{[]}", "(())")

# Text whose brackets do not nest. None of these can fail once begun, so a scan is linear.
_CLASS = r"\[\^?\]?(?:[^\]\\]|\\.)*+\]?"
_INERT = {
    ConstraintKind.REGEX: re.compile(rf"\\.|{_CLASS}|\(\?#[^)]*+\)?", re.DOTALL),
    ConstraintKind.GRAMMAR: re.compile(
        rf'"(?:[^"\\]|\\.)*+"?|{_CLASS}|(?:#|//)[^\n]*|/(?:[^/\\]|\\.)*+/?', re.DOTALL
    ),
}


def excess(constraint: Constraint) -> str | None:
    """The limit that `constraint` is past, if there is one."""
    kind, source = constraint
    limit = MAX_GRAMMAR_BYTES if kind in _INERT else MAX_SOURCE_BYTES
    unit = "characters" if kind is ConstraintKind.REGEX else "bytes"
    if len(source) > limit or (unit == "bytes" and len(source.encode(errors="replace")) > limit):
        return f"it is larger than the limit of {limit} {unit}"
    if kind in _INERT:
        if source.count("(") > _MAX_PARENS and _nesting(_INERT[kind].sub("", source)) > _MAX_PARENS:
            return f"its parentheses are nested past the depth limit of {_MAX_PARENS}"
    elif _is_too_deep(source):
        return f"the schema is nested past the depth limit of {MAX_DEPTH}"
    return None


def _is_too_deep(source: str) -> bool:
    # Each level of a schema is two containers deep: itself, and `properties` or `anyOf`.
    most = 2 * MAX_DEPTH + 2
    if source.count("{") + source.count("[") <= most:
        return False
    outside = "0".join(source.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    return _nesting(outside.translate(_AS_GROUPS).replace("()", "")) > most


def _nesting(text: str) -> int:
    data = np.frombuffer(text.encode(errors="replace"), np.uint8)
    steps = (data == ord("(")).astype(np.int8) - (data == ord(")"))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))
