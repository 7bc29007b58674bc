"""Whether the Harmony library can write a tool's parameters without holding up a server.

It tokenises all that it writes in one call, which keeps the GIL. That is linear in the text and
quadratic in its longest word, and a default value is written as one word.
"""

import json
from typing import Any

from harmony_guard.prompting.schemas import as_list

LONGEST_STRING = 512
"""A longer one in a schema is kept from the library, and a placeholder goes in its stead."""

_MOST_BYTES = 1 << 17
_A_LINE, _AN_INDENT, _A_PLACEHOLDER = 16, 4, 40
_QUADRATIC_FROM = 500
"""The length at which a word costs twice what its bytes would."""


def is_costly(schema: Any) -> bool:
    pending, spent = [(schema, 0)], 0
    while pending and spent <= _MOST_BYTES:
        node, depth = pending.pop()
        if not isinstance(node, dict):
            continue
        members = node["properties"] if isinstance(node.get("properties"), dict) else {}
        listed = (*as_list(node.get("enum")), *as_list(node.get("examples")))
        shown = (*members, *listed, *map(node.get, ("type", "title", "description", "default")))
        spent += _A_LINE + _AN_INDENT * depth + sum(map(_bytes, filter(None, shown)))
        inner = (*members.values(), node.get("items"), *as_list(node.get("oneOf")))
        pending += ((each, depth + 1) for each in inner)
    return spent > _MOST_BYTES


def _bytes(value: Any) -> int:
    if isinstance(value, str) and len(value) > LONGEST_STRING:
        return _A_PLACEHOLDER
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
    return len(text) + sum(len(word) ** 2 for word in text.split(b" ", 100)) // _QUADRATIC_FROM
