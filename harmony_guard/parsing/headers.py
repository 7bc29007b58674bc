"""Parsing a header, also a malformed one.

A header here is all the text between two bodies, `<|start|>assistant` included, with each marker
as its `Marker.symbol`. The markers divide it into slots. If it fits no form, three rules apply:

- Known words count in any slot, and all else is noise.
- Reasoning stays hidden. `analysis` counts anywhere, a visible channel only at the start of a
  slot, and a visible channel after `analysis` leaves the channel unknown.
- With no `<|message|>`, the header ends at its last known word, and the body begins there.
"""

import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import regex

from harmony_guard.protocol import forms
from harmony_guard.protocol.forms import CONTENT_TYPES, OPENING, ROLE, TO, Channel, read_header
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import Marker

_START, _CHANNEL, _CONSTRAIN = Marker.START.symbol, Marker.CHANNEL.symbol, Marker.CONSTRAIN.symbol
_SYMBOLS = _START + _CHANNEL + _CONSTRAIN
BLANK = _SYMBOLS + string.whitespace
"""Markers and white space."""

_OTHER_ROLES = "user|system|developer|tool"
_TYPES = "|".join(CONTENT_TYPES)
_TO = r"to[ ]?=[= ]*+"

_SLOT = re.compile(rf"(?=[{_SYMBOLS}])")
_WORD_END = re.compile(rf"[\s{_SYMBOLS}]")
_ADDRESS = re.compile(rf"{_TO}((?:(?!{_TO})[^{_SYMBOLS}])*)")
_ADDRESSEE = re.compile(rf"{_TO}[^\s{_SYMBOLS}]*")
_NOT_A_TOOL = re.compile(rf"(?:{ROLE}|{_OTHER_ROLES}|all)(?![\w-]|\S*\.\w)|\W*$")
_ANALYSIS = re.compile("analy", re.IGNORECASE)
_VISIBLE = re.compile(rf"(?:[\W\d_]|{ROLE})*+(?:(final)|comment)", re.IGNORECASE)
_TYPE = re.compile(rf"\b(?:{_TYPES})\b")
_OTHER_AUTHOR = re.compile(rf"(?:{_OTHER_ROLES}|python|browser)(?![a-z])|\w+\.\w", re.IGNORECASE)
_ARGUMENTS = re.compile(r"[^{]*+\{.*\}", re.DOTALL)
_TWO_LETTERS = re.compile(r"[\W\d_]*+\w[\W\d_]*+\w")
_PROSE = re.compile(r"[a-z]\S{0,40}\s+\S{0,40}[a-z]|[^\W\x00-\x7f]{2}", re.IGNORECASE)

_MARKUP = re.compile(
    rf"""
    (?: .*{_CHANNEL} (?: [^\w{{]*+ (?: analysis | commentary | final(?!ly\b) )
                       | [\s{_SYMBOLS}]*+ (?i: analysis | commentary | comment | final ) (?![a-z])
                     )?
          (?: analysis )?
      | {_START} (?: {_OTHER_ROLES} ) (?![a-z])
      | {_START}? (?: {ROLE} )* (?: analysis | (?: commentary | final ) (?![a-z]) )?
    )
    (?: [^\w{{]*+ (?P<to> {_TO} ) [^\s{{{_SYMBOLS}]* )?
    (?: \s*+ {_CONSTRAIN} \s*+ (?: {_TYPES} )?
      | \s*+ (?: {_TYPES} ) (?(to) | (?= \s*+ [{{\[] ) )
    )?
    :? \s*
    """,
    re.VERBOSE | re.DOTALL,
)
# An address among nothing but known words, in any order, and then the arguments or nothing.
_KNOWN = rf"(?:[\s?:,/{_SYMBOLS}]|{ROLE}|analysis|comment|ary|final|application|{_TYPES})*+"
_CALL_MARKUP = re.compile(rf"{_KNOWN}(?:{_TO}[^\s{{{_SYMBOLS}]*+{_KNOWN})+(?={{|\Z)")

# White space in a tool's name is masked by lone surrogates, which no decoded text can hold.
_SPACES = [code for code in range(0x3001) if chr(code).isspace()]
_MASK = {code: 0xD800 + index for index, code in enumerate(_SPACES)}
_UNMASK = {masked: code for code, masked in _MASK.items()}
_SPACE = re.compile(r"\s")

# Unlike `re`, `regex` can tell the start of a match. Its `\s` has fewer characters.
_WORD = f"[^{''.join(map(chr, _SPACES))}{_SYMBOLS}]*+"
_FORMS = regex.compile(
    "|".join(OPENING + forms.to_pattern(form, _WORD) for form in forms.FORMS + forms.CALLS_ON_FINAL)
)


class ParsedHeader(NamedTuple):
    channel: Channel | None
    addresses: Sequence[str] = ()
    """What follows each `to=` in its slot, unless it is a role."""
    content_type: str | None = None
    well_formed: bool = False
    foreign: bool = False
    """Its author is not the assistant."""
    mislabelled: bool = False
    """A made-up name stands where the channel should be."""
    may_be_prose: bool = False
    """What looks like its channel may be only the first word of a sentence."""


