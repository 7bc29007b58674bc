"""The ways in which a turn can depart from the format, and what the parser does about each."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from harmony_guard.protocol.forms import MAX_ASIDES


class FaultClass(StrEnum):
    """What a fault says about a turn. Only `FORMAT` makes it malformed."""

    FORMAT = "format"
    TRUNCATION = "truncation"
    SCHEMA = "schema"
    CONTENT = "content"


class FaultKind(StrEnum):
    """The values are stable: reports, metrics and scripts rely on them."""

    problem: str
    """What is wrong, as a sentence."""
    repair: str
    """What the parser does about it, as a sentence."""
    fault_class: FaultClass

    STRAY_TOKEN = (
        "stray_token",
        "A special token stands where it has no meaning.",
        "It is skipped.",
    )
    STRAY_TEXT = (
        "stray_text",
        "Text stands between two messages.",
        "It is left out of the turn.",
    )
    BAD_HEADER = (
        "bad_header",
        "A header fits none of the format's forms.",
        "Any channel and recipient that it names are kept, and the rest is left out.",
    )
    UNKNOWN_CHANNEL = (
        "unknown_channel",
        "A header leaves the channel in doubt.",
        "The text is kept as reasoning, unless it ends the turn as an answer would.",
    )
    MISSING_MESSAGE_MARKER = (
        "missing_message_marker",
        "A body has no <|message|> before it.",
        "The text after the header's last known word is taken as the body.",
    )
    MISSING_CLOSER = (
        "missing_closer",
        "A header starts inside the message before it.",
        "That message is closed there.",
    )
    WRONG_CLOSER = (
        "wrong_closer",
        "A message ends with the wrong token for its kind.",
        "It is kept as what its header says.",
    )
    FOREIGN_MESSAGE = (
        "foreign_message",
        "The model wrote a message as the user, the system or a tool.",
        "It is left out of the turn.",
    )
    TRAILING_OUTPUT = (
        "trailing_output",
        "Output goes on after the end of the turn.",
        "It is left out of the turn.",
    )
    INVALID_UTF8 = (
        "invalid_utf8",
        "Some bytes are not UTF-8.",
        "They are replaced by U+FFFD.",
    )
    UNCLEAR_RECIPIENT = (
        "unclear_recipient",
        "A call names no tool, or more than one.",
        "It is left out of the turn.",
    )
    UNKNOWN_FUNCTION = (
        "unknown_function",
        "A call names a function that is not among those offered.",
        "It is delivered as written, so that the agent can answer it.",
    )
    UNOFFERED_TOOL = (
        "unoffered_tool",
        "A call names a tool of a sort that was not offered.",
        "It is left out of the turn.",
    )
    INVALID_ARGUMENTS = (
        "invalid_arguments",
        "A call's arguments are not one JSON object.",
        "They are delivered as written.",
    )
    TOOL_CHOICE_IGNORED = (
        "tool_choice_ignored",
        "The turn does what tool_choice rules out.",
        "A call is left out if none was allowed, and anything else is delivered.",
    )
    TOO_MANY_ASIDES = (
        "too_many_asides",
        f"More than {MAX_ASIDES} messages come before the answer or call.",
        "All are kept.",
    )
    NO_ANSWER = (
        "no_answer",
        "The turn stops with neither an answer nor a call.",
        "None is made up.",
    )
    TRUNCATED = (
        "truncated",
        "The turn has no stop token.",
        "What was written is kept, and nothing is completed.",
        FaultClass.TRUNCATION,
    )
    SCHEMA_MISMATCH = (
        "schema_mismatch",
        "The arguments or the answer do not match their schema.",
        "They are delivered as written.",
        FaultClass.SCHEMA,
    )
    LOOP = (
        "loop",
        "The arguments or the answer fall into a long cycle, or a wall of dots.",
        "They are delivered as written.",
        FaultClass.CONTENT,
    )
    MARKERS_STRIPPED = (
        "markers_stripped",
        "The special tokens are missing, as after decoding with skip_special_tokens.",
        "The messages are found by the words of their headers.",
    )
    CALL_AS_TEXT = (
        "call_as_text",
        "The answer is only a call to an offered tool, written as text.",
        "It stays an answer, and no call is delivered.",
        FaultClass.CONTENT,
    )
    WRAPPED_TEXT = (
        "wrapped_text",
        "A tool takes text, and the call wraps that in a JSON object.",
        "The text is delivered without the object.",
        FaultClass.CONTENT,
    )

    def __new__(
        cls, value: str, problem: str = "", repair: str = "", class_: FaultClass = FaultClass.FORMAT
    ) -> Self:
        """A type checker holds the look-up `FaultKind(value)` to this signature too."""
        kind = str.__new__(cls, value)
        kind._value_, kind.problem, kind.repair = value, problem, repair
        kind.fault_class = class_
        return kind


MALFORMING = frozenset(kind for kind in FaultKind if kind.fault_class is FaultClass.FORMAT)
UNOFFERED = frozenset(
    {FaultKind.UNKNOWN_FUNCTION, FaultKind.UNOFFERED_TOOL, FaultKind.TOOL_CHOICE_IGNORED}
)
BUDGET = "budget"
"""An intervention's kind is this, or else that of the fault that it prevented."""


@dataclass(frozen=True, slots=True)
class Fault:
    """One departure from the format."""

    kind: FaultKind
    position: int
    """The index in the turn of the token where it starts; the turn's length for what is absent."""
    text: str = ""
    """The text left out, with markers spelled out. It may be reasoning: keep it out of logs."""
    detail: str = ""
    """For a schema mismatch, the place in the schema of the keyword that failed."""

    def explain(self) -> str:
        """The problem and its repair. It holds no generated text."""
        detail = f" See {self.detail} in the schema." if self.detail else ""
        return f"{self.kind.problem} {self.kind.repair}{detail}"


class FaultError(Exception):
    """Strict parsing met a fault. The model's output is to blame, not the request."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault)
        self.fault = fault

    def __str__(self) -> str:
        return f"{self.fault.kind} at token {self.fault.position}: {self.fault.kind.problem}"
