"""The Harmony format, written once.

A turn is up to `MAX_ASIDES` reasoning or preamble messages (`Kind.ASIDE`), and then an answer,
calls, or both. Every message is

    OPENING  header  <|message|>  body  closer

and the prompt supplies the first opening. A header is a row of slots, and a slot is a
choice between strings, in which a marker is its one-character `Marker.symbol`. The grammar,
the guard and the parser's idea of a valid header are all read from the tables below.
"""

import re
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from harmony_guard.protocol.vocabulary import Marker, encode_text

MAX_ASIDES = 16
ROLE = "assistant"
FUNCTIONS = "functions"
"""The namespace of function tools."""
FUNCTION_PREFIX = FUNCTIONS + "."
PYTHON = "python"
"""The one built-in that is a name, not a namespace, and whose body is text, not JSON."""


class Channel(StrEnum):
    ANALYSIS = "analysis"
    COMMENTARY = "commentary"
    FINAL = "final"


class Kind(Enum):
    ASIDE = auto()
    ANSWER = auto()
    CALL = auto()


class Slot(NamedTuple):
    """A place in a header that takes one of several strings."""

    name: str
    options: tuple[str, ...]


class Form(NamedTuple):
    """One way to write a header. A plain string is a slot with no choice."""

    kind: Kind
    slots: tuple[str | Slot, ...]


_CHANNEL, _CONSTRAIN = Marker.CHANNEL.symbol, Marker.CONSTRAIN.symbol

OPENING = Marker.START.symbol + ROLE
TO = " to="
CONTENT_TYPES = ("json", "JSON", "code")

SIDE_CHANNEL = Slot("channel", (Channel.ANALYSIS.value, Channel.COMMENTARY.value))
RECIPIENT = Slot("recipient", ())
"""Its options are the recipients of a `TurnSpec`."""
CALL_TYPE = Slot(
    "call_type",
    ("", *(lead + name for lead in (" ", _CONSTRAIN, " " + _CONSTRAIN) for name in CONTENT_TYPES)),
)
ANSWER_TYPE = Slot("answer_type", ("", f" {_CONSTRAIN}json", f" {_CONSTRAIN}JSON"))

FORMS = (
    Form(Kind.ASIDE, (_CHANNEL, SIDE_CHANNEL)),
    Form(Kind.ANSWER, (_CHANNEL, Channel.FINAL.value, ANSWER_TYPE)),
    Form(Kind.CALL, (_CHANNEL, SIDE_CHANNEL, TO, RECIPIENT, CALL_TYPE)),
    Form(Kind.CALL, (TO, RECIPIENT, _CHANNEL, SIDE_CHANNEL, CALL_TYPE)),
)
CLOSERS = {Kind.ASIDE: Marker.END, Kind.ANSWER: Marker.RETURN, Kind.CALL: Marker.CALL}

_LEADS = [noise + TO for noise in (*ANSWER_TYPE.options, f" {_CONSTRAIN}{Channel.COMMENTARY}")]
_UNFINISHED = sorted(
    start
    for start in {lead[: end + 1] for lead in _LEADS for end in range(len(lead))}
    if not any(option.startswith(start) for option in ANSWER_TYPE.options)
)
CALLS_ON_FINAL = tuple(
    Form(Kind.CALL, (_CHANNEL, Channel.FINAL + lead, RECIPIENT, CALL_TYPE)) for lead in _LEADS
)
"""Malformed, but gpt-oss writes them, and a mask would make the arguments the answer."""
SLIPS = (*CALLS_ON_FINAL, *(Form(Kind.ANSWER, (_CHANNEL, Channel.FINAL + s)) for s in _UNFINISHED))
"""Such a header may also end before its recipient, so that no mask makes a call up."""

MEMBER_CHARACTERS = "[A-Za-z0-9_.-]"
"""What may follow `namespace.`, one or more times. Valid in a regex and in EBNF."""

