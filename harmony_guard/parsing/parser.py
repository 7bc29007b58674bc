"""From tokens to messages: where each header and each body starts and ends.

Tokens are buffered as a header until `<|message|>`, and then go to a body until a closer. Three
rules recover from malformed output:

- A special token that has no meaning where it stands is skipped.
- If a header ends before its `<|message|>`, the text after its last known word is the body.
- `<|start|>` or `<|channel|>` inside a body starts a tentative header. If no header follows, the
  marker was stray and the body goes on.

A turn with no marker at all is one long header, which `stripped` may divide into messages.
"""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from operator import index
from typing import SupportsIndex

from harmony_guard.parsing import headers, stripped
from harmony_guard.parsing.assembler import Assembler, Ending
from harmony_guard.parsing.bodies import Allowance
from harmony_guard.parsing.events import Delta, Event
from harmony_guard.parsing.tokens import decode, spell, tokenize, whole_text
from harmony_guard.parsing.turn import Turn
from harmony_guard.protocol.faults import UNOFFERED, Fault, FaultError, FaultKind
from harmony_guard.protocol.forms import OPENING, PYTHON, ROLE, Channel
from harmony_guard.protocol.policy import NO_POLICY, Policy
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import FIRST_SPECIAL, Marker, token_bytes

_ENDINGS = {ending.value: ending for ending in Ending}
_STOP_WAS_STRIPPED = ("stop", "tool_calls")
_SYMBOLS = {marker.value: marker.symbol for marker in Marker}
_SPELLINGS = {marker.symbol: marker.text for marker in Marker}
_NEXT = Marker.END.text + Marker.START.text + ROLE
_IN_PROMPT = -1
_REPLACEMENT = "\ufffd"


def parse(
    token_ids_or_text: str | Iterable[SupportsIndex],
    spec: TurnSpec | None = None,
    strict: bool = False,
    finish_reason: str | None = None,
) -> Turn:
    """Read one turn: what follows a prompt that ends in `<|start|>assistant`.

    Args:
        token_ids_or_text: token ids, or text with its markers spelled out. Prefer ids: in text,
            a marker that the model only quoted cannot be told from a real one.
        spec: what the model was offered. Without it, any cleanly addressed call is delivered.
        strict: raise at the first fault.
        finish_reason: `stop` or `tool_calls` says that the server stripped the stop token.

    Raises:
        FaultError: in strict mode only.
    """
    parser = StreamParser(spec)
    if isinstance(token_ids_or_text, str):
        token_ids_or_text = tokenize(token_ids_or_text)
    parser.feed(token_ids_or_text)
    parser.finish(finish_reason)
    if strict and parser.turn.faults:
        raise FaultError(parser.turn.faults[0])
    return parser.turn


def parse_served(
    tokens: list[int],
    spec: TurnSpec | None,
    finish_reason: str | None,
    interventions: Iterable[tuple[str, int]],
) -> Turn:
    """A turn with its report. `<|end|>` is right before a call, even if that was withheld."""
    turn = parse(tokens, spec, finish_reason=finish_reason)
    withheld = {min(at, len(tokens)) for kind, at in interventions if kind in UNOFFERED}

    def precedes_call(closer: int) -> bool:
        near = range(closer, closer + len(_NEXT) + 1)  # A token has at least one character.
        return any(spell(tokens[closer:at]) == _NEXT for at in withheld.intersection(near))

    turn.faults[:] = [
        fault
        for fault in turn.faults
        if not (fault.kind is FaultKind.WRONG_CLOSER and precedes_call(fault.position))
    ]
    return turn


