"""From messages to a turn: which field each goes to, and the faults of the turn as a whole.

The header decides what happens to a body. It streams if its field is certain. It goes to a fault
if it must not be delivered. Otherwise it is buffered until its closer, or the next header, decides.
"""

from dataclasses import dataclass, field, replace
from enum import Enum

from harmony_guard.parsing.bodies import Allowance, BodyChecker, looks_like_arguments
from harmony_guard.parsing.events import Closed, Delta, Event, Opened
from harmony_guard.parsing.headers import ParsedHeader
from harmony_guard.parsing.recipients import Routing, route
from harmony_guard.parsing.turn import Message, Part, Turn
from harmony_guard.protocol.faults import Fault, FaultKind
from harmony_guard.protocol.forms import CLOSERS, MAX_ASIDES, PYTHON, Channel, Kind
from harmony_guard.protocol.loops import LEAST_SPAN, first_loop
from harmony_guard.protocol.policy import Policy
from harmony_guard.protocol.spec import TurnSpec
from harmony_guard.protocol.vocabulary import END_OF_TEXT, Marker


class Ending(Enum):
    """How a header or a body came to an end. If by a token, that is the value."""

    END = Marker.END
    RETURN = Marker.RETURN
    CALL = Marker.CALL
    END_OF_TEXT = END_OF_TEXT
    STRIPPED = "stripped"
    """By a stop token that the server removed, taken to be the right one."""
    INTERRUPTED = "interrupted"
    """By the next header."""
    CUT = "cut"

    @property
    def stops(self) -> bool:
        return self is Ending.CALL or self in _ENDS_ANSWER


_ENDS_ANSWER = (Ending.RETURN, Ending.END_OF_TEXT, Ending.STRIPPED)


@dataclass(slots=True)
class _Body:
    parsed: ParsedHeader
    header: str
    position: int
    opened: Opened | None = None
    drop_fault: FaultKind | None = None
    fault_if_call: FaultKind = FaultKind.UNCLEAR_RECIPIENT
    """The fault of a buffered body that turns out to be a call."""
    callee: str | None = None
    """The tool that a buffered `final` message is addressed to."""
    awaits_text: bool = False
    """A preamble, which streams once its first character shows that it is one."""
    deltas: list[Delta] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join([delta.text for delta in self.deltas])


