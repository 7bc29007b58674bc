"""A parsed turn, and its way back to tokens."""

from dataclasses import dataclass
from enum import StrEnum

from harmony_guard.parsing.tokens import tokenize_text
from harmony_guard.protocol.faults import Fault, FaultKind
from harmony_guard.protocol.forms import CLOSERS, FUNCTION_PREFIX, Channel, Kind, write_header


class Part(StrEnum):
    """The field of a turn that a message goes to."""

    REASONING = "reasoning"
    CONTENT = "content"
    CALL = "call"

    @classmethod
    def of(cls, channel: Channel, recipient: str | None) -> "Part":
        if recipient:
            return cls.CALL
        return cls.REASONING if channel is Channel.ANALYSIS else cls.CONTENT


class FinishReason(StrEnum):
    STOP = "stop"
    TOOL_CALLS = "tool_calls"
    LENGTH = "length"


@dataclass(frozen=True, slots=True)
class Message:
    """One message of the assistant, with its header repaired and its text as written."""

    kind: Kind
    channel: Channel
    text: str
    recipient: str | None = None
    content_type: str | None = None
    complete: bool = True
    """False if the output was cut inside it."""

    @property
    def part(self) -> Part:
        return Part.of(self.channel, self.recipient)


@dataclass(frozen=True, slots=True)
class ToolCall:
    recipient: str
    """The full address: `functions.count_jars`, `python`, `browser.search`."""
    arguments: str
    complete: bool = True

    @property
    def name(self) -> str:
        """A function's own name, or a built-in's full address."""
        return self.recipient.removeprefix(FUNCTION_PREFIX)


@dataclass(frozen=True, slots=True)
class Turn:
    """All that the assistant wrote between a prompt and a stop token."""

    messages: list[Message]
    faults: list[Fault]

    @property
    def reasoning(self) -> str | None:
        """The analysis messages, joined by newlines."""
        return _join([m for m in self.messages if m.part is Part.REASONING]) or None

    @property
    def content(self) -> str | None:
        """What the user is meant to see: preambles and the answer, joined by newlines."""
        return _join([m for m in self.messages if m.part is Part.CONTENT]) or None

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [ToolCall(m.recipient, m.text, m.complete) for m in self.messages if m.recipient]

    @property
    def usable(self) -> bool:
        """Whether there is a whole answer or call, and no fault that makes it useless."""
        return not any(fault.kind in _UNUSABLE for fault in self.faults) and any(
            m.complete and (m.recipient or (m.kind is Kind.ANSWER and m.text))
            for m in self.messages
        )

    def render(self) -> list[int]:
        """The turn in well-formed Harmony, as the token ids that follow `<|start|>assistant`.

        Reasoning and preambles come first, and then the calls or the answers, joined into one. If
        there are both, the answer becomes a preamble. A call that was cut is left out. Text that
        looks like a marker stays text.
        """
        leading = [m for m in self.messages if m.kind is Kind.ASIDE]
        ending = [m for m in self.messages if m.kind is Kind.CALL and m.complete]
        answers = [m for m in self.messages if m.kind is Kind.ANSWER]
        if answer := _join(answers):
            if ending:
                leading.append(Message(Kind.ASIDE, Channel.COMMENTARY, answer))
            else:
                ending = [
                    Message(Kind.ANSWER, Channel.FINAL, answer, None, answers[0].content_type)
                ]

        tokens: list[int] = []
        for message in leading + ending:
            tokens += write_header(message.channel, message.recipient, message.content_type)
            tokens += [*tokenize_text(message.text), CLOSERS[message.kind].value]
        return tokens[2:]  # The prompt holds the first opening.


_UNUSABLE = {
    FaultKind.INVALID_ARGUMENTS,
    FaultKind.UNKNOWN_FUNCTION,
    FaultKind.TOOL_CHOICE_IGNORED,
    FaultKind.CALL_AS_TEXT,
}


def _join(messages: list[Message]) -> str:
    return "\n".join(message.text for message in messages if message.text)
