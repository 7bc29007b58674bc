"""Finding the messages in a turn whose markers were removed, as a default `decode` does.

    analysisTally them.assistantcommentary to=functions.count json{"shelf":1}

A header is then the role with a channel or an address glued to it. A body may hold the same
words. So that reasoning stays hidden, only the last `final` is the answer. Quoted words are never
a header, and words after a space are one only if the turn has no other answer or call.
"""

import json
import re
from itertools import pairwise
from typing import NamedTuple

from harmony_guard.parsing.headers import ParsedHeader
from harmony_guard.protocol.forms import CONTENT_TYPES, MAX_NAME_LENGTH, PYTHON, ROLE, Channel
from harmony_guard.protocol.spec import TurnSpec

_SIDE = "analysis|commentary"
_TYPE = "|".join(CONTENT_TYPES)
_UP_TO = f"{{1,{2 * MAX_NAME_LENGTH}}}?"
_LATE_SIDE = f"(?(side)|(?:{_SIDE}))"

_HEADER = re.compile(
    rf"""
    (?: \A \s*+ | (?<!to=) (?P<role> {ROLE} ) )
    (?: (?P<side> {_SIDE} )? (?: [ ] | (?<!\S) ) to= (?! {ROLE} )
        (?: (?P<python> {PYTHON} ) (?![_.-]) {_LATE_SIDE} (?: [ ]?code )?
          | (?P<named> [^\n{{]{_UP_TO} ) {_LATE_SIDE}
            (?: (?(side) [ ] | [ ]? ) (?:{_TYPE}) )? (?= \s{{0,64}}+ \{{ )
          | (?P<other> \S{_UP_TO} ) (?: {_LATE_SIDE} [ ] (?:{_TYPE}) | \Z )
        )
      | (?P<channel> {_SIDE} | final ) (?! [ ] (?: to= | t?o?\Z ) )
        (?(role) | (?! (?<!analysis) [a-z] ) )
        (?: [ ] (?P<type> json | JSON ) (?= \s*+ [{{\["\d] ) )?
    )
    """,
    re.VERBOSE,
)
_QUOTED = re.compile(r"""(?:[ ]|[\s:(\[][`"'\u201c\u2018])\Z""")
_GLUED_TYPE = re.compile(r"(?<=[^\W_])json\Z")
_PROMPT = re.compile(r"\s*(?:system|developer|user)[^a-z\s]")
_RESULT = f" to={ROLE}"
_OTHER_AUTHOR = re.compile(rf"(?<! )(?:user|developer)|{_RESULT}")
_AWAITS_TURN = re.compile(rf"(?<! ){ROLE}\s*+\Z")
_DECODER = json.JSONDecoder(parse_int=str, strict=False)
_CUT_VALUE = re.compile(r""""(?:[^"\\]|\\.)*+\\?|[\w.+-]*+\s*+""", re.S)


class Span(NamedTuple):
    """One message, by offsets into the text."""

    parsed: ParsedHeader
    start: int
    body: int
    end: int


def find_messages(text: str, spec: TurnSpec | None) -> list[Span]:
    """Empty unless `text` has lost its markers. What follows the last span is not of the turn."""
    found = _headers(text)
    if not found or (len(found) == 1 and _is_plain_word(found[0])):
        return []
    spans = []
    if lead := found[0].start():
        parsed = ParsedHeader(Channel.ANALYSIS, foreign=bool(_PROMPT.match(text)))
        spans.append(Span(parsed, 0, 0, lead))
    answer = next(filter(_ends_turn, reversed(found)), None)
    for header, end in zip(found, [*(h.start() for h in found[1:]), len(text)], strict=True):
        if not header["channel"]:
            return [*spans, _call(header, end, spec)]
        channel = Channel(header["channel"])
        if channel is Channel.FINAL and header is not answer:
            channel = Channel.ANALYSIS
        is_typed = header["type"] and _is_json(text[header.end() : end])
        kind, body = (header["type"], header.end()) if is_typed else (None, header.end("channel"))
        spans.append(
            Span(ParsedHeader(channel, (), kind, well_formed=not kind), header.start(), body, end)
        )
    return spans


def prompt_length(text: str) -> int:
    """How much of `text` is a prompt without markers, earlier turns included. 0 if none is."""
    text = text.partition("<|")[0]
    if not _PROMPT.match(text):
        return 0
    if _AWAITS_TURN.search(text):
        return len(text)
    found = [header for header in _HEADER.finditer(text) if header["role"]]
    openers = found[:1] + [
        header
        for previous, header in pairwise(found)
        if _ends_turn(previous) and _OTHER_AUTHOR.search(text, previous.end(), header.start())
    ]
    return openers[-1].start() if openers else 0


def _headers(text: str) -> list[re.Match[str]]:
    certain: list[re.Match[str]] = []
    fallback: list[re.Match[str]] = []
    backticks = counted = 0
    for header in _HEADER.finditer(text):
        at = header.start()
        backticks, counted = backticks + text.count("`", counted, at), at
        opens_code = text.endswith("`", 0, at) and backticks % 2 == 1
        if not opens_code and not _QUOTED.search(text, max(at - 2, 0), at):
            certain.append(header)
            fallback = []
        elif text[at - 1] == " " and _ends_turn(header):
            fallback = [header]
    # With no header before them, the words are those of a plain answer.
    return certain + fallback if certain and not any(map(_ends_turn, certain)) else certain


def _is_json(body: str) -> bool:
    """Whole or cut short. Before prose, as in `JSON 5 is newer`, the type is only a word."""
    try:
        _DECODER.decode(body)
    except json.JSONDecodeError as error:
        return bool(_CUT_VALUE.fullmatch(body, error.pos)) and not error.msg.startswith("Extra")
    except RecursionError:
        pass
    return True


def _ends_turn(header: re.Match[str]) -> bool:
    return header["channel"] in (None, Channel.FINAL)


def _is_plain_word(header: re.Match[str]) -> bool:
    """Whether it is only a word that starts a sentence, or an address that was cut."""
    following = header.string[header.end() : header.end() + 1]
    if header["channel"]:
        following = following.strip()
    return not (header["role"] or header["side"] or following)


def _call(header: re.Match[str], next_header: int, spec: TurnSpec | None) -> Span:
    text, body = header.string, header.end()
    address = header["python"] or header["named"] or header["other"]
    if text.endswith(address, 0, body) and not (spec and address in spec.offered.names):
        address = _GLUED_TYPE.sub("", address)
    end = next_header
    if (result := text.find(address + _RESULT, body)) >= 0:
        end = min(end, result)
    try:  # The arguments may hold the words of a header.
        closed = _DECODER.raw_decode(text, text.index("{", body))[1] if header["named"] else end
    except (ValueError, RecursionError):
        closed = end
    if closed > end:
        end = closed if text[closed:].strip() else len(text)
    is_analysis = Channel.ANALYSIS in header[0].replace(address, "")
    channel = Channel.ANALYSIS if is_analysis else Channel.COMMENTARY
    written = next((name for name in CONTENT_TYPES if header[0].endswith(name)), None)
    content_type = None if header[0].endswith(address) else written
    return Span(ParsedHeader(channel, (address,), content_type), header.start(), body, end)
