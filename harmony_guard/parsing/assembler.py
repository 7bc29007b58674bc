"""From messages to a turn: what is delivered, as what, and what is wrong with the whole.

A body has one of three fates, which its header decides. It streams, if the header leaves no
doubt where it belongs. It is set aside, if it must not be delivered. Or it is held until the
way it ends decides, or, if its channel may be only the first word of a sentence, what follows it.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

from harmony_guard.parsing.bodies import BodyChecker
from harmony_guard.parsing.events import Closed, Delta, Event, Opened
from harmony_guard.parsing.headers import Reading
from harmony_guard.parsing.recipients import route
from harmony_guard.parsing.turn import Message, Part, Turn
from harmony_guard.protocol.faults import Fault, FaultKind
from harmony_guard.protocol.forms import MAX_ASIDES, PYTHON, Channel, Kind
from harmony_guard.protocol.loops import SPAN, first_loop
from harmony_guard.protocol.spec import TurnSpec


class Ending(Enum):
    """How a header or a body came to an end."""

    END = auto()
    RETURN = auto()
    CALL = auto()
    END_OF_TEXT = auto()
    STRIPPED = auto()
    """By a stop token that the server removed, taken to be the right one."""
    INTERRUPTED = auto()
    """By the next header."""
    CUT = auto()

    @property
    def stops(self) -> bool:
        return self is Ending.CALL or self in _ANSWERING


_ANSWERING = (Ending.RETURN, Ending.END_OF_TEXT, Ending.STRIPPED)
_PROPER = {Kind.ASIDE: Ending.END, Kind.ANSWER: Ending.RETURN, Kind.CALL: Ending.CALL}


@dataclass(slots=True)
class _Body:
    reading: Reading
    header: str
    position: int
    opened: Opened | None = None
    refusal: FaultKind | None = None
    if_call: FaultKind = FaultKind.UNCLEAR_RECIPIENT
    """Why a held body is refused, if it turns out to be a call."""
    callee: str | None = None
    """The tool that a held `final` message is addressed to."""
    awaits_text: bool = False
    """A preamble, which streams once its first character shows that it is one."""
    deltas: list[Delta] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join([delta.text for delta in self.deltas])


class Assembler:
    """Takes `begin`, `add` and `end` for each message, and then `conclude`."""

    def __init__(self, spec: TurnSpec | None) -> None:
        self.turn = Turn([], [])
        self.events: list[Event] = []
        self.tokens: list[int] = []
        """All that were read, for the positions of deltas to point into."""
        self.body: _Body | None = None
        self.answered = False
        """An answer or a call has been delivered."""
        self._spec = spec
        self.hides_preambles = bool(spec and spec.answer_constraint)
        """A client that gave a response format reads all of the content as that format."""
        self._checker = BodyChecker(spec)
        self._asides = 0
        self._fault_if_more: Fault | None = None
        self._undecided: tuple[_Body, Channel, Ending, int] | None = None
        """A closed message that is shown unless the assistant goes on."""

    @property
    def private(self) -> bool:
        """Whether the open body is kept from the user."""
        if self.body and self.body.awaits_text:
            return False
        opened = self.body and self.body.opened
        return not opened or opened.part is Part.REASONING

    def report(self, fault: Fault) -> None:
        self._more_follows()
        self.turn.faults.append(fault)
        self.events.append(fault)

    def begin(self, reading: Reading, header: str, position: int, damage: FaultKind | None) -> None:
        """Start a body. `header` is as written, and `damage` is the fault that it has."""
        self._settle(goes_on=not reading.foreign, calls=bool(reading.addresses))
        self._more_follows()
        body = self.body = _Body(reading, header, position)
        if reading.foreign:
            body.refusal = FaultKind.FOREIGN_MESSAGE
            return
        recipient, fault = (
            route(reading.addresses, self._spec) if reading.addresses else (None,) * 2
        )
        if (
            recipient
            and recipient not in reading.addresses
            and fault is not FaultKind.UNOFFERED_TOOL
        ):
            damage = damage or FaultKind.BAD_HEADER
        if damage:
            self.report(Fault(damage, position, header))

        channel = reading.channel
        if recipient:
            if fault:
                self.report(Fault(fault, position))
            side = channel if channel is Channel.ANALYSIS else Channel.COMMENTARY
            if channel is Channel.FINAL and recipient != PYTHON:
                body.callee = recipient
            else:
                self._open(body, side, recipient)
        elif fault and channel is Channel.FINAL:
            body.if_call = fault  # it may be an answer, with noise that looks like an address
        elif fault:
            body.refusal = fault
        elif channel is Channel.COMMENTARY and (self.hides_preambles or not reading.well_formed):
            pass  # Held: it may be a preamble to a format, or a call that lost its recipient.
        elif channel is Channel.COMMENTARY:
            body.awaits_text = True
        elif channel is Channel.ANALYSIS or (channel and not reading.doubtful):
            self._open(body, channel)

    def add(self, delta: Delta) -> None:
        assert self.body
        self.body.deltas.append(delta)
        if self.body.opened:
            self.events.append(delta)
        elif self.body.awaits_text and (text := delta.text.lstrip()):
            self.body.awaits_text = False
            if not text.startswith("{"):  # Or else it is held: it may be a call's arguments.
                self._open(self.body, Channel.COMMENTARY)

    def end(self, ending: Ending, position: int) -> None:
        """Close the open body at the token `position`."""
        body, self.body = self.body, None
        assert body
        text = body.text
        if body.callee and (ending is Ending.CALL or text.lstrip()[:1] in ("{", "")):
            self._open(body, Channel.COMMENTARY, body.callee)
        elif not body.opened and not body.refusal and (text or body.awaits_text):
            if not (channel := self._decide(body.reading, text, ending)):
                body.refusal = body.if_call
            elif body.reading.doubtful and ending in (Ending.END, Ending.INTERRUPTED):
                self._undecided = body, channel, ending, position
                return
            else:
                self._open(body, channel)
        self._close(body, text, ending, position)

    def conclude(self, ending: Ending, position: int, leftover: str = "") -> None:
        """End the turn. `leftover` is the part of a header or a character that a cut left."""
        self._settle(goes_on=bool(leftover))
        if ending is Ending.CUT and (leftover or not self._fault_if_more):
            self.report(Fault(FaultKind.TRUNCATED, position, leftover))
        elif not self.answered:
            self._fault_if_more = None
            self.report(Fault(FaultKind.NO_ANSWER, position))

    def _settle(self, goes_on: bool, calls: bool = False) -> None:
        """An answer ends the turn, and a preamble comes before a call. The rest was reasoning."""
        if self._undecided:
            (body, channel, ending, position), self._undecided = self._undecided, None
            is_preamble = calls and Channel.COMMENTARY in body.header
            self._open(body, Channel.ANALYSIS if goes_on and not is_preamble else channel)
            self._close(body, body.text, ending, position)

    def _close(self, body: _Body, text: str, ending: Ending, position: int) -> None:
        if body.refusal:
            self.report(Fault(body.refusal, body.position, body.header + text))
        elif body.opened:
            self._deliver(body.opened, text, ending, body.position, position)
            if len(body.deltas) >= SPAN and self.turn.messages[-1].kind is not Kind.ASIDE:
                self._find_loop([delta.position for delta in body.deltas])

    def _decide(self, reading: Reading, text: str, ending: Ending) -> Channel | None:
        """The channel of a body that was held. None if it is a call to nobody."""
        hidden = self.hides_preambles and ending not in _ANSWERING
        commentary = Channel.ANALYSIS if hidden else Channel.COMMENTARY
        arguments = text.lstrip().startswith("{")
        if reading.well_formed:
            return Channel.ANALYSIS if arguments and ending not in _ANSWERING else commentary
        if reading.channel is Channel.FINAL and not reading.addresses:
            return Channel.FINAL
        if ending is Ending.CALL or (arguments and reading.addresses):
            return None
        if reading.channel is Channel.COMMENTARY:
            return None if arguments and ending is not Ending.RETURN else commentary
        if text.startswith(Channel.ANALYSIS):  # its label came after an early <|message|>
            return Channel.ANALYSIS
        # A label of the model's own may be its word for reasoning, unless it has reasoned already.
        could_answer = not reading.mislabelled or bool(self.turn.messages)
        return Channel.FINAL if ending in _ANSWERING and could_answer else Channel.ANALYSIS

    def _open(self, body: _Body, channel: Channel, recipient: str | None = None) -> None:
        content_type = body.reading.content_type
        if not recipient and (channel is not Channel.FINAL or content_type == "code"):
            content_type = None
        body.opened = Opened(Part.of(channel, recipient), channel, recipient, content_type)
        self.events += [body.opened, *body.deltas]

    def _deliver(self, opened: Opened, text: str, ending: Ending, start: int, end: int) -> None:
        part, channel, recipient, content_type = opened
        if recipient:
            kind = Kind.CALL
        elif channel is Channel.FINAL or (part is Part.CONTENT and ending in _ANSWERING):
            kind = Kind.ANSWER
        else:
            kind = Kind.ASIDE
        message = Message(kind, channel, text, recipient, content_type, ending is not Ending.CUT)
        self.turn.messages.append(message)
        self.events.append(Closed(message))

        if kind is Kind.ASIDE:
            self._asides += 1
            if self._asides == MAX_ASIDES + 1:
                self.report(Fault(FaultKind.TOO_MANY_ASIDES, start))
        elif recipient or text:
            self.answered = True
            if not recipient and self._spec and not self._spec.may_answer:
                self.report(Fault(FaultKind.TOOL_CHOICE_IGNORED, start))
            for fault in self._checker.check(message, start) if message.complete else ():
                self.report(fault)

        if ending is Ending.INTERRUPTED:
            self.report(Fault(FaultKind.MISSING_CLOSER, end))
        elif ending is Ending.END and kind is Kind.ANSWER:
            # This is how a stored conversation closes its last answer.
            self._fault_if_more = Fault(FaultKind.WRONG_CLOSER, end)
        elif ending not in (_PROPER[kind], Ending.STRIPPED, Ending.CUT):
            self.report(Fault(FaultKind.WRONG_CLOSER, end))

    def _find_loop(self, positions: list[int]) -> None:
        if length := first_loop([self.tokens[at] for at in positions if at >= 0]):
            fault = Fault(FaultKind.LOOP, positions[length - SPAN])
            self.turn.faults.append(fault)
            self.events.append(fault)

    def _more_follows(self) -> None:
        if fault := self._fault_if_more:
            self._fault_if_more = None
            self.report(fault)