NAME_CHARACTERS = "[!-;=-{}~\u00a1-\u167f\u1681-\u1fff\u2070-\u2fff\u3001-\ud7a3]"
"""What a recipient that was not offered may hold: nearly all but white space, `<` and `|`.

A narrow set would cut a name short, and what is left might be that of an offered tool.
"""

MAX_NAME_LENGTH = 256


class Header(NamedTuple):
    """What a well-formed header says."""

    kind: Kind
    channel: Channel
    recipient: str | None = None
    content_type: str | None = None


def allowed_forms(may_answer: bool, may_call: bool, slips: bool) -> list[Form]:
    allowed = {Kind.ASIDE: True, Kind.ANSWER: may_answer, Kind.CALL: may_call}
    return [form for form in FORMS + SLIPS * slips if allowed[form.kind]]


def read_header(text: str, slips: bool = False) -> Header | None:
    """Read what stands between an opening and `<|message|>`. None if it fits no form.

    Any recipient passes: whether it was offered is for a `TurnSpec` to say.
    """
    for kind, pattern in _SLIP_PATTERNS if slips else _PATTERNS:
        if match := pattern.fullmatch(text):
            found = match.groupdict()
            written_type = found.get(CALL_TYPE.name) or found.get(ANSWER_TYPE.name) or ""
            return Header(
                kind,
                Channel(found.get(SIDE_CHANNEL.name, Channel.FINAL)),
                found.get(RECIPIENT.name),
                written_type.lstrip(" " + _CONSTRAIN) or None,
            )
    return None


def write_header(
    channel: Channel,
    recipient: str | None = None,
    content_type: str | None = None,
    *,
    in_prompt: bool = False,
) -> list[int]:
    """From `<|start|>` to `<|message|>`: as gpt-oss writes it, or as it expects it in a prompt."""
    side, address = _CHANNEL + channel, TO + recipient if recipient else ""
    if in_prompt:
        slots = address + side + (f" {content_type}" if content_type else "")
    else:
        slots = side + address + (f" {write_type(content_type)}" if content_type else "")
    return to_tokens(OPENING + slots + Marker.MESSAGE.symbol)


def write_type(content_type: str, marker: str = _CONSTRAIN) -> str:
    """gpt-oss writes `code` bare, and JSON after the marker."""
    return content_type if content_type == "code" else marker + content_type


def to_tokens(header: str) -> list[int]:
    pieces = split_markers(header)
    return [t for p in pieces for t in ([p.value] if isinstance(p, Marker) else encode_text(p))]


def fits_header(name: str) -> bool:
    """Whether a tool of this name can be addressed, and the address read back unchanged."""
    return (
        0 < len(name) <= MAX_NAME_LENGTH
        and name.isprintable()
        and not any(markup in name for markup in (" ", "<|", "|>"))
    )


def split_markers(text: str) -> list[str | Marker]:
    """Split a header string into its markers and the runs of text between them."""
    return [_MARKERS.get(piece, piece) for piece in _ANY_MARKER.split(text) if piece]


def to_pattern(form: Form, recipient: str) -> str:
    """A regex with a group for each slot. `recipient` is the regex of that one."""

    def part(slot: str | Slot) -> str:
        if isinstance(slot, str):
            return re.escape(slot)
        options = "|".join(map(re.escape, slot.options))
        return f"(?P<{slot.name}>{recipient if slot is RECIPIENT else options})"

    return "".join(map(part, form.slots))


_MARKERS = {marker.symbol: marker for marker in Marker}
_ANY_MARKER = re.compile(f"([{''.join(_MARKERS)}])")
_ANY_RECIPIENT = rf"[^\s{''.join(_MARKERS)}]+"
_PATTERNS, _SLIP_PATTERNS = (
    [(form.kind, re.compile(to_pattern(form, _ANY_RECIPIENT))) for form in table]
    for table in (FORMS, SLIPS)
)