class StreamParser:
    """Reads one turn as it is generated, in amortised constant time per token.

    How the tokens are divided among calls to `feed` changes neither the events nor the turn.
    If the prompt goes on after `<|start|>assistant`, feed the rest of it first.
    """

    def __init__(self, spec: TurnSpec | None = None) -> None:
        if not isinstance(spec, TurnSpec | None):
            raise TypeError(f"spec must be a TurnSpec or None, not {type(spec).__name__}")
        self._start(spec, NO_POLICY, Allowance())

    def _start(self, spec: TurnSpec | None, policy: Policy, allowance: Allowance) -> None:
        self._spec, self._out = spec, Assembler(spec, policy, allowance)
        self._position = 0
        self._header = [Delta(Marker.START.symbol, _IN_PROMPT), Delta(ROLE, _IN_PROMPT)]
        self._partial = b""
        self._trailing: list[int] | None = None
        """The tokens after the end of the turn, once it has ended."""
        self._finished = False

    @property
    def turn(self) -> Turn:
        """The messages closed and the faults found so far. It is whole after `finish`."""
        return self._out.turn

    def feed(self, token_ids: Iterable[SupportsIndex]) -> list[Event]:
        """Read more tokens. No sequence of ids raises."""
        if self._finished:
            raise RuntimeError("this turn is finished; use a new StreamParser for the next")
        if isinstance(token_ids, (str, bytes, bytearray)):
            raise TypeError(f"expected token ids, not {type(token_ids).__name__}")
        for token in map(index, token_ids):
            self._out.tokens.append(token)
            if self._trailing is not None:
                self._trailing.append(token)
            elif not 0 <= token < FIRST_SPECIAL:
                self._special(token)
            elif self._partial or (text := whole_text(token)) is None:
                self._add(Delta(self._decode(token), self._position))
            else:
                self._add(Delta(text, self._position))
            self._position += 1
        return self._take_events()

    def finish(self, finish_reason: str | None = None) -> list[Event]:
        """Say that no more tokens will come. `finish_reason` is as for `parse`."""
        if self._finished:
            return []
        self._finished = True
        if self._trailing:
            start = self._position - len(self._trailing)
            self._out.report(Fault(FaultKind.TRAILING_OUTPUT, start, spell(self._trailing)))
        elif self._trailing is None and finish_reason in _STOP_WAS_STRIPPED:
            self._end_character()
            self._end(Ending.STRIPPED)
        elif self._trailing is None:
            self._end(Ending.CUT)
        return self._take_events()

    def _add(self, delta: Delta) -> None:
        if self._header or not self._out.body:
            self._header.append(delta)
        else:
            self._out.add(delta)

    def _special(self, token: int) -> None:
        self._end_character()
        in_header = bool(self._header) or not self._out.body
        if (ending := _ENDINGS.get(token)) is not None:
            if not self._header and not self._out.body:
                self._report(FaultKind.STRAY_TOKEN, spell([token]))
            self._end(ending)
        elif token == Marker.MESSAGE and in_header:
            self._begin_body()
        elif token in (Marker.START, Marker.CHANNEL) or (token == Marker.CONSTRAIN and in_header):
            if token == Marker.START or (token == Marker.CHANNEL and self._slot_holds_prose()):
                self._end_header(Ending.INTERRUPTED)
            self._header.append(Delta(_SYMBOLS[token], self._position))
        else:
            self._report(FaultKind.STRAY_TOKEN, spell([token]))

    def _begin_body(self) -> None:
        pieces, self._header = self._header, []
        start = _start(pieces, self._position)
        if self._out.body:
            self._out.end(Ending.INTERRUPTED, start)
        parsed = headers.read(headers.mask_names(_text(pieces), self._spec))
        if parsed.well_formed:
            fault = None
        elif parsed.channel or parsed.addresses:
            fault = FaultKind.BAD_HEADER
        else:
            fault = FaultKind.UNKNOWN_CHANNEL
        self._out.begin(parsed, _written(pieces) + Marker.MESSAGE.text, start, fault)

    def _end(self, ending: Ending) -> None:
        over = ending is not Ending.END
        if over:
            self._read_stripped(ending)
        leftover = self._end_header(ending)
        if body := self._out.body:
            # Whatever follows an invented reply to the answer or call is invented too.
            over = over or (body.parsed.foreign and self._out.answered)
            self._out.end(ending, self._position)
        if over:
            self._trailing = []
            leftover += _REPLACEMENT if self._partial else ""
            self._out.conclude(ending, self._position, leftover)

    def _read_stripped(self, ending: Ending) -> None:
        """If the whole turn has lost its markers, read it. The last body stays open."""
        pieces = self._header[2:]
        if not pieces or self._header[0].position != _IN_PROMPT:
            return
        text = _text(pieces)
        if any(symbol in text for symbol in _SPELLINGS):
            return
        if not (spans := stripped.find_messages(text, self._spec)):
            return
        self._header = []
        words = " ".join(text[span.start : span.body] for span in spans).strip()
        self._out.report(Fault(FaultKind.MARKERS_STRIPPED, 0, words))
        parts = _split(pieces, [offset for span in spans for offset in (span.body, span.end)])
        for span in spans:
            head, body = next(parts), next(parts)
            start = _start(head or body, self._position)
            if self._out.body:
                self._out.end(Ending.END, start)
            if span.body < len(text) or ending is not Ending.CUT:
                self._out.begin(span.parsed, _text(head), start, None)
                self._move_to_body(body)
        if trailing := _text(rest := next(parts)):
            self._out.end(Ending.STRIPPED, rest[0].position)
            self._out.report(Fault(FaultKind.TRAILING_OUTPUT, rest[0].position, trailing))

    def _end_header(self, ending: Ending) -> str:
        """End a header that has no `<|message|>`. Returns its text if the output was cut in it."""
        pieces, self._header = self._header, []
        if not pieces:
            return ""
        header = headers.mask_names(_text(pieces), self._spec, cut=ending is Ending.CUT)
        start = _start(pieces, self._position)
        cut = ending is Ending.CUT and headers.could_be_cut(header)
        markup = header if cut else header[: headers.body_start(header)]

        if self._out.body:
            if not cut and not self._interrupts(markup, ending):
                self._move_to_body(pieces)
                return ""
            self._out.end(Ending.INTERRUPTED, start)

        parsed = headers.read_unfinished(markup)
        text = header[len(markup) :]
        fault = _fault_if_no_body(markup, text, parsed, ending)
        if not fault and parsed.addresses and not self._is_call(markup, text, parsed, ending):
            fault = FaultKind.STRAY_TEXT
        if fault:
            if ending is Ending.CUT:
                return _written(pieces)
            self._out.report(Fault(fault, start, _written(pieces)))
        else:
            head, tail = _split(pieces, [len(markup)])
            self._out.begin(parsed, _written(head), start, FaultKind.MISSING_MESSAGE_MARKER)
            self._move_to_body(tail)
        return ""

    def _is_call(
        self, markup: str, text: str, parsed: headers.ParsedHeader, ending: Ending
    ) -> bool:
        """An address with no `<|message|>` needs the call token, or a channel and arguments."""
        if ending is Ending.CALL or (ending is Ending.STRIPPED and not self._out.answered):
            return True
        has_channel = parsed.channel is not None and Marker.CHANNEL.symbol in markup
        has_arguments = text.lstrip().startswith("{") or parsed.addresses[0].startswith(PYTHON)
        return has_channel and (has_arguments or parsed.channel is Channel.FINAL)

    def _interrupts(self, markup: str, ending: Ending) -> bool:
        """Whether a tentative header ends the body. Reasoning may quote one, so it needs more."""
        if not markup.strip(headers.BLANK + ":"):
            return False
        return markup.startswith(OPENING) or ending.stops or not self._out.is_hidden

    def _slot_holds_prose(self) -> bool:
        slot = list(takewhile(lambda piece: piece.text not in _SPELLINGS, reversed(self._header)))
        return len(slot) > 1 and headers.runs_into_body(_text(self._header[-len(slot) - 1 :]))

    def _move_to_body(self, pieces: list[Delta]) -> None:
        """Move tokens that were buffered as a header into the open body."""
        for piece in pieces:
            if marker := _SPELLINGS.get(piece.text):
                self._out.report(Fault(FaultKind.STRAY_TOKEN, piece.position, marker))
            else:
                self._out.add(piece)

    def _decode(self, token: int) -> str:
        text, self._partial, bad = decode(self._partial + token_bytes(token))
        if bad:
            self._report(FaultKind.INVALID_UTF8, bad.decode(errors="backslashreplace"))
        return text

    def _end_character(self) -> None:
        if self._partial:
            bad, self._partial = self._partial.decode(errors="backslashreplace"), b""
            self._out.report(Fault(FaultKind.INVALID_UTF8, self._position - 1, bad))
            self._add(Delta(_REPLACEMENT, self._position - 1))

    def _report(self, kind: FaultKind, text: str) -> None:
        self._out.report(Fault(kind, self._position, text))

    def _take_events(self) -> list[Event]:
        events, self._out.events = self._out.events, []
        return events