def mask_names(header: str, spec: TurnSpec | None, cut: bool = False) -> str:
    """Make each offered tool's name one word, by masking its spaces. The length is kept."""
    if spec is None or TO not in header:
        return header
    for name in sorted(filter(_SPACE.search, spec.offered.names), key=len, reverse=True):
        first, *others = header.split(TO + name)
        masked = name.translate(_MASK)
        header = first + "".join(TO + (name if s[:1].isalnum() else masked) + s for s in others)
        before, to, written = header.rpartition(TO)
        if cut and name.startswith(written):
            return before + to + written.translate(_MASK)
    return header


def read(header: str) -> ParsedHeader:
    """Read a header that reached its `<|message|>`."""
    usual = header.replace(_CONSTRAIN + " ", _CONSTRAIN, 1).replace(
        f"{_CHANNEL}final json", f"{_CHANNEL}final {_CONSTRAIN}json"
    )
    if usual.startswith(OPENING) and (form := read_header(usual.removeprefix(OPENING))):
        if form.recipient is None:
            return ParsedHeader(form.channel, (), form.content_type, well_formed=True)
        if not _NOT_A_TOOL.match(form.recipient):
            address = form.recipient.translate(_UNMASK)
            return ParsedHeader(form.channel, (address,), form.content_type, well_formed=True)
    return _read_malformed(header)


def read_slip(text: str) -> forms.Header | None:
    """What one of `forms.SLIPS` means. Prose may follow an address, so a call needs a type too.

    It goes to `analysis`, which takes no more tokens than `final` did.
    """
    header = read_header(text, slips=True)
    if header and header.content_type and not _NOT_A_TOOL.match(header.recipient or ""):
        return header._replace(channel=Channel.ANALYSIS)
    return header and forms.Header(forms.Kind.ANSWER, Channel.FINAL)


def read_unfinished(markup: str) -> ParsedHeader:
    """Read a header that has no `<|message|>`, as far as `body_start`."""
    parsed = _read_malformed(markup)
    if _CHANNEL in markup:
        return parsed._replace(mislabelled=True, may_be_prose=True)
    # A channel name without its marker is too weak a sign to make text visible.
    return parsed if parsed.channel is Channel.ANALYSIS else parsed._replace(channel=None)


def body_start(header: str) -> int:
    """Where the text starts in a header that never reached `<|message|>`."""
    match = _CALL_MARKUP.match(header) or _MARKUP.match(header)
    assert match, "every part of the pattern is optional"
    return match.end()


def is_prose(text: str) -> bool:
    """Whether text in a header is words, and not just noise."""
    return bool(_PROSE.search(text))


def runs_into_body(slot: str) -> bool:
    """Whether a slot, given with its marker, runs on into a body."""
    return is_prose(slot[body_start(slot) :]) and not _ADDRESSEE.search(slot)


def could_be_cut(header: str) -> bool:
    """Whether this is the start of a well-formed header."""
    return bool(_FORMS.fullmatch(header, partial=True))


def _read_malformed(header: str) -> ParsedHeader:
    words = _ADDRESSEE.sub("", header)
    slots = [slot for slot in _SLOT.split(words) if slot]
    channel = _channel(slots)
    addresses = [
        text.strip().translate(_UNMASK)
        for text in _ADDRESS.findall(header)
        # An address that has its arguments with it is text that stands before this header.
        if not _NOT_A_TOOL.match(text)
        and (channel is Channel.COMMENTARY or not _ARGUMENTS.match(text))
    ]
    types = _TYPE.findall(words)
    labelled = any(_TYPE.sub("", slot).replace(ROLE, "").strip(BLANK) for slot in slots)
    return ParsedHeader(
        channel,
        addresses,
        types[-1] if types else None,
        foreign=_is_foreign(header, channel, addressed=bool(addresses)),
        mislabelled=labelled and not any(map(_VISIBLE.match, slots)),
        may_be_prose=any(map(_continues_as_prose, slots)),
    )


def _continues_as_prose(slot: str) -> bool:
    """Whether a visible channel's name goes on as a longer word or a sentence."""
    match = _VISIBLE.match(slot)
    rest = slot[match.end() :].removeprefix("ary") if match else ""
    return bool(_TWO_LETTERS.match(_TYPE.sub("", rest)))


def _channel(slots: Sequence[str]) -> Channel | None:
    channel, saw_analysis = None, False
    for slot in slots:
        if _ANALYSIS.search(slot):
            channel, saw_analysis = Channel.ANALYSIS, True
        elif (match := _VISIBLE.match(slot)) and (slot[0] == _CHANNEL or not is_prose(slot)):
            channel = None if saw_analysis else Channel.FINAL if match[1] else Channel.COMMENTARY
    return channel


def _is_foreign(header: str, channel: Channel | None, addressed: bool) -> bool:
    """Whether the author is another role, a tool, or any name on what looks like a tool result."""
    author = _WORD_END.split(header.removeprefix(_START).lstrip(), maxsplit=1)[0]
    if not author or ROLE in author.lower():
        return False
    if _OTHER_AUTHOR.match(author):
        return True
    named = header[0] == _START and not _channel([author]) and not _ADDRESS.match(author)
    return named and not addressed and (channel is Channel.COMMENTARY or f"={ROLE}" in header)