class Assembler:
    """Takes `begin`, `add` and `end` for each message, and then `conclude`."""

    def __init__(self, spec: TurnSpec | None, policy: Policy, allowance: Allowance) -> None:
        self.turn = Turn([], [])
        self.events: list[Event] = []
        self.tokens: list[int] = []
        """Every token so far. A delta's position is an index into it."""
        self.body: _Body | None = None
        self.answered = False
        """An answer or a call has been delivered."""
        self._spec, self._policy = spec, policy
        self.hides_preambles = bool(spec and not policy.shows_preambles(spec))
        self._checker = BodyChecker(spec, allowance)
        self._non_final_count = 0
        self._deferred_fault: Fault | None = None
        """A call or an answer was closed by `<|end|>`. That is no fault if a call follows."""
        self._pending: tuple[_Body, Channel, Ending, int] | None = None
        """A closed message that is visible unless the assistant writes another."""

    @property
    def is_hidden(self) -> bool:
        """Whether the open body is kept from the user."""
        if self.body and self.body.awaits_text:
            return False
        opened = self.body and self.body.opened
        return not opened or opened.part is Part.REASONING

    def report(self, fault: Fault) -> None:
        self._report_deferred()
        self.turn.faults.append(fault)
        self.events.append(fault)

    def begin(
        self, parsed: ParsedHeader, header: str, position: int, header_fault: FaultKind | None
    ) -> None:
        """Start a body. `header` is the header's text as written."""
        self._close_pending(goes_on=not parsed.foreign, calls=bool(parsed.addresses))
        if parsed.addresses and not parsed.foreign:
            self._deferred_fault = None
        self._report_deferred()
        body = self.body = _Body(parsed, header, position)
        if parsed.foreign:
            body.drop_fault = FaultKind.FOREIGN_MESSAGE
            return
        addresses = parsed.addresses
        recipient, fault = (
            route(addresses, self._spec, self._policy) if addresses else Routing(None)
        )
        if recipient and recipient not in addresses and fault is not FaultKind.UNOFFERED_TOOL:
            header_fault = header_fault or FaultKind.BAD_HEADER
        if header_fault:
            self.report(Fault(header_fault, position, header))

        channel = parsed.channel
        if recipient:
            if fault:
                self.report(Fault(fault, position))
            call_channel = channel if channel is Channel.ANALYSIS else Channel.COMMENTARY
            if channel is Channel.FINAL and recipient != PYTHON:
                body.callee = recipient
            else:
                self._open(body, call_channel, recipient)
        elif fault and channel is Channel.FINAL:
            body.fault_if_call = fault  # it may be an answer, with noise that looks like an address
        elif fault:
            body.drop_fault = fault
        elif channel is Channel.COMMENTARY and (self.hides_preambles or not parsed.well_formed):
            pass  # Buffered: a preamble to a formatted answer, or a call with no recipient.
        elif channel is Channel.COMMENTARY:
            body.awaits_text = True
        elif channel is Channel.ANALYSIS or (channel and not parsed.may_be_prose):
            self._open(body, channel)

    def add(self, delta: Delta) -> None:
        assert self.body
        self.body.deltas.append(delta)
        if self.body.opened:
            self.events.append(delta)
        elif self.body.awaits_text and (text := delta.text.lstrip()):
            self.body.awaits_text = False
            if not text.startswith("{"):  # `{` stays buffered: it may open a call's arguments.
                self._open(self.body, Channel.COMMENTARY)

    def end(self, ending: Ending, position: int) -> None:
        """Close the open body at the token `position`."""
        body, self.body = self.body, None
        assert body
        text = body.text
        if body.callee and (ending is Ending.CALL or text.lstrip()[:1] in ("{", "")):
            self._open(body, Channel.COMMENTARY, body.callee)
        elif not body.opened and not body.drop_fault and (text or body.awaits_text):
            if not (channel := self._choose_channel(body.parsed, text, ending)):
                body.drop_fault = body.fault_if_call
            elif body.parsed.may_be_prose and ending in (Ending.END, Ending.INTERRUPTED):
                self._pending = body, channel, ending, position
                return
            else:
                self._open(body, channel)
        self._close(body, text, ending, position)

    def conclude(self, ending: Ending, position: int, leftover: str = "") -> None:
        """End the turn. `leftover` is the part of a header or a character that a cut left."""
        self._close_pending(goes_on=bool(leftover))
        if leftover:  # It may have begun a call.
            self._deferred_fault = None
        elif self._deferred_fault and self.turn.messages[-1].recipient:
            self._report_deferred()  # A stored conversation leaves only an answer so.
        if ending is Ending.CUT and not self._deferred_fault:
            self.report(Fault(FaultKind.TRUNCATED, position, leftover))
        elif not self.answered:
            self._deferred_fault = None
            self.report(Fault(FaultKind.NO_ANSWER, position))

    def _close_pending(self, goes_on: bool, calls: bool = False) -> None:
        """The pending message is visible if it is last, or a preamble to a call. Else reasoning."""
        if self._pending:
            (body, channel, ending, position), self._pending = self._pending, None
            is_preamble = calls and Channel.COMMENTARY in body.header
            self._open(body, Channel.ANALYSIS if goes_on and not is_preamble else channel)
            self._close(body, body.text, ending, position)

    def _close(self, body: _Body, text: str, ending: Ending, position: int) -> None:
        if body.drop_fault:
            self.report(Fault(body.drop_fault, body.position, body.header + text))
        elif body.opened:
            self._deliver(body.opened, text, ending, body.position, position)
            if len(body.deltas) >= LEAST_SPAN and self.turn.messages[-1].kind is not Kind.ASIDE:
                self._find_loop([delta.position for delta in body.deltas])

    def _choose_channel(self, parsed: ParsedHeader, text: str, ending: Ending) -> Channel | None:
        """The channel of a buffered body. None if it is a call with no recipient."""
        hidden = self.hides_preambles and ending not in _ENDS_ANSWER
        commentary = Channel.ANALYSIS if hidden else Channel.COMMENTARY
        arguments = looks_like_arguments(text)
        if parsed.well_formed:
            return Channel.ANALYSIS if arguments and ending not in _ENDS_ANSWER else commentary
        if parsed.channel is Channel.FINAL and not parsed.addresses:
            return Channel.FINAL
        if ending is Ending.CALL or (arguments and parsed.addresses):
            return None
        if parsed.channel is Channel.COMMENTARY:
            return None if arguments and ending is not Ending.RETURN else commentary
        if text.startswith(Channel.ANALYSIS):  # its label came after an early <|message|>
            return Channel.ANALYSIS
        # A made-up channel name may mean reasoning, unless the model has reasoned already.
        could_answer = not parsed.mislabelled or bool(self.turn.messages)
        return Channel.FINAL if ending in _ENDS_ANSWER and could_answer else Channel.ANALYSIS

    def _open(self, body: _Body, channel: Channel, recipient: str | None = None) -> None:
        content_type = body.parsed.content_type
        if not recipient and (channel is not Channel.FINAL or content_type == "code"):
            content_type = None
        body.opened = Opened(Part.of(channel, recipient), channel, recipient, content_type)
        self.events += [body.opened, *body.deltas]

    def _deliver(self, opened: Opened, text: str, ending: Ending, start: int, end: int) -> None:
        part, channel, recipient, content_type = opened
        if recipient:
            kind = Kind.CALL
        elif channel is Channel.FINAL or (part is Part.CONTENT and ending in _ENDS_ANSWER):
            kind = Kind.ANSWER
        else:
            kind = Kind.ASIDE
        message = Message(kind, channel, text, recipient, content_type, ending is not Ending.CUT)
        self.turn.messages.append(message)
        # A gate lets this `<|end|>` through only before a call. To a client, that is a preamble.
        has_sequel = ending is Ending.END and kind is not Kind.ASIDE and self._policy.has_gate
        is_preamble = has_sequel and not recipient
        self.events.append(Closed(replace(message, kind=Kind.ASIDE) if is_preamble else message))

        if kind is Kind.ASIDE:
            self._non_final_count += 1
            if self._non_final_count == MAX_ASIDES + 1:
                self.report(Fault(FaultKind.TOO_MANY_ASIDES, start))
        elif recipient or text:
            self.answered = True
            if not recipient and self._spec and not self._spec.may_answer:
                self.report(Fault(FaultKind.TOOL_CHOICE_IGNORED, start))
            for fault in self._checker.check(message, start) if message.complete else ():
                self.report(fault)

        if ending is Ending.INTERRUPTED:
            self.report(Fault(FaultKind.MISSING_CLOSER, end))
        elif ending is Ending.END and kind is not Kind.ASIDE:
            self._deferred_fault = None if has_sequel else Fault(FaultKind.WRONG_CLOSER, end)
        elif ending not in (Ending(CLOSERS[kind]), Ending.STRIPPED, Ending.CUT):
            self.report(Fault(FaultKind.WRONG_CLOSER, end))

    def _find_loop(self, positions: list[int]) -> None:
        if length := first_loop([self.tokens[at] for at in positions if at >= 0]):
            fault = Fault(FaultKind.LOOP, positions[length - LEAST_SPAN])
            self.turn.faults.append(fault)
            self.events.append(fault)

    def _report_deferred(self) -> None:
        if fault := self._deferred_fault:
            self._deferred_fault = None
            self.report(fault)