class HostedParser(StreamParser):
    """The parser as the package's own hosts use it."""

    def __init__(self, spec: TurnSpec | None, policy: Policy, allowance: Allowance) -> None:
        self._start(spec, policy, allowance)

    def feed_text(self, text: str) -> None:
        """Take a long stretch of the open body at once, as if the last token had held it."""
        self._add(Delta(text, self._position - 1))

    def hide_preambles(self) -> None:
        """From here on they count as reasoning."""
        self._out.hides_preambles = True


def _fault_if_no_body(
    markup: str, text: str, parsed: headers.ParsedHeader, ending: Ending
) -> FaultKind | None:
    """The fault of an unfinished header that holds no body. None if `text` is a body."""
    prose = headers.is_prose(text)
    if not markup.strip():
        between = ending is Ending.INTERRUPTED or not (prose or ending.stops)
        return FaultKind.STRAY_TEXT if between or not text else None
    if not text.strip(headers.BLANK):
        return FaultKind.BAD_HEADER
    is_labelled = parsed.addresses or parsed.channel in (Channel.ANALYSIS, Channel.FINAL)
    if is_labelled or prose or ending.stops or Marker.CHANNEL.symbol not in markup:
        return None
    return FaultKind.BAD_HEADER


def _text(pieces: list[Delta]) -> str:
    return "".join([piece.text for piece in pieces])


def _written(pieces: list[Delta]) -> str:
    return "".join([_SPELLINGS.get(text, text) for text, at in pieces if at != _IN_PROMPT])


def _start(pieces: list[Delta], default: int) -> int:
    return max(pieces[0].position, 0) if pieces else default


def _split(pieces: list[Delta], offsets: list[int]) -> Iterator[list[Delta]]:
    """Divide pieces at rising offsets into their text. An offset may lie inside a piece."""
    waiting, reached = pieces[::-1], 0
    for offset in offsets:
        part = []
        while reached < offset:
            text, position = waiting.pop()
            if len(text) > (room := offset - reached):
                waiting.append(Delta(text[room:], position))
            part.append(Delta(text[:room], position))
            reached += len(text[:room])
        yield part
    yield waiting[::-1]
